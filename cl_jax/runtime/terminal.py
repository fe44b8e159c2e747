"""Text for a terminal or a pipe. Users' names are never read as markup, and cannot carry escape codes into it."""

import io
from collections.abc import Sequence

UNLIMITED = 10**6  # No line is so wide, so that nothing is wrapped or cut off.


def aligned(rows: Sequence[Sequence[str]], right: Sequence[bool] = (), gap: int = 3) -> str:
    """Lay out rows in columns, which are `gap` spaces apart. `right` marks the columns that are aligned to the right.

    Examples:
        >>> print(aligned([["class", "examples"], ["[bold]", "7"]], right=[False, True]))
        class    examples
        [bold]          7
    """
    from rich.console import Console  # The commands that print no table should not wait for it.
    from rich.table import Column, Table
    from rich.text import Text

    table = Table.grid(*(Column(justify="right" if own else "left") for own in right), padding=(0, gap))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    file = io.StringIO()
    Console(file=file, width=UNLIMITED, color_system=None, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def printable(text: str) -> str:
    """Write any control character as its escape sequence, so that a terminal shows it and does not obey it."""
    return text if text.isprintable() else repr(text)[1:-1]
