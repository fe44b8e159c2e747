"""What a person sees while a job trains: a bar on a terminal, plain lines elsewhere, and TensorBoard if asked."""

import datetime
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from cl_jax.experiment.job.session import Listener

SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress_bars() -> Iterator[Progress]:
    text = {"markup": False}
    columns = TextColumn("{task.description}", **text), BarColumn(24), TextColumn("{task.fields[status]}", **text)  # type: ignore[arg-type]
    bars = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with nullcontext() if bars.disable else bars:  # rich 13 prints an empty line even for disabled ones
        yield bars


class JobProgress(Listener):
    def __init__(
        self,
        bars: Progress,
        label: str,
        workloads: Sequence[float],
        tested: Sequence[int],
        tensorboard: Path | None = None,
    ) -> None:
        """`workloads` holds each task's relative cost, and `tested` its number of test examples."""
        self._tested = tested
        self._bars, self._label, self._tensorboard = bars, label, tensorboard
        self._edges = np.cumsum([0, *workloads]) / (sum(workloads) or 1)
        self._bar: TaskID | None = None
        self._writer: Any = None
        self._start: tuple[float, float] | None = None  # the time and the share done, after compiling
        self._last_line = time.monotonic()
        self._share = self._usual_share = 1.0

    def advanced(self, task: int, epoch: int, share_of_task: float) -> None:
        # The plateau schedule ends tasks early; the last task tells by how much.
        self._share, now = share_of_task, time.monotonic()
        done = float(np.interp(share_of_task / self._usual_share, (0, 1), self._edges[task : task + 2]))
        started, done_then = self._start = self._start or (now, done)
        left = round((now - started) * (1 - done) / (done - done_then)) if done > done_then else None
        status = f"{self._task(task)}, epoch {epoch + 1}" + (
            f", {datetime.timedelta(seconds=left)} left" if left else ""
        )
        if self._bar is None:
            self._bar = self._bars.add_task(self._label, total=1, status=status)
        self._bars.update(self._bar, completed=done, status=status)
        if self._bars.disable and now - self._last_line > SECONDS_BETWEEN_LINES:
            self._print(status)

    def epoch_ended(self, entry: dict[str, Any], epochs_so_far: int) -> None:
        if self._tensorboard is None:
            return
        if self._writer is None:
            from tensorboardX import SummaryWriter

            self._writer = SummaryWriter(str(self._tensorboard), purge_step=epochs_so_far)
        for key, value in entry.items():
            if isinstance(value, list):
                for site, item in enumerate(value):
                    self._writer.add_scalar(f"{key}/{site}", item, epochs_so_far)
            elif key != "stage":
                self._writer.add_scalar(key, value, epochs_so_far)

    def task_ended(self, task: int, accuracies: list[float]) -> None:
        self._usual_share = self._share
        if self._bars.disable:
            counts, overall = self._tested[: task + 1], ""
            if None not in accuracies:
                overall = f", {np.average(accuracies, weights=counts):.3f} on all {sum(counts):,} so far"
            self._print(f"{self._task(task)} done: accuracy {accuracies[-1]:.3f} on {counts[-1]:,} examples{overall}")

    def close(self) -> None:
        if self._bar is not None:
            self._bars.remove_task(self._bar)
        if self._writer is not None:
            self._writer.close()

    def _task(self, task: int) -> str:
        return f"task {task} ({task + 1}/{len(self._edges) - 1})"

    def _print(self, status: str) -> None:
        self._last_line = time.monotonic()
        print(f"{self._label}: {status}\n", end="", file=sys.stderr, flush=True)  # one write, as threads print too
