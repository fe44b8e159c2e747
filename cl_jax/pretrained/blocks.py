"""The building blocks of the published networks: products, activations, norms and attention.

An encoder and a language model each have their own norm, exact GELU and attention. The formulas agree, but they round
differently, and a stored model must keep its outputs.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.models.primitives import convolve_padded

Weights = Mapping[str, jax.Array]

PADDING = -1  # This id fills a text's tokens after its end.
MASKED_SCORE = -1e30  # A key with this attention score gets no share.
QUERY_BLOCK = 128  # At most so many of a text's queries attend at a time.
CAUSAL_PARTS = 4  # The blocks of one part of a text read the same keys.

# These are a language model's activations, by their names in config.json.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


def gelu(x: jax.Array) -> jax.Array:
    """Apply an encoder's exact GELU. It is written with `erf`, which ONNX has, while JAX's own uses `erfc`."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


def matmul(x: jax.Array, kernel: jax.Array, transposed: bool = False) -> jax.Array:
    """Multiply `[..., inputs]` by `[inputs, outputs]` in the kernel's type, and sum in float32.

    A `transposed` kernel is `[outputs, inputs]`.
    """
    rows = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
    axes = "ti,oi->to" if transposed else "ti,io->to"
    return jnp.einsum(axes, rows, kernel, preferred_element_type=jnp.float32).reshape(*x.shape[:-1], -1)


def as_bits(weights: Any) -> Any:
    """Return bfloat16 weights as whole numbers. To take a part of them, XLA on a CPU would first convert them all."""
    return weights.view(jnp.uint16) if weights.dtype == jnp.bfloat16 else weights


def from_bits(weights: jax.Array) -> jax.Array:
    return weights.view(jnp.bfloat16) if weights.dtype == jnp.uint16 else weights


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def frozen_matmul(x: jax.Array, kernel: jax.Array, transposed: bool = False) -> jax.Array:
    """Return `matmul` for a kernel that is not trained. The backward product also runs in the kernel's type.

    The kernel may come `as_bits`.
    """
    return matmul(x, from_bits(kernel), transposed)


def _frozen_forward(x: jax.Array, kernel: jax.Array, transposed: bool) -> tuple[jax.Array, jax.Array]:
    return matmul(x, from_bits(kernel), transposed), kernel


def _frozen_backward(transposed: bool, kernel: jax.Array, gradient: jax.Array) -> tuple[jax.Array, None]:
    return matmul(gradient, from_bits(kernel), not transposed), None


frozen_matmul.defvjp(_frozen_forward, _frozen_backward)


def rms_norm(x: jax.Array, epsilon: float) -> jax.Array:
    """Scale the last axis to a root mean square of 1 (Zhang and Sennrich, 2019)."""
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon)


def rope_tables(positions: jax.Array, frequencies: jax.Array) -> jax.Array:
    """Return the cosines and sines of the rotary position embedding (Su et al., 2021), `[2, tokens, head_dim / 2]`."""
    angles = positions[:, None] * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def apply_rope(x: jax.Array, tables: jax.Array) -> jax.Array:
    """Turn `[tokens, heads, head_dim]` by `rope_tables`. As in transformers, a head's two halves make the pairs."""
    cos, sin = tables[:, :, None, None]
    halves = x.reshape(*x.shape[:2], 2, -1)
    signs = jnp.array([[-1.0], [1.0]])
    return (halves * cos + jnp.flip(halves, axis=2) * signs * sin).reshape(x.shape)


