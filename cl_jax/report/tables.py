"""Tables as text, Markdown, CSV and LaTeX, and the tables of an experiment. In each, users' names stay text."""

import csv
import dataclasses
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cl_jax.report.series import Series, as_text, estimate
from cl_jax.report.sweeps import swept_choices
from cl_jax.runtime.terminal import aligned
from cl_jax.storage.files import Content

LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
    }
)
# An underscore is markup only at the edge of a word.
MARKDOWN_MARKUP = re.compile(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))")
# How the best is picked in each column of a summary. That of a user's own metric is unknown.
BEST: dict[str, Callable[..., float]] = {
    "average accuracy": max,
    "average R²": max,
    "pooled": max,
    "average incremental": max,
    "anytime": max,
    "mean squared error": min,
    "forgetting ratio": max,
    "forgetting": min,
    "backward transfer": max,
    "forward transfer": max,
    "task identified": max,
}


@dataclasses.dataclass(frozen=True)
class Number:
    """A cell that holds a number, and perhaps the margin of its interval. NaN stands for a missing value.

    Examples:
        >>> print(Number(97.26, 0.5), Number(3, digits=0), Number(np.nan), sep=" | ")
        97.3 ± 0.5 | 3 | -
    """

    mean: float
    margin: float = np.nan
    digits: int = 1
    is_best: bool = False

    def unrounded(self) -> list[str]:
        """Return the mean and the margin as texts, each of which is empty if it is missing."""
        return ["" if np.isnan(value) else f"{value:z.15g}" for value in (self.mean, self.margin)]

    def __str__(self) -> str:
        parts = [f"{value:z.{self.digits}f}" for value in (self.mean, self.margin) if not np.isnan(value)]
        return " ± ".join(parts) or "-"


Cell = str | Number


@dataclasses.dataclass(frozen=True)
class TextTable:
    """A table for people to read."""

    header: list[str]
    rows: list[list[Cell]]

    def without_empty_columns(self) -> "TextTable":
        kept = []
        for column in range(len(self.header)):
            if any(str(row[column]) not in ("", "-") for row in self.rows):
                kept.append(column)
        header = [self.header[column] for column in kept]
        rows = [[row[column] for column in kept] for row in self.rows]
        return TextTable(header, rows)

    def numeric(self) -> list[bool]:
        """Return for each column whether it holds numbers."""
        first_row = self.rows[0] if self.rows else self.header
        return [isinstance(cell, Number) for cell in first_row]

    def text(self) -> str:
        return aligned(self._lines(escape=str), self.numeric())

    def markdown(self) -> str:
        header, *rows = self._lines(escape=lambda text: MARKDOWN_MARKUP.sub(r"\\\1", text), bold="**{}**")
        rule = ["---:" if is_numeric else "---" for is_numeric in self.numeric()]
        return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *rows))

    def latex(self) -> str:
        lines = self._lines(escape=lambda text: text.translate(LATEX_ESCAPES), bold=r"\textbf{{{}}}")
        header, *rows = [" & ".join(cells) + r" \\" for cells in lines]
        alignment = "".join("r" if is_numeric else "l" for is_numeric in self.numeric())
        return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", header, r"\hline", *rows, r"\end{tabular}", ""])

    def csv(self) -> str:
        """Return CSV in which a number and its margin have a column each, so that both stay numbers."""
        header = []
        for name, is_numeric in zip(self.header, self.numeric(), strict=True):
            header.append(spreadsheet_text(name))
            if is_numeric:
                header.append(spreadsheet_text(f"{name} 95% margin"))
        file = io.StringIO()
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        for row in self.rows:
            fields = []
            for cell in row:
                fields += cell.unrounded() if isinstance(cell, Number) else [spreadsheet_text(cell)]
            writer.writerow(fields)
        return file.getvalue()

    def _lines(self, escape: Callable[[str], str], bold: str = "{}") -> list[list[str]]:
        """Return the header and the rows as escaped texts. The best numbers are put into the format `bold`."""

        def text_of(cell: Cell) -> str:
            text = escape(_on_one_line(cell))
            return bold.format(text) if isinstance(cell, Number) and cell.is_best else text

        lines: list[Sequence[Cell]] = [self.header, *self.rows]
        return [[text_of(cell) for cell in line] for line in lines]


