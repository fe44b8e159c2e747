"""Predicting with a state. For a user, no example's prediction may depend on another example."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.composition import Combination
from cl_jax.core.values import Batch, Context
from cl_jax.errors import InputError
from cl_jax.training.network import Network
from cl_jax.training.state import StepInfo, TrainerState


class Served(NamedTuple):
    """What a user's inputs gave."""

    outputs: jax.Array
    task: jax.Array  # Each example has the task that was given or inferred, or else -1.
    novelty: jax.Array


def predict_context(network: Network, method: Combination, state: TrainerState) -> Context:
    return network.context(method, state.learner, StepInfo.of(state), "predict")


def deployed(network: Network, method: Combination, state: TrainerState) -> TrainerState:
    """Return the state that predicts, such as IMM's merge. It has no optimiser."""
    learner = method.deploy(state.learner, predict_context(network, method, state))
    return state._replace(learner=learner, optimizer=())


def serve(network: Network, method: Combination, state: TrainerState, inputs: Any, task: Any, learned: int) -> Served:
    """Predict as a user asks, with or without a task. The `state` must come from `deployed`."""
    problem = network.problem
    count = jax.tree.leaves(inputs)[0].shape[0]
    targets = jax.tree.map(
        lambda blank: jnp.zeros((count, *blank.shape[1:]), blank.dtype), problem.blank_batch().labels
    )
    batch = Batch(inputs, targets, jnp.asarray(0 if task is None else task), jnp.ones(count))
    method = method.for_serving(task is not None)
    ctx = predict_context(network, method, state)
    outputs = ctx.forward(batch)
    has_task = task is not None or outputs.task.ndim > 0  # A method that infers tasks gives one for each example.
    if task is not None and problem.outputs:
        logits = jnp.where(ctx.classes[batch.task], outputs.logits, problem.objective._absent)
        outputs = outputs.replace(logits=logits, task=batch.task)
    elif not has_task and problem.scenario == "task" and learned > 1:
        raise InputError(f"this run has one head per task: give the task, from 0 to {learned - 1}")
    tasks = jnp.broadcast_to(outputs.task if has_task else -1, (count,))
    return Served(outputs.logits, tasks, method.novelty(state.learner, batch, outputs, ctx))


@partial(jax.jit, static_argnums=(0, 1))
def predict(
    network: Network, heads: int, method: Combination, state: TrainerState, inputs: Any, task: Any
) -> jax.Array:
    """Return the outputs for any state, also one in the middle of a task."""
    return predict_deployed(network, heads, method, deployed(network, method, state), inputs, task)


@partial(jax.jit, static_argnums=(0, 1))
def predict_deployed(
    network: Network, heads: int, method: Combination, state: TrainerState, inputs: Any, task: Any
) -> jax.Array:
    """Return the outputs for a state from `deployed`. A traced task cannot be refused, so an unknown one gives NaN."""
    outputs, tasks, _ = serve(network, method, state, inputs, task, heads)
    is_unknown = (tasks > state.task) | ((tasks < 0) & (task is not None))
    return jnp.where(jnp.expand_dims(is_unknown, range(1, outputs.ndim)), jnp.nan, outputs)
