"""ResNet-18 as the CIFAR papers use it (He et al., 2016): a 3×3 stem, and no pooling before the end."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.model import activation, statistics_held
from cl_jax.models.primitives import convolve_padded
from cl_jax.ops.trees import Params

BLOCKS_A_STAGE = 2
# Batch norm and the first weights follow PyTorch.
MOMENTUM = 0.1
EPSILON = 1e-5
like_pytorch = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class _BasicBlock(NamedTuple):
    name: str
    inputs: int
    outputs: int
    stride: int


@dataclasses.dataclass(frozen=True)
class ResNet:
    """A ResNet whose parameters hold, by name, each convolution's kernel with the scale and bias of its batch norm."""

    widths: tuple[int, ...]  # Each stage has one width.
    precision: str = "float32"  # The products have this type while training.
    runs_in_loops = True

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        shapes = {"stem": (3, 3, inputs.shape[-1], self.widths[0])}
        for block in self._blocks():
            shapes[f"{block.name}a"] = (3, 3, block.inputs, block.outputs)
            shapes[f"{block.name}b"] = (3, 3, block.outputs, block.outputs)
            if block.inputs != block.outputs or block.stride != 1:
                shapes[f"{block.name}shortcut"] = (1, 1, block.inputs, block.outputs)

        params = {}
        stats = {}
        for (name, shape), layer_key in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
            zeros = jnp.zeros(shape[-1])
            ones = jnp.ones(shape[-1])
            params[name] = {"kernel": like_pytorch(layer_key, shape), "scale": ones, "bias": zeros}
            stats[name] = {"mean": zeros, "variance": ones}
        return params, stats

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        stats = dict(stats)
        dtype = self.precision if train else "float32"

        def convolve_and_normalise(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
            layer = params[name]
            z = convolve_padded(x.astype(dtype), layer["kernel"].astype(dtype), stride).astype(jnp.float32)
            if train and not statistics_held():
                mean, variance, count = _moments(z, weight > 0)
                measured = {"mean": mean, "variance": variance * count / jnp.maximum(count - 1, 1)}
                stats[name] = jax.tree.map(lambda old, new: old + MOMENTUM * (new - old), stats[name], measured)
            else:
                mean = stats[name]["mean"]
                variance = stats[name]["variance"]
            return (z - mean) * (layer["scale"] * jax.lax.rsqrt(variance + EPSILON)) + layer["bias"]

        x = activation(convolve_and_normalise("stem", inputs))
        for block in self._blocks():
            shortcut = x
            if f"{block.name}shortcut" in params:
                shortcut = convolve_and_normalise(f"{block.name}shortcut", x, block.stride)
            h = activation(convolve_and_normalise(f"{block.name}a", x, block.stride))
            x = activation(shortcut + convolve_and_normalise(f"{block.name}b", h))
        return x.mean(axis=(1, 2)), stats

    def _blocks(self) -> Iterator[_BasicBlock]:
        channels = self.widths[0]
        for stage, width in enumerate(self.widths):
            for index in range(BLOCKS_A_STAGE):
                stride = 2 if stage > 0 and index == 0 else 1
                yield _BasicBlock(f"block{stage * BLOCKS_A_STAGE + index}", channels, width, stride)
                channels = width


def _moments(z: jax.Array, is_real: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each channel's mean and variance over the real examples, and the number of values behind them."""
    count = is_real.sum() * z.shape[1] * z.shape[2]

    def average(values: jax.Array) -> jax.Array:
        return jnp.dot(is_real / count, values.sum(axis=(1, 2)), precision="highest")

    mean = average(z)
    variance = jnp.maximum(average(jnp.square(z)) - jnp.square(mean), 0)
    return mean, variance, count
