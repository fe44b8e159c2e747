"""A folder's history as a table, for any product."""

from collections.abc import Sequence

from cl_jax.report.tables import Number, TextTable
from cl_jax.storage.files import Content


def history_table(history: list[Content], counts: Sequence[str]) -> TextTable:
    """Return a row for each change. `counts` names the numbers that this product's entries have."""
    rows: list[list[str | Number]] = []
    for entry in history:
        time = entry["time"].replace("T", " ").removesuffix("+00:00")
        numbers = [Number(float("nan") if entry.get(key) is None else entry[key], digits=0) for key in counts]
        is_kept = "yes" if entry["file"] else "no"
        rows.append([str(entry["number"]), time, entry["action"], *numbers, is_kept, entry["summary"]])
    return TextTable(["", "time (UTC)", "change", *counts, "kept", "what"], rows)
