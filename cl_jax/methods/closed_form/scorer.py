"""The model that a closed-form head runs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from cl_jax.core.model import Model
from cl_jax.ops.trees import Params


@struct.dataclass
class FeatureExtractor:
    """It makes the features, which are the inputs themselves or the outputs of the user's model."""

    params: Params = None
    model: Model | None = struct.field(pytree_node=False, default=None)

    def features(
        self, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        if self.model:
            inputs, stats = self.model.apply(self.params, stats, inputs, weight, key, train)
        return inputs.reshape(inputs.shape[0], -1), stats


@dataclasses.dataclass(frozen=True)
class Scorer:
    """This model's features are the class scores for each example's `"head"`.

    While the model below it is `"adapting"`, a linear probe gives them in place of the closed-form solution.
    """

    strategy: Any
    slots: tuple[int, int]  # (heads, outputs)
    model: Model | None

    @property
    def runs_in_loops(self) -> bool:
        return not self.model or self.model.runs_in_loops

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        params, stats = self.model.init(jax.random.fold_in(key, 1), inputs) if self.model else (None, None)
        below, method = FeatureExtractor(params, self.model), self.strategy
        width = jax.eval_shape(lambda: below.features(stats, inputs, jnp.ones(1), key, False)[0]).size
        drawn = method.draw(key, width)
        h, members = method.head.embed(drawn, jnp.zeros((1, width))), jnp.ones((1, *self.slots))
        shapes = jax.eval_shape(lambda: method.head.solve(method.moments(h, members), jnp.ones(())))
        solution = optax.tree.zeros_like(shapes)
        probe = jnp.zeros((*self.slots, width)) if self.model else None
        return {"below": below, "probe": probe, "drawn": drawn, "solution": solution, "sharpness": jnp.ones(())}, stats

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        features, stats = params["below"].features(stats, inputs, weight, key, train)
        if params.get("adapting"):
            scores = jnp.einsum("bf,tcf->btc", features, params["probe"])
        else:
            head = self.strategy.head
            scores = params["sharpness"] * head.scores(params["solution"], head.embed(params["drawn"], features))
        return scores[jnp.arange(scores.shape[0]), params.get("head", 0)], stats
