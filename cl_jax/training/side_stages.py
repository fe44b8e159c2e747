"""Running the stages around a caller's own steps, over the batches that `begin_task` and `end_task` are given."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.stages import Apply, Average, Fit
from cl_jax.core.values import Batch
from cl_jax.errors import InputError
from cl_jax.training.arguments import as_batch
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState, is_known

if TYPE_CHECKING:
    from cl_jax.training.trainer import Trainer


def run_side_stages(
    trainer: "Trainer",
    state: TrainerState,
    stages: Sequence[TaskStage],
    train: Iterable[Any],
    valid: Iterable[Any],
    steps_taken: Any = None,
) -> TrainerState:
    """If the trainer was not told its epochs, a `Fit` gets its share of the `steps_taken` by the caller."""
    for stage in stages:
        given = valid if stage.split == "valid" else train
        length = None
        mean = None
        total_weight = np.float32(0)
        if not given:
            raise InputError(f"the stage {stage.name} needs the task's validation batches: pass them as valid=")
        if isinstance(stage.definition, Fit):
            length = stage.steps or sum(1 for _ in given)
            batches = _fit_batches(trainer, stage, given, length, steps_taken)
        else:
            batches = (
                () if isinstance(stage.definition, Apply) else itertools.islice(given, stage.definition.batches or None)
            )
        state = trainer.begin_stage(state, stage, length)
        for unchecked in batches:
            batch = as_batch(unchecked, state.task, trainer.problem)
            state, value = _step(trainer, state, stage, batch)
            if isinstance(stage.definition, Average):
                weight = batch.weight.sum()
                if trainer.problem.objective == LANGUAGE:
                    weight *= batch.mean_length()
                mean, total_weight = _add_to_mean(value if mean is None else mean, total_weight, value, weight)
        state = _end_stage(trainer, state, stage, mean)
    return state


def _fit_batches(trainer: "Trainer", stage: TaskStage, given: Iterable[Any], length: int, taken: Any) -> Iterable[Any]:
    if stage.steps:
        return itertools.repeat(next(iter(given)), stage.steps)
    if not trainer.epochs and not is_known(taken):
        raise InputError(f"the stage {stage.name} takes a share of the epochs: under jit, give trainer its epochs=")
    steps = stage.epochs * length if trainer.epochs else math.ceil(stage.epoch_share * int(taken))
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(given)), steps)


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
