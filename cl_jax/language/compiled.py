"""The trainer's functions, compiled for a language model.

The base model's weights are an argument of each, and never part of what it returns. So they are not copied, not
compiled in, and not stored.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cl_jax.core.objectives import token_cross_entropy
from cl_jax.core.values import Batch
from cl_jax.ops.trees import Params
from cl_jax.pretrained.decoder import LanguageModel
from cl_jax.runtime.devices import Devices
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState
from cl_jax.training.trainer import Trainer


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def step(
    devices: Devices, trainer: Trainer, base: Params, state: TrainerState, stage: TaskStage, batch: Batch, rate: Any
) -> tuple[TrainerState, Any]:
    batch = _sharded(batch, devices)
    state, value = trainer.run_steps(_with_base(state, base), stage, lambda step, state: step(state, batch), rate)
    return devices.replicate((_with_base(state, None), value))


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def end_stage(
    devices: Devices, trainer: Trainer, base: Params, state: TrainerState, stage: TaskStage, mean: Any
) -> TrainerState:
    return devices.replicate(_with_base(trainer.end_stage(_with_base(state, base), stage, mean), None))


@jax.jit
def added(mean: Any, value: Any, share: Any) -> Any:
    return optax.tree.scale(share, value) if mean is None else optax.tree.add_scale(mean, share, value)


@partial(jax.jit, static_argnums=(0, 1))
def score(devices: Devices, model: LanguageModel, base: Params, adapters: Params, batch: Batch) -> jax.Array:
    """Return the summed loss, the scored tokens, and the examples in which each of those is the likeliest."""
    batch = _sharded(batch, devices)
    targets = batch.labels
    logits, _ = model.apply(adapters, base, batch.inputs, batch.weight, None, False)
    is_exact = jnp.all((logits.argmax(axis=-1) == targets) | (targets < 0), axis=1)
    return jnp.stack([token_cross_entropy(logits, targets).sum(), jnp.sum(targets >= 0), batch.weight @ is_exact])


def _sharded(batch: Batch, devices: Devices) -> Batch:
    inputs, labels, weight = devices.shard((batch.inputs, batch.labels, batch.weight))
    return batch.replace(inputs=inputs, labels=labels, weight=weight)


def _with_base(state: TrainerState, base: Params) -> TrainerState:
    return state._replace(learner=state.learner.replace(stats=base))
