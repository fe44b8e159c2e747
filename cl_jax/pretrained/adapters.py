"""A backbone as a model whose only parameters are low-rank adapters."""

import dataclasses

import jax

from cl_jax.ops.trees import Params
from cl_jax.pretrained.backbone import Backbone
from cl_jax.pretrained.blocks import without_kernels
from cl_jax.pretrained.lora import new_encoder_adapters


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A backbone as a model whose only parameters are low-rank adapters.

    The published weights are its statistics: no method trains or anchors those, and no step has them compiled in.
    """

    backbone: Backbone

    runs_in_loops = False  # A step takes long enough to be a dispatch of its own.

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        published = without_kernels(self.backbone.weights)
        return new_encoder_adapters(key, published, self.backbone.rank), published

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        return self.backbone.forward(stats | params, inputs), stats
