"""The layers that the backbones share, on weights with their published names."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from cl_jax.models.primitives import convolve_padded

Weights = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Layers:
    """A layer whose weights include `down` and `up` has that low-rank adapter beside it (Hu et al., 2022)."""

    weights: Weights
    precision: str = "float32"  # The matrix products have this type.

    def product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1]).astype(self.precision)
        return jnp.dot(rows, kernel.astype(self.precision), preferred_element_type=float).reshape(*x.shape[:-1], -1)

    def dense(self, name: str, x: jax.Array) -> jax.Array:
        def apply(kernel: jax.Array) -> jax.Array:
            return self.product(x, kernel.T)

        kernel = self.weights.get(f"{name}.kernel")
        z = self._adapted(name, apply) if kernel is None else self.product(x, kernel)
        return z + self.weights.get(f"{name}.bias", 0)

    def convolution(self, name: str, x: jax.Array, stride: int) -> jax.Array:
        """Convolve with the padding that keeps the size at a stride of 1."""

        def apply(kernel: jax.Array) -> jax.Array:
            by_place = kernel.transpose(2, 3, 1, 0).astype(self.precision)
            return convolve_padded(x.astype(self.precision), by_place, stride).astype(jnp.float32)

        return self._adapted(name, apply)

    def norm(self, name: str, x: jax.Array, epsilon: float) -> jax.Array:
        standard = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)
        return standard * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attention(
        self,
        name: str,
        x: jax.Array,
        heads: int,
        queries: int,
        real: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Attend from the first `queries` tokens.

        `real`, `[examples, tokens]`, is false for padding. `bias`, `[heads, queries, tokens]`, is added to the scores.
        """
        q, k, v = (
            self.dense(f"{name}.{part}", own).reshape(*own.shape[:2], heads, -1).swapaxes(1, 2)
            for part, own in {"query": x[:, :queries], "key": x, "value": x}.items()
        )
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        scores = scores if bias is None else scores + bias
        shares = jax.nn.softmax(scores if real is None else jnp.where(real[:, None, None], scores, -1e30))
        return (shares @ v).swapaxes(1, 2).reshape(x.shape[0], queries, -1)

    def _adapted(self, name: str, apply: Callable[[jax.Array], jax.Array]) -> jax.Array:
        z, down = apply(self.weights[f"{name}.weight"]), self.weights.get(f"{name}.down")
        return z if down is None else z + self.product(apply(down), self.weights[f"{name}.up"])


def with_kernels(weights: Weights) -> dict[str, jax.Array]:
    """Replace each block's dense `weight` by its transpose, `kernel`.

    A product would otherwise transpose it on every call, which is much of the work for one short text.
    """
    dense = {name for name, w in weights.items() if name.startswith("encoder.layer.") and w.ndim == 2}
    return _transposed(weights, dense, "kernel")


def without_kernels(weights: Weights) -> dict[str, jax.Array]:
    """Undo `with_kernels`. Adapters and their checkpoints use the published layout."""
    return _transposed(weights, {name for name in weights if name.endswith(".kernel")}, "weight")


def _transposed(weights: Weights, names: set[str], suffix: str) -> dict[str, jax.Array]:
    others = {name: w for name, w in weights.items() if name not in names}
    return others | {f"{name.rpartition('.')[0]}.{suffix}": weights[name].T for name in names}


def gelu(x: jax.Array) -> jax.Array:
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))
