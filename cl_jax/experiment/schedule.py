"""When to lower the learning rate and when to stop (Dinu, 2019, section 6.1). It runs on the host, between epochs."""

import dataclasses

import optax

from cl_jax.config.schema import TrainConfig


@dataclasses.dataclass
class Plateau:
    rate: float
    best: float | None = None
    stale_epochs: int = 0
    exhausted: bool = False


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The schedule of one stage. With any kind but "plateau" all epochs run, and the last one's weights stand."""

    train: TrainConfig
    is_first_task: bool
    epochs: int
    unit: float  # The user's own optimiser has its rate inside, so the schedule gives factors on `learning_rate`.

    @property
    def first_rate(self) -> float:
        return ((self.is_first_task and self.train.first_learning_rate) or self.train.learning_rate) / self.unit

    def planned_rate(self, epoch: int) -> float:
        if self.train.schedule == "cosine":
            return self.first_rate * float(optax.cosine_decay_schedule(1.0, self.epochs)(epoch))
        milestones = (self.is_first_task and self.train.first_milestones) or self.train.milestones
        return self.first_rate / self.train.rate_divisor ** sum(epoch >= milestone for milestone in milestones)

    def after_epoch(self, state: Plateau, objective: float) -> Plateau:
        if state.best is None or objective < state.best:
            return Plateau(state.rate, objective)
        if state.stale_epochs + 1 < self.train.patience:
            return Plateau(state.rate, state.best, state.stale_epochs + 1)
        rate = state.rate / self.train.rate_divisor
        return Plateau(rate, state.best, exhausted=rate < self.train.min_rate / self.unit)
