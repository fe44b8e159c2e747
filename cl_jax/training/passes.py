"""The stages that do not optimise, one batch at a time."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cl_jax.core.composition import Hook, Method
from cl_jax.core.stages import Fit, Stage
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.training.clock import Clock
from cl_jax.training.network import Network
from cl_jax.training.state import strongly_typed

Stream = tuple[int, int]  # names a stage's random numbers


def streams(stages: Sequence[Stage]) -> list[Stream]:
    """By name and not by position, so that all methods see the same batches and dropout masks."""
    names = [stage.name if isinstance(stage, Fit) else str(hooks(stage)[0]) for stage in stages]
    return [(zlib.crc32(name.encode()), names[:index].count(name)) for index, name in enumerate(names)]


def hooks(stage: Stage) -> tuple[Hook, ...]:
    values = (getattr(stage, field.name) for field in dataclasses.fields(stage))
    return tuple(Hook.of(value) for value in values if callable(value))


def update(network: Network, hook: Hook, method: Method, learner: Learner, clock: Clock, *arguments: Any) -> Learner:
    """An `Apply`, one batch of a `Sweep`, or the end of an `Average`."""
    return strongly_typed(method.update(hook, learner, *arguments, ctx=_context(network, hook, method, learner, clock)))


def zero_mean(network: Network, hook: Hook, method: Method, learner: Learner, clock: Clock, batch: Batch) -> Any:
    """Zeros in the shape of what an `Average` measures."""
    ctx = _context(network, hook, method, learner, clock)
    shapes = jax.eval_shape(lambda: method.call(hook, learner, batch, ctx=ctx))
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes)


def add_to_mean(
    network: Network, hook: Hook, method: Method, learner: Learner, clock: Clock, batch: Batch, mean: Any, count: Any
) -> Any:
    """One batch's part in an `Average` over `count` examples."""
    value = method.call(hook, learner, batch, ctx=_context(network, hook, method, learner, clock))
    return optax.tree.add(mean, optax.tree.scale(batch.weight.sum() / count, value))


def _context(network: Network, hook: Hook, method: Method, learner: Learner, clock: Clock) -> Context:
    return network.context(method, learner, clock, "measure", str(hook))
