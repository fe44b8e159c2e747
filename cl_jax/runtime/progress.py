"""What a person sees while a command works: one bar on a terminal, and plain lines elsewhere."""

import datetime
import math
import sys
import threading
import time
from collections.abc import Hashable

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

SECONDS_BETWEEN_LINES = 60  # After so long a silence, a log gets a line that shows that the job is alive.


class Display:
    """The progress of all the jobs of a command, on standard error. Any thread may report to it.

    Work is counted in tasks, so a joint reference on four tasks is four times the work of learning one. Each job
    reports under its own key, and a key that was not expected does not move the bar.
    """

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._is_terminal = sys.stderr.isatty() and console.is_interactive
        self._bar = Progress(
            BarColumn(20),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="ellipsis", ratio=1)),
            console=console,
            transient=True,
            expand=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._row = self._bar.add_task("", total=1)
        self._lock = threading.Lock()
        self._expected: dict[Hashable, float] = {}
        self._done: dict[Hashable, float] = {}
        self._worked = 0.0  # This leaves out what a checkpoint or a stored reference already had.
        self._started: float | None = None
        self._last_line = time.monotonic()
        self._status = ""
        # The plateau schedule ends tasks early. This is the share of its epochs that the latest task took.
        self.usual_share = 1.0

    def expect(self, key: Hashable, tasks: float) -> None:
        """Add a job of so many tasks to the work that the bar stands for."""
        with self._lock:
            self._expected[key] = tasks
            self._done.pop(key, None)  # A method with other training settings needs its references anew.

    def advance(self, key: Hashable, tasks: float) -> None:
        """Note how many tasks a job has behind it. The clock starts with the first report, which is after compiling."""
        with self._lock:
            self._worked += max(tasks - self._done.get(key, tasks), 0)
            self._done[key] = tasks
            self._started = self._started or time.monotonic()
            self._draw()

    def finish(self, key: Hashable) -> None:
        """Note that a job has no work left, whether it has trained, failed or found its result stored."""
        with self._lock:
            self._done[key] = math.inf
            self._draw()

    def show(self, status: str) -> None:
        """Say what the foreground is doing. Background threads never do, which keeps a log's lines in order."""
        with self._lock:
            self._status = status
            self._draw()
        if self._is_terminal:
            self._bar.start()
        elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self.write_line(self._bar.tasks[0].description)

    def write_line(self, line: str) -> None:
        """Write a line of the log, which takes the bar's place where there is no terminal."""
        if not self._is_terminal:
            self._last_line = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._is_terminal:
            self._bar.stop()

    def _draw(self) -> None:
        total = sum(self._expected.values())
        left = sum(max(tasks - self._done.get(key, 0), 0) for key, tasks in self._expected.items())
        elapsed = time.monotonic() - self._started if self._started else 0
        seconds = round(elapsed * left / self._worked) if self._worked else 0
        estimate = f", {datetime.timedelta(seconds=seconds)} left" if seconds else ""
        self._bar.update(self._row, completed=1 - left / (total or 1), description=self._status + estimate)
