"""A backbone as a model whose only parameters are low-rank adapters (Hu et al., 2022)."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params
from cl_jax.pretrained.backbone import Backbone
from cl_jax.pretrained.layers import without_kernels


@dataclasses.dataclass(frozen=True)
class Adapted:
    """This model has an adapter on each attention's query and value, or on each 3×3 convolution.

    The published weights are its statistics: no method trains or anchors those, and no step has them compiled in.
    """

    backbone: Backbone

    @property
    def runs_in_loops(self) -> bool:
        return False  # A step takes long enough to be a dispatch of its own.

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        published, rank, adapters = without_kernels(self.backbone.weights), self.backbone.rank, {}
        names = sorted(
            n for n, w in published.items() if re.search(r"(query|value)\.weight$", n) or w.shape[2:] == (3, 3)
        )
        for name, own_key in zip(names, jax.random.split(key, len(names)), strict=True):
            layer, (outputs, *fan_in) = name.removesuffix(".weight"), published[name].shape
            adapters[f"{layer}.down"] = jax.random.normal(own_key, (rank, *fan_in)) / math.sqrt(math.prod(fan_in))
            adapters[f"{layer}.up"] = jnp.zeros((rank, outputs))  # The model thus starts as it was published.
        return adapters, published

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        return self.backbone.forward(stats | params, inputs), stats
