"""Predicting for a user, where no example may depend on another."""

from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.core.composition import Method
from cl_jax.core.values import Batch, Learner
from cl_jax.errors import InputError
from cl_jax.training.clock import Clock
from cl_jax.training.network import Network


def serve(
    network: Network, method: Method, learner: Learner, clock: Clock, inputs: Any, task: Any, learned: int
) -> tuple[jax.Array, jax.Array]:
    """The outputs of a deployed learner, and each example's task: the one given or inferred, or else -1."""
    count, problem = jax.tree.leaves(inputs)[0].shape[0], network.problem
    targets = jax.tree.map(lambda y: jnp.zeros((count, *y.shape[1:]), y.dtype), problem.blank_batch().labels)
    batch = Batch(inputs, targets, jnp.asarray(0 if task is None else task), jnp.ones(count))
    outputs = network.context(method.for_serving(task is not None), learner, clock, "predict").forward(batch)
    if task is not None:
        logits = jnp.where(clock.classes[batch.task], outputs.logits, problem.objective._absent)
        return logits, jnp.broadcast_to(batch.task, (count,))
    if not outputs.task.ndim and problem.scenario == "task" and learned > 1:
        raise InputError(f"this run has one head per task: give the task, from 0 to {learned - 1}")
    return outputs.logits, jnp.broadcast_to(outputs.task if outputs.task.ndim else -1, (count,))