def _on_one_line(cell: Cell) -> str:
    return " ".join(str(cell).split())


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would run as a formula.

    Examples:
        >>> spreadsheet_text("=1+1"), spreadsheet_text("-3")
        ("'=1+1", '-3')
    """
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(r"-\d+", text)
    return f"'{text}" if is_formula else text


def number(values: np.ndarray, scale: float = 100, digits: int = 1) -> Number:
    """Return the cell for one value of each seed. By default the values are shares, and the cell is a percentage."""
    mean, margin = estimate(values * scale)
    return Number(mean, margin, digits)


def _significant(values: np.ndarray) -> Number:
    """Return the cell for one value of each seed, with four significant digits at any scale."""
    size = np.nan_to_num(np.abs(values.mean())) or 1
    exponent = int(np.floor(np.log10(size)))
    return number(values, scale=1, digits=max(0, 3 - exponent))


def with_best_marked(cells: Sequence[Any], best: Callable[..., float] = max) -> list[Any]:
    """Mark the best of two or more numbers, and any that is shown with the same digits."""
    shown = [round(cell.mean, cell.digits) for cell in cells]
    present = [value for value in shown if not np.isnan(value)]
    if len(present) < 2:
        return list(cells)
    return [dataclasses.replace(cell, is_best=value == best(present)) for cell, value in zip(cells, shown, strict=True)]


def summary_table(all_series: list[Series], baseline: Series | None = None) -> TextTable:
    """Tabulate each method's final scores, and its gain over a `baseline`. A score that none has gets no column."""
    metrics = [name for series in all_series for name in series.runs[0].get("metrics", {})]
    metrics = list(dict.fromkeys(metrics))
    summaries = [_summary(series, metrics, baseline) for series in all_series]
    header = [name for name, _ in summaries[0]]
    columns = []
    for place, name in enumerate(header):
        cells = [summary[place][1] for summary in summaries]
        columns.append(with_best_marked(cells, BEST[name]) if name in BEST else cells)
    rows = [list(row) for row in zip(*columns, strict=True)]
    return TextTable(header, rows).without_empty_columns()


def _paired_difference(series: Series, baseline: Series) -> Number:
    """Return the gain in average accuracy, seed by seed, over the seeds that both have."""
    baselines = dict(zip(baseline.seeds, baseline.values("average_accuracy"), strict=True))
    accuracies = zip(series.seeds, series.values("average_accuracy"), strict=True)
    gains = [accuracy - baselines[seed] for seed, accuracy in accuracies if seed in baselines]
    return number(np.array(gains)) if gains and series is not baseline else Number(np.nan)


def _summary(series: Series, metrics: list[str], baseline: Series | None) -> list[tuple[str, Cell]]:
    """Return one row of the summary, as each column's name and cell. `metrics` names the user's own scores."""
    cells: list[tuple[str, Cell]] = [
        ("method", series.label),
        ("seeds", str(len(series.seeds))),
        (f"average {series.measure}", number(series.values("average_accuracy"))),
    ]
    if baseline:
        cells.append((f"difference from {baseline.label}", _paired_difference(series, baseline)))
    config = series.results["config"]
    # Papers on these two settings use other means. Elsewhere the table stays narrow.
    if config["scenario"] == "class" or config.get("stream", "none") != "none":
        cells += [
            ("pooled", number(series.values("pooled_accuracy"))),
            ("average incremental", number(series.values("average_incremental_accuracy"))),
            ("anytime", number(series.values("anytime_accuracy"))),
        ]
    cells.append(("mean squared error", _significant(series.final_mean("error"))))
    for metric in metrics:
        cells.append((metric, _significant(series.final_mean("metrics", metric))))

    identified = series.values("task_identification").reshape(len(series.runs), -1)
    stuck_seeds = ", ".join(map(str, series.seeds_at_chance()))
    cells += [
        ("forgetting ratio", number(series.values("forgetting_ratio")[:, -1], scale=1, digits=3)),
        ("forgetting", number(series.values("forgetting"))),
        ("backward transfer", number(series.values("backward_transfer"))),
        ("forward transfer", number(series.values("forward_transfer"))),
        ("task identified", number(identified[:, -1])),
        ("note", f"at chance: seed {stuck_seeds}" if stuck_seeds else ""),
    ]
    return cells


