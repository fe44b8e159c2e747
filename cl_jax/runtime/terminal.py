"""Text for a terminal or a pipe. Users' names are never read as markup, and cannot carry escape codes into it."""

import io
from collections.abc import Sequence

UNLIMITED_WIDTH = 10**6  # No line is this wide, so nothing is wrapped or cut off.


def aligned(rows: Sequence[Sequence[str]], right: Sequence[bool] = (), gap: int = 3) -> str:
    """Lay out rows in columns, which are `gap` spaces apart. `right` marks the columns that are aligned to the right.

    Examples:
        >>> print(aligned([["class", "examples"], ["[bold]", "7"]], right=[False, True]))
        class    examples
        [bold]          7
    """
    # The commands that print no table should not wait for these imports.
    from rich.console import Console
    from rich.table import Column
    from rich.table import Table as RichTable
    from rich.text import Text

    columns = [Column(justify="right" if is_right else "left") for is_right in right]
    grid = RichTable.grid(*columns, padding=(0, gap))
    for row in rows:
        cells = [Text(printable(cell)) for cell in row]
        grid.add_row(*cells)
    file = io.StringIO()
    console = Console(file=file, width=UNLIMITED_WIDTH, color_system=None, force_terminal=False, force_jupyter=False)
    console.print(grid)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def printable(text: str) -> str:
    """Write any control character as its escape sequence, so that a terminal shows it and does not obey it."""
    return text if text.isprintable() else repr(text)[1:-1]
