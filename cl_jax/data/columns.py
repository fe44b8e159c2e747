"""How a table's columns become features. The first source settles it, and every later table is matched by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.sheets import Sheet
from cl_jax.data.spellings import folded
from cl_jax.errors import InputError
from cl_jax.settings.setting import Settings

MAX_CATEGORIES, SPARE_SLOTS, FEW_ROWS = 500, 8, 20
WITH_UNIT = re.compile(r"[-(]?[$€£¥] ?[-\d.,]+\)?|-?\d[\d.,]* ?[^\d\s.,]{1,4}")


class Column(NamedTuple):
    """Stored as a list, in this order."""

    name: str
    centre: float = 0.0
    scale: float = 1.0
    slots: int = 0  # for categories, those of later sources too; a column of numbers has none
    categories: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return self.slots or 2

    def features(self, values: Any) -> Any:
        """Of `[examples]` numbers: standardised, and whether each is missing. Of the categories' places: one-hot."""
        xp = values.__array_namespace__()
        if self.slots:
            return (values[:, None] == np.arange(self.slots, dtype=np.int32)).astype(xp.float32)
        missing = xp.isnan(values)
        return xp.stack([xp.where(missing, 0, (values - self.centre) / self.scale), missing], 1).astype(xp.float32)


def settle_columns(sheet: Sheet, training: np.ndarray, settings: Settings, notes: list[str]) -> list[Column]:
    """With room for categories, which `with_categories` fills. The numbers' scales come from the `training` rows."""
    ignored, categorical = ({*map(sheet.header, settings[f"data.{key}"])} for key in ("ignore", "categorical"))
    columns = []
    for name in (name for name in sheet.columns if name not in {*ignored, sheet.header(settings["label"])}):
        reason = ""
        if name not in categorical and sheet.is_numeric(name):
            values = sheet.numbers(name)
            known = values[training][~np.isnan(values[training])]
            if not known.size or (len(values) > FEW_ROWS and np.all(np.diff(values) == 1)):
                reason = "it only counts the rows" if known.size else "it is empty"
            else:
                columns.append(
                    Column(name, float(known.mean()), float((np.ptp(known) and known.std()) or abs(known[0]) or 1))
                )
        else:
            distinct = {category(cell) for cell in set(sheet.cells(name))}
            if (
                name not in categorical
                and len(distinct) > FEW_ROWS
                and 2 * sum(map(bool, map(WITH_UNIT.fullmatch, distinct))) > len(distinct)
            ):
                example = max(distinct, key=lambda cell: bool(WITH_UNIT.fullmatch(cell)))
                raise InputError(
                    f"{sheet.name}: the column '{name}' has units, as in '{example}'. Save the bare numbers, "
                    "or name the column in data.categorical or data.ignore"
                )
            if distinct == {""}:
                reason = "it is empty"
            elif name not in categorical and len(distinct) > min(MAX_CATEGORIES, max(FEW_ROWS, len(sheet) / 2)):
                reason = f"its {len(distinct):,} values look like names or text (see --text and data.categorical)"
            else:
                columns.append(Column(name, slots=2 * len(distinct) + SPARE_SLOTS))
        notes += [f"the column '{name}' is left out: {reason}"] * bool(reason)
    if not columns:
        raise InputError("; ".join([f"{sheet.name} has no column to learn from", *notes]))
    return columns


def with_categories(columns: Sequence[Column], sheet: Sheet) -> list[Column]:
    """New ones take spare slots, the commonest first. Earlier examples are 0 there, so nothing learned changes."""

    def extended(column: Column) -> Column:
        counts = Counter(map(category, sheet.cells(column.name)))
        new = sorted(counts.keys() - set(column.categories), key=lambda name: (-counts[name], name))
        return column._replace(categories=(*column.categories, *new)[: column.slots])

    return [extended(column) if column.slots else column for column in columns]


def table_features(columns: Sequence[Column], sheet: Sheet, notes: list[str]) -> np.ndarray:
    x, start = np.empty((len(sheet), sum(column.width for column in columns)), np.float32), 0
    for column in columns:
        if column.slots:
            cells, places = sheet.cells(column.name), {name: place for place, name in enumerate(column.categories)}
            found = {cell: places.get(category(cell), -1) for cell in set(cells)}
            values = np.array([found[cell] for cell in cells])
            if unknown := sorted(cell for cell, place in found.items() if place < 0):
                notes.append(f"{sheet.name}: the run knows no category {unknown[:5]} in the column '{column.name}'")
        else:
            values = sheet.numbers(column.name)
        x[:, start : (start := start + column.width)] = column.features(values)
    return x


def category(cell: str) -> str:
    """A column of whole numbers with a gap in it is often saved as 1.0, 2.0."""
    return folded(re.sub(r"^(-?\d+)[.,]0$", r"\1", unicodedata.normalize("NFKC", cell)))


def describe_columns(columns: Sequence[Column]) -> str:
    return ", ".join(
        f"{c.name} ({len(c.categories)} categories)" if c.slots else f"{c.name} ({c.centre:.4g} ± {c.scale:.3g})"
        for c in columns
    )
