"""ResNet-18 as the CIFAR papers use it (He et al., 2016): a 3×3 stem, and no pooling before the end."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from cl_jax.core.model import activation, statistics_held
from cl_jax.models.primitives import convolve_padded
from cl_jax.ops.trees import Params

BLOCKS, MOMENTUM, EPSILON = 2, 0.1, 1e-5  # These are PyTorch's values.
like_pytorch = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


@dataclasses.dataclass(frozen=True)
class ResNet:
    widths: tuple[int, ...]  # Each stage has one width.
    precision: str = "float32"  # The products have this type while training.
    runs_in_loops = True

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        shapes = {"stem": (3, 3, inputs.shape[-1], self.widths[0])}
        for name, before, width, stride in self._blocks():
            shapes |= {f"{name}a": (3, 3, before, width), f"{name}b": (3, 3, width, width)}
            shapes |= {f"{name}shortcut": (1, 1, before, width)} if (before, 1) != (width, stride) else {}
        params, stats = {}, {}
        for (name, shape), own_key in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
            zeros, ones = jnp.zeros(shape[-1]), jnp.ones(shape[-1])
            params[name] = {"kernel": like_pytorch(own_key, shape), "scale": ones, "bias": zeros}
            stats[name] = {"mean": zeros, "variance": ones}
        return params, stats

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        stats, dtype = dict(stats), self.precision if train else "float32"

        def unit(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
            z = convolve_padded(x.astype(dtype), params[name]["kernel"].astype(dtype), stride).astype(jnp.float32)
            mean, variance = stats[name]["mean"], stats[name]["variance"]
            if train and not statistics_held():
                mean, variance, count = _moments(z, weight > 0)
                measured = {"mean": mean, "variance": variance * count / jnp.maximum(count - 1, 1)}
                stats[name] = jax.tree.map(lambda old, new: old + MOMENTUM * (new - old), stats[name], measured)
            return (z - mean) * (params[name]["scale"] * jax.lax.rsqrt(variance + EPSILON)) + params[name]["bias"]

        x = activation(unit("stem", inputs))
        for name, _, _, stride in self._blocks():
            shortcut = unit(f"{name}shortcut", x, stride) if f"{name}shortcut" in params else x
            x = activation(shortcut + unit(f"{name}b", activation(unit(f"{name}a", x, stride))))
        return x.mean(axis=(1, 2)), stats

    def _blocks(self) -> Iterator[tuple[str, int, int, int]]:
        """Yield each block's name, its channels before and after, and its stride."""
        widths = [width for width in self.widths for _ in range(BLOCKS)]
        for index, (before, width) in enumerate(itertools.pairwise([widths[0], *widths])):
            yield f"block{index}", before, width, 2 if index and index % BLOCKS == 0 else 1


def _moments(z: jax.Array, real: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each channel's mean and variance over the real examples, and the number of values behind them."""
    count = real.sum() * z.shape[1] * z.shape[2]

    def mean(values: jax.Array) -> jax.Array:
        return jnp.dot(real / count, values.sum(axis=(1, 2)), precision="highest")

    centre = mean(z)
    return centre, jnp.maximum(mean(jnp.square(z)) - jnp.square(centre), 0), count
