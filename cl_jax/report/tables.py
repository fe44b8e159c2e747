"""Tables as text, Markdown, CSV and LaTeX. In each, users' names stay text."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Sequence

import numpy as np

from cl_jax.report.series import Series, estimate
from cl_jax.runtime.terminal import aligned

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}


@dataclasses.dataclass(frozen=True)
class Number:
    mean: float
    margin: float = np.nan
    digits: int = 1

    def parts(self) -> list[str]:
        return ["" if np.isnan(value) else f"{value:z.{self.digits}f}" for value in (self.mean, self.margin)]

    def __str__(self) -> str:
        return " ± ".join(filter(None, self.parts())) or "-"


@dataclasses.dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str | Number]]

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.header)) if any(str(row[i]) not in ("", "-") for row in self.rows)]
        return Table([self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows])

    def numeric(self) -> list[bool]:
        return [isinstance(cell, Number) for cell in (self.rows[0] if self.rows else self.header)]

    def text(self) -> str:
        return aligned(self._lines(str), self.numeric())

    def markdown(self) -> str:
        header, *rows = self._lines(lambda text: re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text))
        rule = ["---:" if numeric else "---" for numeric in self.numeric()]
        return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))

    def latex(self) -> str:
        lines = [" & ".join(line) + r" \\" for line in self._lines(str, str.maketrans(LATEX))]
        columns = "".join("r" if numeric else "l" for numeric in self.numeric())
        return "\n".join([rf"\begin{{tabular}}{{{columns}}}", lines[0], r"\hline", *lines[1:], r"\end{tabular}", ""])

    def csv(self) -> str:
        """A number and its margin get a column each, so that both stay numbers."""
        names: list[list[str]] = [
            [name, f"{name} 95% margin"][: 1 + numeric]
            for name, numeric in zip(self.header, self.numeric(), strict=True)
        ]
        file = io.StringIO()
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(spreadsheet_text(name) for pair in names for name in pair)
        for row in self.rows:
            cells: list[list[str]] = [c.parts() if isinstance(c, Number) else [spreadsheet_text(c)] for c in row]
            writer.writerow(part for parts in cells for part in parts)
        return file.getvalue()

    def _lines(self, escape: Callable[[str], str], characters: dict[int, str] | None = None) -> list[list[str]]:
        lines: list[Sequence[str | Number]] = [self.header, *self.rows]
        return [[escape(" ".join(str(cell).split())).translate(characters or {}) for cell in line] for line in lines]


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(r"-\d+", text)
    return f"'{text}" if is_formula else text


def number(values: np.ndarray, scale: float = 100, digits: int = 1) -> Number:
    return Number(*estimate(values * scale), digits)


def _significant(values: np.ndarray) -> Number:
    """Return the estimate with four significant digits, at any scale."""
    size = np.nan_to_num(np.abs(values.mean())) or 1
    return number(values, 1, max(0, 3 - int(np.floor(np.log10(size)))))


def summary_table(all_series: list[Series]) -> Table:
    own = list(dict.fromkeys(name for series in all_series for name in series.runs[0].get("metrics", {})))
    # Papers on these two settings use other means. Elsewhere the table stays narrow.
    config = all_series[0].results["config"]
    in_papers = config["scenario"] == "class" or config.get("stream", "none") != "none"
    papers = {
        "pooled": "pooled_accuracy",
        "average incremental": "average_incremental_accuracy",
        "anytime": "anytime_accuracy",
    }
    papers = papers if in_papers else {}
    header = [
        "method",
        "seeds",
        f"average {all_series[0].measure}",
        *papers,
        "mean squared error",
        *own,
        "forgetting ratio",
    ]
    header += ["forgetting", "backward transfer", "forward transfer", "task identified", "note"]
    rows: list[list[str | Number]] = []
    for series in all_series:
        identified = series.values("task_identification").reshape(len(series.runs), -1)[:, -1]
        stuck = series.seeds_at_chance()
        rows.append(
            [
                series.label,
                str(len(series.seeds)),
                number(series.values("average_accuracy")),
                *(number(series.values(key)) for key in papers.values()),
                *(_significant(series.final_mean(*keys)) for keys in [["error"], *(["metrics", name] for name in own)]),
                number(series.values("forgetting_ratio")[:, -1], 1, 3),
                *(number(series.values(key)) for key in ("forgetting", "backward_transfer", "forward_transfer")),
                number(identified),
                f"at chance: seed {', '.join(map(str, stuck))}" if stuck else "",
            ]
        )
    return Table(header, rows).without_empty_columns()


def task_table(all_series: list[Series]) -> Table:
    """Tabulate the final accuracy on each task, with its name and classes where all seeds agree on them."""
    rows: list[list[str | Number]] = []
    for position in range(len(all_series[0].runs[0]["tasks"])):
        tasks = [run["tasks"][position] for series in all_series for run in series.runs]
        name, classes = ({task["name"] for task in tasks}, {", ".join(sorted(task["classes"])) for task in tasks})
        described = [texts.pop() if len(texts) == 1 else "varies by seed" for texts in (name, classes)]
        rows.append([str(position), *described, *(number(s.values("accuracy")[:, -1, position]) for s in all_series)])
    return Table(["task", "name", "classes", *(series.label for series in all_series)], rows)


def cost_table(all_series: list[Series]) -> Table:
    def cost(series: Series, key: str, scale: float) -> Number:
        return Number(float(np.mean([entry.get(key, np.nan) for entry in series.results["cost"]])) * scale)

    rows: list[list[str | Number]] = [
        [
            series.label,
            Number(series.values("parameters").mean() / 1e6, digits=3),
            cost(series, "training_seconds", 1),
            cost(series, "state_bytes", 1e-6),
            cost(series, "peak_process_bytes", 1e-6),
        ]
        for series in all_series
        if not series.is_readout
    ]
    return Table(["method", "parameters (millions)", "training (s)", "state (MB)", "process peak (MB)"], rows)
