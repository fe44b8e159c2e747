"""A trained model as one Flax module, with its gates and heads. `Trainer.module` makes them."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

from cl_jax.core.model import Model
from cl_jax.core.values import Learner
from cl_jax.models.flax_modules import NnxModel, nnx_variables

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
