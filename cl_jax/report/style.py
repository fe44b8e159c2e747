"""How all figures look."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# Colour-blind readers can tell these apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6A3D9A", "#444444")
DASHES = ("-", "--", ":", "-.")
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "savefig.dpi": 130,
    "text.parse_math": False,  # A $ in a user's name does not begin a formula.
}


@contextmanager
def styled() -> Iterator[None]:
    """Apply the style to the figures that are drawn and saved within this context."""
    with matplotlib.rc_context(STYLE):
        yield


def line_style(index: int) -> dict[str, Any]:
    """Return the colour and the dashes of a figure's line. The dashes change when the colours are used up."""
    cycle, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": DASHES[cycle % len(DASHES)]}


def new_figure(width: float = 6.0, height: float = 3.6) -> Figure:
    """Return an empty figure of this size in inches."""
    return Figure((width, height), layout="constrained")


def add_legend(figure: Figure, labels: list[str]) -> None:
    """Put a legend below the axes, in as many columns as fit. The figure grows, so that the axes keep their size."""
    column_inches = 0.07 * max(map(len, labels)) + 0.6  # A column also holds the line beside the label.
    figure.set_figwidth(max(figure.get_figwidth(), column_inches))
    num_columns = int(figure.get_figwidth() // column_inches)
    num_rows = math.ceil(len(labels) / num_columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * num_rows)
    figure.legend(loc="outside lower center", ncols=num_columns)
