"""A bar for one long wait, such as a download or the computing of features."""

import sys
import time
from typing import TYPE_CHECKING, Self

from cl_jax.runtime.terminal import printable

if TYPE_CHECKING:
    from rich.progress import Progress

SECONDS_BEFORE_SHOWN = 2


class ProgressBar:
    """A bar on standard error, which appears only on a terminal and only once the work has taken a while.

    Use it in a `with` block. Its `total`, `update`, `reset` and `close` are what pooch asks of a bar.
    """

    def __init__(self, description: str, total: int = 0, in_bytes: bool = False) -> None:
        self.total = total
        self._description = printable(description)
        self._in_bytes = in_bytes
        self._completed = 0
        self._started = time.monotonic()
        self._progress: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def update(self, amount: int) -> None:
        """Add to the work that is done."""
        self._completed += amount
        if self._progress is None and time.monotonic() - self._started >= SECONDS_BEFORE_SHOWN and sys.stderr.isatty():
            self._progress = self._show()
        if self._progress is not None:
            self._progress.update(self._progress.task_ids[0], completed=self._completed)

    def reset(self) -> None:
        self._completed = 0

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()
            self._progress = None

    def _show(self) -> "Progress":
        from rich import console, progress  # Work that ends quickly should not wait for these.

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.DownloadColumn() if self._in_bytes else progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task(self._description, total=self.total or None, completed=self._completed)
        bar.start()
        return bar
