"""The stages around a caller's own steps, over the batches that `begin_task` and `end_task` are given."""

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.stages import Average, Fit
from cl_jax.core.values import Batch
from cl_jax.errors import InputError
from cl_jax.runtime.devices import Devices
from cl_jax.training.arguments import as_batch
from cl_jax.training.loop import Cursor, StageLoop
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState, is_known

if TYPE_CHECKING:
    from cl_jax.training.trainer import Trainer


class SideStageLoop(StageLoop):
    """The loop over a caller's batches. It never saves and reads no array's value, so it runs under `jit` and `vmap`.

    Where the trainer was not told its epochs, a `Fit` gets its share of the `steps_taken` by the caller.
    """

    def __init__(
        self,
        trainer: "Trainer",
        state: TrainerState,
        train: Iterable[Any],
        valid: Iterable[Any],
        steps_taken: Any = None,
    ) -> None:
        super().__init__(state, Cursor(), Devices())
        self._trainer = trainer
        self._batches = {"train": train, "valid": valid}
        self._steps_taken = steps_taken
        self._epoch_length = 0
        self._weight_of_mean: Any = np.float32(0)

    def begin_stage(self, stage: TaskStage) -> None:
        batches = self._batches[stage.split]
        if not batches:
            raise InputError(f"the stage {stage.name} needs the task's validation batches: pass them as valid=")
        self._weight_of_mean = np.float32(0)
        if isinstance(stage.definition, Fit):
            self._epoch_length = stage.steps or sum(1 for _ in batches)
            self.state = self._trainer.begin_stage(self.state, stage, self._epoch_length)
        else:
            self.state = self._trainer.begin_stage(self.state, stage)

    def chunks(self, stage: TaskStage) -> Iterable[Any]:
        """Return the batches of all the stage's epochs, one by one."""
        batches = self._batches[stage.split]
        if not isinstance(stage.definition, Fit):
            return itertools.islice(batches, stage.definition.batches or None)
        if stage.steps:
            return itertools.repeat(next(iter(batches)), stage.steps)
        endless = itertools.chain.from_iterable(itertools.repeat(batches))
        return itertools.islice(endless, self._fit_steps(stage))

    def take_steps(self, stage: TaskStage, chunk: Any) -> int:
        problem = self._trainer.problem
        batch = as_batch(chunk, self.state.task, problem)
        jax.block_until_ready(self.state)  # On a CPU, many queued steps on sharded batches can hang.
        self.state, value = _step(self._trainer, self.state, stage, batch)
        if isinstance(stage.definition, Average):
            weight = batch.weight.sum()
            if problem.objective == LANGUAGE:
                weight *= batch.mean_length()
            mean = value if self.scratch is None else self.scratch
            self.scratch, self._weight_of_mean = _add_to_mean(mean, self._weight_of_mean, value, weight)
        return 1

    def end_stage(self, stage: TaskStage) -> None:
        self.state = _end_stage(self._trainer, self.state, stage, self.scratch)

    def _fit_steps(self, stage: TaskStage) -> int:
        if self._trainer.epochs:
            return stage.epochs * self._epoch_length
        if not is_known(self._steps_taken):
            raise InputError(f"the stage {stage.name} takes a share of the epochs: under jit, give trainer its epochs=")
        return math.ceil(stage.epoch_share * int(self._steps_taken))


@jax.jit
def _step(trainer: "Trainer", state: TrainerState, stage: TaskStage, batch: Batch) -> tuple[TrainerState, Any]:
    return trainer.run_steps(state, stage, lambda step, state: step(state, batch))


@jax.jit
def _add_to_mean(mean: Any, earlier_weight: Any, value: Any, weight: jax.Array) -> tuple[Any, jax.Array]:
    """Return the running mean and its weight. A batch that is all padding has no mean, and its NaN is left out."""
    total = earlier_weight + weight
    value = optax.tree.where(weight > 0, value, optax.tree.zeros_like(value))
    mean = optax.tree.where(earlier_weight > 0, mean, value)
    return optax.incremental_update(value, mean, weight / total.clip(1e-6)), total


@jax.jit
def _end_stage(trainer: "Trainer", state: TrainerState, stage: TaskStage, mean: Any) -> TrainerState:
    return trainer.end_stage(state, stage, mean)
