"""When to lower the learning rate and when to stop (Dinu, 2019, section 6.1). It runs on the host, between epochs."""

import dataclasses
import math

from cl_jax.files import stored_as


@stored_as("rate", "best", "stale_epochs", "exhausted")
@dataclasses.dataclass
class Plateau:
    rate: float
    best: float | None = None
    stale_epochs: int = 0
    exhausted: bool = False


@dataclasses.dataclass(frozen=True)
class Schedule:
    plateau: bool  # otherwise all epochs run at one rate, and the last one's weights stand
    epochs: int
    rate: float
    patience: int
    divisor: float
    min_rate: float
    keep_optimizer: bool
    balance_tail: bool
    keep_statistics: bool = True

    def epochs_for(self, share: float) -> int:
        return max(1, math.floor(self.epochs * share))

    def after_epoch(self, state: Plateau, objective: float) -> Plateau:
        if state.best is None or objective < state.best:
            return Plateau(state.rate, objective)
        if state.stale_epochs + 1 < self.patience:
            return Plateau(state.rate, state.best, state.stale_epochs + 1)
        rate = state.rate / self.divisor
        return Plateau(rate, state.best, exhausted=rate < self.min_rate)