def grouped_attention(queries: jax.Array, keys: jax.Array, values: jax.Array, allowed: jax.Array) -> jax.Array:
    """Return the attended values, in the shape of the queries. Several heads of queries may share one of keys.

    Args:
        queries: `[texts, queries, num_heads, head_dim]`, already scaled.
        keys: `[texts, num_key_value_heads, keys, head_dim]`.
        values: an array like `keys`.
        allowed: `[texts or 1, queries, keys]`, true where a query may see a key.
    """
    texts, num_queries, num_heads, head_dim = queries.shape
    # The heads that share keys follow each other on one axis, which makes one large product of several small ones.
    grouped = queries.swapaxes(1, 2).reshape(texts, keys.shape[1], -1, head_dim)
    allowed = jnp.tile(allowed, (1, num_heads // keys.shape[1], 1))
    scores = jnp.where(allowed[:, None], grouped @ keys.mT, MASKED_SCORE)
    # Dividing after the product spares a pass over all scores.
    shares = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    attended = shares @ values / shares.sum(axis=-1, keepdims=True)
    return attended.reshape(texts, num_heads, num_queries, head_dim).swapaxes(1, 2)


def causal_attention(queries: jax.Array, keys: jax.Array, values: jax.Array, window: jax.Array) -> jax.Array:
    """Let each token attend to the `window` tokens that end with it. All arrays are `[texts, length, heads, head_dim]`.

    A long text's queries go in blocks, whose scores are computed again for the gradient. So memory grows with the
    length and not with its square, which `jax.nn.dot_product_attention` achieves only with cuDNN.
    """
    texts, length = queries.shape[:2]
    keys = keys.swapaxes(1, 2)
    values = values.swapaxes(1, 2)

    def attend(num_keys: int, block: tuple[jax.Array, jax.Array]) -> jax.Array:
        block_queries, positions = block
        allowed = visible_keys(positions[None], num_keys, window)
        return grouped_attention(block_queries, keys[:, :, :num_keys], values[:, :, :num_keys], allowed)

    if length <= QUERY_BLOCK:
        return attend(length, (queries, jnp.arange(length)))

    count = math.ceil(length / QUERY_BLOCK)
    size = math.ceil(length / count)
    padded = jnp.pad(queries, ((0, 0), (0, count * size - length), (0, 0), (0, 0)))
    blocks = padded.reshape(texts, count, size, *queries.shape[2:]).swapaxes(0, 1)
    positions = np.arange(count * size).reshape(count, size)
    attended = []
    # An early part of the text needs no later keys. Each part is compiled, so there are few.
    for part in np.array_split(np.arange(count), min(count, CAUSAL_PARTS)):
        attend_block = partial(attend, min(positions[part].max() + 1, length))
        attended.append(jax.lax.map(jax.checkpoint(attend_block), (blocks[part[0] : part[-1] + 1], positions[part])))
    return jnp.concatenate(attended).swapaxes(0, 1).reshape(padded.shape)[:, :length]


def visible_keys(positions: jax.Array, num_keys: int, window: jax.Array) -> jax.Array:
    """Return which keys the queries at `positions`, `[texts, queries]`, may see: those within the `window`."""
    distances = positions[..., None] - jnp.arange(num_keys)
    return (distances >= 0) & (distances < window)


@dataclasses.dataclass(frozen=True)
class EncoderLayers:
    """An encoder's layers, each of which is called by the name under which its weights are published.

    A layer whose weights include `down` and `up` has that low-rank adapter beside it.
    """

    weights: Weights
    precision: str = "float32"  # The matrix products have this type.

    def matmul(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return matmul(x, kernel.astype(self.precision))

    def dense(self, name: str, x: jax.Array) -> jax.Array:
        if f"{name}.kernel" in self.weights:
            y = self.matmul(x, self.weights[f"{name}.kernel"])
        else:
            y = self._with_adapter(name, lambda weight: self.matmul(x, weight.T))
        return y + self.weights.get(f"{name}.bias", 0)

    def convolution(self, name: str, x: jax.Array, stride: int) -> jax.Array:
        """Convolve with the padding that keeps the size at a stride of 1."""

        def convolve(weight: jax.Array) -> jax.Array:
            kernel = weight.transpose(2, 3, 1, 0).astype(self.precision)
            return convolve_padded(x.astype(self.precision), kernel, stride).astype(jnp.float32)

        return self._with_adapter(name, convolve)

    def layer_norm(self, name: str, x: jax.Array, epsilon: float) -> jax.Array:
        standardised = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)
        return standardised * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attention(
        self,
        name: str,
        x: jax.Array,
        num_heads: int,
        num_queries: int,
        is_real: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Attend from the first `num_queries` tokens of `x`, `[examples, tokens, hidden_size]`, to all of them.

        `is_real`, `[examples, tokens]`, is false for padding. `bias`, `[heads, queries, tokens]`, adds to the scores.
        """

        def heads(projection: str, tokens: jax.Array) -> jax.Array:
            projected = self.dense(f"{name}.{projection}", tokens)
            return projected.reshape(*tokens.shape[:2], num_heads, -1).swapaxes(1, 2)

        queries = heads("query", x[:, :num_queries])
        keys = heads("key", x)
        values = heads("value", x)
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        if bias is not None:
            scores += bias
        if is_real is not None:
            scores = jnp.where(is_real[:, None, None], scores, MASKED_SCORE)
        return (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape[0], num_queries, -1)

    def _with_adapter(self, name: str, apply: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Return `apply(weight)`, plus the output of the layer's adapter if it has one."""
        y = apply(self.weights[f"{name}.weight"])
        if f"{name}.down" not in self.weights:
            return y
        return y + self.matmul(apply(self.weights[f"{name}.down"]), self.weights[f"{name}.up"])


def with_kernels(weights: Weights) -> dict[str, jax.Array]:
    """Replace each block's dense `weight` by its transpose, `kernel`.

    A product would otherwise transpose it on every call, which is much of the work for one short text.
    """
    replaced = {}
    for name, weight in weights.items():
        if name.startswith("encoder.layer.") and weight.ndim == 2:
            replaced[name.rpartition(".")[0] + ".kernel"] = weight.T
        else:
            replaced[name] = weight
    return replaced


def without_kernels(weights: Weights) -> dict[str, jax.Array]:
    """Undo `with_kernels`. Adapters and their checkpoints use the published layout."""
    published = {}
    for name, weight in weights.items():
        if name.endswith(".kernel"):
            published[name.removesuffix(".kernel") + ".weight"] = weight.T
        else:
            published[name] = weight
    return published
