"""What an experiment tells its display, and TensorBoard if asked, while it trains."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.experiment.session import Listener
from cl_jax.runtime.progress import Display


class TrialProgress(Listener):
    """It reports a method's way through the tasks. `tested` has each task's number of test examples."""

    def __init__(
        self, display: Display, key: Hashable, label: str, tested: Sequence[int], tensorboard: Path | None
    ) -> None:
        self._display, self._key, self._label = display, key, label
        self._tested, self._tensorboard = tested, tensorboard
        self._writer: Any = None
        self._share = 1.0

    def advanced(self, task: int, epoch: int, share_of_task: float) -> None:
        self._share = share_of_task
        self._display.advance(self._key, task + min(share_of_task / self._display.usual_share, 1))
        self._display.show(f"{self._task(task)}, epoch {epoch + 1}")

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
        counts, overall = self._tested[: task + 1], ""
        if None not in accuracies:
            overall = f", {np.average(accuracies, weights=counts):.3f} on all {sum(counts):,} so far"
        line = f"{self._task(task)} done: accuracy {accuracies[-1]:.3f} on {counts[-1]:,} examples{overall}"
        self._display.write_line(line)
        self._display.usual_share = self._share or 1.0
        self._display.advance(self._key, task + 1)
        self._display.show(self._task(task))

    def close(self) -> None:
        self._display.finish(self._key)
        if self._writer is not None:
            self._writer.close()

    def _task(self, task: int) -> str:
        return f"{self._label}: task {task} ({task + 1}/{len(self._tested)})"


class ReferenceProgress(Listener):
    """It reports the training of one joint reference. In the background it only moves the bar."""

    def __init__(self, display: Display, seed: int, in_background: bool) -> None:
        self._display, self._seed, self._in_background = display, seed, in_background

    def advanced(self, task: int, epoch: int, share_of_task: float) -> None:
        self._display.advance((self._seed, task), (task + 1) * min(share_of_task / self._display.usual_share, 1))
        if not self._in_background:
            self._display.show(f"joint references seed {self._seed}: {task + 1} task(s), epoch {epoch + 1}")

    def task_ended(self, task: int, accuracies: list[float]) -> None:
        self._display.advance((self._seed, task), task + 1)
        self._display.count_reference(self._seed)
