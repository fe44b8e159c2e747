"""A language model's report: its figures, and some of its answers beside the base model's."""

import textwrap
from pathlib import Path

import numpy as np

from cl_jax.language.answers import right_answer
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.general import General
from cl_jax.language.planning import LearnedSources
from cl_jax.language.results import heading, notes, results_of, results_table, results_text
from cl_jax.language.router import BASE
from cl_jax.language.tuned_model import TunedModel, open_pretrained, tuned_model
from cl_jax.pretrained.tokenizer import Example
from cl_jax.report.page import write_page
from cl_jax.report.tables import Cell, TextTable

EXAMPLES = 3  # So many are shown of each source, and of the general prompts.
ANSWER_TOKENS = 32
TERMINAL_WIDTH = 40  # A terminal shows so many characters of each cell.
HEADER = ["prompt", "right answer", "base model", "tuned model"]
GENERAL_HEADING = "Answers to general prompts"
LEFT_OUT = "The folder holds no example, so this page shows none. `report --out DIR` writes one that does."


def write_report(path: Path, out: Path | None = None) -> tuple[Path, str]:
    """Write a page into the folder `out` or the model's own. Return its path, and the same report for a terminal."""
    folder = LanguageFolder(path)
    results = results_of(folder)
    answers = _answer_tables(folder)
    lines = [results_text(results)]
    for title, table in answers.items():
        rows: list[list[Cell]] = [[_shortened(str(cell)) for cell in row] for row in table.rows]
        lines += ["", title, TextTable(table.header, rows).text()]

    page = (out or path) / "report.html"
    remarks = notes(results)
    if page.resolve().is_relative_to(path.resolve()):
        answers = {title: table for title, table in answers.items() if title == GENERAL_HEADING}
        remarks.append(LEFT_OUT)
    write_page(page, path.resolve().name, " ".join(remarks), {heading(results): results_table(results)} | answers)
    return page, "\n".join(lines)


def _answer_tables(folder: LanguageFolder) -> dict[str, TextTable]:
    """Return a table of answers for each source that is at hand, and one for general prompts."""
    version = folder.finished()
    record = version.record["record"]
    model = tuned_model(folder, version, open_pretrained(folder))
    sources = LearnedSources(folder, model.pretrained)
    shown = {}
    for number, task in enumerate(record["tasks"], start=1):
        asked = [example for example in sources.test(task["fingerprint"]) if not example.is_plain_text]
        shown[f"Answers to source {number}, {task['name']!r}"] = asked[:EXAMPLES]
    if "samples" in record:
        shown[GENERAL_HEADING] = General.restored(record["samples"]).answers[::5][:EXAMPLES]

    rows = iter(_side_by_side(model, [example for examples in shown.values() for example in examples]))
    tables = {title: TextTable(HEADER, [next(rows) for _ in examples]) for title, examples in shown.items() if examples}
    if general := tables.get(GENERAL_HEADING):
        tables[GENERAL_HEADING] = TextTable(HEADER, [[row[0], "", *row[2:]] for row in general.rows])
    return {title: table.without_empty_columns() for title, table in tables.items()}


def _side_by_side(model: TunedModel, examples: list[Example]) -> list[list[Cell]]:
    of_base = model.answers(examples, np.full(len(examples), BASE), ANSWER_TOKENS)
    tuned = model.answers(examples, model.choose_for(examples), ANSWER_TOKENS)
    rows: list[list[Cell]] = []
    for example, base_answer, tuned_answer in zip(examples, of_base, tuned, strict=True):
        prompt = "".join(example.prompts[-1:])
        rows.append([prompt, right_answer(example, model.pretrained.tokenizer), base_answer, tuned_answer])
    return rows


def _shortened(text: str) -> str:
    """Leave out the middle of a long text, since a prompt may begin with an instruction that all share."""
    line = " ".join(text.split())
    if len(line) <= TERMINAL_WIDTH:
        return line
    return textwrap.shorten(line, TERMINAL_WIDTH // 2, placeholder="") + "…" + line[1 - TERMINAL_WIDTH // 2 :]