def task_table(all_series: list[Series]) -> TextTable:
    """Tabulate the final accuracy on each task, with its name and classes where all seeds agree on them."""
    runs = [run for series in all_series for run in series.runs]
    rows: list[list[Cell]] = []
    for position in range(all_series[0].num_tasks):
        tasks = [run["tasks"][position] for run in runs]
        name = _if_agreed([task["name"] for task in tasks])
        classes = _if_agreed([", ".join(sorted(task["classes"])) for task in tasks])
        accuracies = [number(series.values("accuracy")[:, -1, position]) for series in all_series]
        rows.append([str(position), name, classes, *with_best_marked(accuracies)])
    labels = [series.label for series in all_series]
    return TextTable(["task", "name", "classes", *labels], rows)


def _if_agreed(texts: list[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else "varies by seed"


def sweep_table(all_series: list[Series]) -> TextTable:
    """Tabulate what each sweep has chosen."""
    rows: list[list[Cell]] = []
    for series in all_series:
        if series.is_readout:
            continue
        for choice in swept_choices(series.results):
            tried = ", ".join(map(as_text, choice.values))
            note = "at the end of its grid" if choice.edge else ""
            rows.append([series.label, choice.key, as_text(choice.chosen), tried, note])
    return TextTable(["method", "setting", "chosen", "tried", "note"], rows)


def cost_table(all_series: list[Series]) -> TextTable:
    """Tabulate each method's size, training time and memory."""
    rows: list[list[Cell]] = []
    for series in all_series:
        if series.is_readout:
            continue
        parameters = Number(series.values("parameters").mean() / 1e6, digits=3)
        seconds = Number(series.mean_cost("training_seconds"))
        state = Number(series.mean_cost("state_bytes") * 1e-6)
        peak = Number(series.mean_cost("peak_process_bytes") * 1e-6)
        rows.append([series.label, parameters, seconds, state, peak])
    return TextTable(["method", "parameters (millions)", "training (s)", "state (MB)", "process peak (MB)"], rows)


def class_table(classes: Content) -> TextTable:
    """Tabulate each class's accuracy and its commonest mistake, with the least accurate class first."""
    predictions: dict[int, Counter[int]] = defaultdict(Counter)
    for true, predicted, count in classes["confusions"]:
        predictions[true][predicted] = count

    def accuracy(true: int) -> float:
        return predictions[true][true] / predictions[true].total()

    names = classes["names"]
    rows: list[list[Cell]] = []
    for true in sorted(predictions, key=accuracy):
        mistakes = [names[predicted] for predicted, _ in predictions[true].most_common() if predicted != true]
        examples = Number(predictions[true].total(), digits=0)
        rows.append([names[true], examples, Number(100 * accuracy(true)), mistakes[0] if mistakes else ""])
    return TextTable(["class", "test examples", "accuracy", "most often taken for"], rows)


def history_table(history: list[Content], counts: Sequence[str]) -> TextTable:
    """Return a row for each change. `counts` names the numbers that this product's entries have."""
    rows: list[list[str | Number]] = []
    for entry in history:
        time = entry["time"].replace("T", " ").removesuffix("+00:00")
        numbers = [Number(float("nan") if entry.get(key) is None else entry[key], digits=0) for key in counts]
        is_kept = "yes" if entry["file"] else "no"
        rows.append([str(entry["number"]), time, entry["action"], *numbers, is_kept, entry["summary"]])
    return TextTable(["", "time (UTC)", "change", *counts, "kept", "what"], rows)
