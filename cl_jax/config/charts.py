"""How a method tells the report what to draw."""

from typing import Literal, NamedTuple


class Chart(NamedTuple):
    """A figure of the report.

    Attributes:
        name: the name of its file.
        kind: how the values are drawn.
        values: a label for each key of the diagnostics or the history. A key is written as `xda.distance`.
        caption: a sentence to stand below it.
    """

    name: str
    kind: Literal["history", "histograms", "layers", "matrix", "maps"]
    values: dict[str, str]
    caption: str
