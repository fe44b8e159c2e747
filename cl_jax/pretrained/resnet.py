"""ResNet (He et al., 2016), on the weights that transformers or timm publish."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn

from cl_jax.pretrained.layers import Layers, Weights

Unit = tuple[str, str]  # A unit is named by its convolution and its batch norm.


def pooled(config: Mapping[str, Any], layers: Layers, pixels: jax.Array) -> jax.Array:
    """Return the last stage's mean over positions, `[examples, channels]`."""
    weights = layers.weights

    def unit(names: Unit, x: jax.Array, stride: int) -> jax.Array:
        gain, bias, mean, variance = (
            weights[f"{names[1]}.{n}"] for n in ("weight", "bias", "running_mean", "running_var")
        )
        z = layers.convolution(names[0], x, stride)
        return (z - mean) * (gain * jax.lax.rsqrt(variance + 1e-5)) + bias

    of_timm = "conv1.weight" in weights
    stem = ("conv1", "bn1") if of_timm else _parts("embedder.embedder")
    x = nn.max_pool(jax.nn.relu(unit(stem, pixels, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
    for stage, block, units, shortcut in _blocks(config["depths"], weights, of_timm):
        stride = 2 if block == 0 and (stage > 0 or config.get("downsample_in_first_stage")) else 1
        h, strided = x, 1 if len(units) == 3 and not config.get("downsample_in_bottleneck") else 0
        for index, names in enumerate(units):
            h = unit(names, jax.nn.relu(h) if index else h, stride if index == strided else 1)
        x = jax.nn.relu(h + (unit(shortcut, x, stride) if f"{shortcut[0]}.weight" in weights else x))
    return x.mean(axis=(1, 2))


def _blocks(depths: Sequence[int], weights: Weights, of_timm: bool) -> Iterator[tuple[int, int, list[Unit], Unit]]:
    for stage, depth in enumerate(depths):
        for block in range(depth):
            if of_timm:
                name = f"layer{stage + 1}.{block}"
                units = [(f"{name}.conv{index}", f"{name}.bn{index}") for index in (1, 2, 3)]
                shortcut = (f"{name}.downsample.0", f"{name}.downsample.1")
            else:
                name = f"encoder.stages.{stage}.layers.{block}"
                units, shortcut = [_parts(f"{name}.layer.{index}") for index in range(3)], _parts(f"{name}.shortcut")
            is_bottleneck = f"{units[2][0]}.weight" in weights
            yield stage, block, units if is_bottleneck else units[:2], shortcut


def _parts(name: str) -> Unit:
    return f"{name}.convolution", f"{name}.normalization"
