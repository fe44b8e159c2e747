"""Predicting for a user, where no example may depend on another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.composition import Method
from cl_jax.core.values import Batch, Learner
from cl_jax.errors import InputError
from cl_jax.training.clock import Clock
from cl_jax.training.network import Network


class Served(NamedTuple):
    outputs: jax.Array
    task: jax.Array  # each example's: the one given or inferred, or else -1
    novelty: jax.Array


def serve(
    network: Network, method: Method, learner: Learner, clock: Clock, inputs: Any, task: Any, learned: int
) -> Served:
    """With a deployed learner."""
    count, problem = jax.tree.leaves(inputs)[0].shape[0], network.problem
    targets = jax.tree.map(lambda y: jnp.zeros((count, *y.shape[1:]), y.dtype), problem.blank_batch().labels)
    batch = Batch(inputs, targets, jnp.asarray(0 if task is None else task), jnp.ones(count))
    method = method.for_serving(task is not None)
    ctx = network.context(method, learner, clock, "predict")
    outputs = ctx.forward(batch)
    if task is not None:
        logits = jnp.where(clock.classes[batch.task], outputs.logits, problem.objective._absent)
        outputs = outputs.replace(logits=logits, task=batch.task)
    elif not outputs.task.ndim and problem.scenario == "task" and learned > 1:
        raise InputError(f"this run has one head per task: give the task, from 0 to {learned - 1}")
    tasks = jnp.broadcast_to(outputs.task if outputs.task.ndim or task is not None else -1, (count,))
    return Served(outputs.logits, tasks, method.novelty(learner, batch, outputs, ctx))
