"""Predicting with a state, and a trained model as one Flax module. No example's prediction depends on another's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from cl_jax.core.composition import Combination
from cl_jax.core.model import Model
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.errors import InputError
from cl_jax.models.flax_modules import NnxModel, nnx_variables
from cl_jax.ops.trees import tree_row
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
    if task is not None and jnp.ndim(task) and not all(part.mixes_tasks for part in method.parts):

        def serve_one(example: tuple[Any, jax.Array]) -> Served:
            one_input, one_task = example
            return tree_row(serve(network, method, state, one_input, one_task, learned), 0)

        batches_of_one = jax.tree.map(lambda array: array[:, None], inputs)
        return jax.lax.map(serve_one, (batches_of_one, jnp.asarray(task)))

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
        logits = network.masked(outputs.logits, ctx.classes[batch.task])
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

    def spoiled(array: jax.Array) -> jax.Array:
        if array.shape[:1] != is_unknown.shape or not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        return jnp.where(jnp.expand_dims(is_unknown, range(1, array.ndim)), jnp.nan, array)

    return jax.tree.map(spoiled, outputs)


Predict = Callable[[Learner, Any, Any], jax.Array]  # It maps a learner, inputs and a task to the outputs.


def trained_module(model: Model, learner: Learner, predict: Predict) -> Any:
    """Return a module of the same kind as the user's `model`. The built-in models count as Linen."""
    if isinstance(model, NnxModel):
        return TrainedNnx(model, learner, predict)
    variables = {
        "params": {**learner.shared, "heads": learner.heads},
        "stats": {"body": learner.stats},
        "gates": {"parameters": learner.own, "state": learner.state},
    }
    return TrainedLinen(predict).bind(variables)


class TrainedLinen(nn.Module):
    """A Linen module that predicts from the variables that it is bound to, or that `apply` is given."""

    predict: Predict

    def __call__(self, inputs: Any, task: Any = None) -> jax.Array:
        variables = self.variables
        shared = dict(variables["params"])
        heads = shared.pop("heads")
        gates = variables["gates"]
        learner = Learner(shared, heads, gates["parameters"], variables["stats"]["body"], gates["state"])
        return self.predict(learner, inputs, task)


class TrainedNnx(nnx.Module):
    """An NNX module that predicts from its own variables. Its `body` is the user's module, with the trained weights."""

    def __init__(self, model: NnxModel, learner: Learner, predict: Predict) -> None:
        self.body = model.with_variables(learner.shared["body"], learner.stats)
        self.head = nnx.data(jax.tree.map(nnx.Param, learner.shared.get("head")))
        self.heads = nnx.data(jax.tree.map(nnx.Param, learner.heads))
        self.gates = nnx.data(jax.tree.map(nnx.Variable, {"parameters": learner.own, "state": learner.state}))
        self.predict = predict

    def __call__(self, inputs: Any, task: Any = None) -> jax.Array:
        body, stats = nnx_variables(self.body)
        shared = {"body": body} if self.head is None else {"body": body, "head": _values(self.head)}
        gates = _values(self.gates)
        learner = Learner(shared, _values(self.heads), gates["parameters"], stats, gates["state"])
        return self.predict(learner, inputs, task)


def _values(variables: Any) -> Any:
    return jax.tree.map(lambda variable: variable[...], variables, is_leaf=lambda node: isinstance(node, nnx.Variable))
