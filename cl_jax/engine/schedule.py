"""When to lower the learning rate and when to stop (Dinu, 2019, section 6.1). It runs on the host, between epochs."""

import dataclasses
import math
from typing import NamedTuple

from cl_jax.files import stored_as


@stored_as("rate", "best", "stale_epochs", "exhausted")
@dataclasses.dataclass
class Plateau:
    rate: float
    best: float | None = None
    stale_epochs: int = 0
    exhausted: bool = False


class First(NamedTuple):
    """What differs in the first task, where it is not 0 or empty."""

    epochs: int = 0
    rate: float = 0.0
    milestones: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Schedule:
    kind: str  # with any but "plateau", all epochs run, and the last one's weights stand
    epochs: int
    rate: float
    patience: int
    divisor: float
    min_rate: float
    keep_optimizer: bool
    balance_tail: bool
    keep_statistics: bool = True
    join_batches: bool = False
    milestones: tuple[int, ...] = ()
    first: First = First()  # noqa: RUF009

    def for_task(self, task: int) -> "Schedule":
        return self if task else dataclasses.replace(self, **{k: v for k, v in self.first._asdict().items() if v})

    def planned_rate(self, epoch: int, epochs: int) -> float:
        if self.kind == "cosine":
            return self.rate * (1 + math.cos(math.pi * epoch / epochs)) / 2
        return self.rate / self.divisor ** sum(epoch >= milestone for milestone in self.milestones)

    def epochs_for(self, share: float) -> int:
        return max(1, math.floor(self.epochs * share))

    def after_epoch(self, state: Plateau, objective: float) -> Plateau:
        if state.best is None or objective < state.best:
            return Plateau(state.rate, objective)
        if state.stale_epochs + 1 < self.patience:
            return Plateau(state.rate, state.best, state.stale_epochs + 1)
        rate = state.rate / self.divisor
        return Plateau(rate, state.best, exhausted=rate < self.min_rate)
