"""The blocks of Llama (Touvron et al., 2023) and GPT-2 (Radford et al., 2019).

They are written here because transformers has dropped its Flax models, and the JAX libraries that have these bring
their own trainers. All blocks are one `lax.scan` over stacked weights, so a deep model compiles as quickly as a shallow
one. Tokens lie in one flat array, so that batches of different lengths share each product with a weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.models.language.adapters import low_rank_update
from cl_jax.models.language.architecture import HEAD, Architecture
from cl_jax.ops.trees import Params

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}

# It maps the layer's number, queries, keys, values and a cache to the attended values and the new cache.
Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


def hidden_states(
    sizes: Architecture,
    base: Params,
    adapters: Params,
    ids: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any = None,
    rematerialise: bool = False,
) -> tuple[jax.Array, Any]:
    """Return what the output layer reads, `[tokens, width]`, and the cache."""
    x = base[sizes.embedding][ids.clip(0)].astype(jnp.float32)
    if sizes.kind == "gpt2":
        x += base["wpe.weight"][positions]

    def block(carry: tuple[jax.Array, Any], layer: Any) -> tuple[tuple[jax.Array, Any], None]:
        (x, cache), (number, weights, own) = carry, layer

        def linear(name: str, x: jax.Array) -> jax.Array:
            y = _product("ti,io->to", x, weights[f"{name}.weight"]) + weights.get(f"{name}.bias", 0)
            return low_rank_update(own.get(name), x, y)

        h = _norm(sizes, weights, sizes.norms[0], x)
        if sizes.kind == "gpt2":
            q, k, v = (own.reshape(len(x), sizes.heads, -1) for own in jnp.split(linear("attn.c_attn", h), 3, axis=1))
        else:
            q, k, v = (linear(f"self_attn.{part}_proj", h).reshape(len(x), -1, sizes.head_size) for part in "qkv")
            q, k = _turned(q, positions, sizes.frequencies), _turned(k, positions, sizes.frequencies)
        attended, cache = attend(number, q, k, v, cache)
        x += linear("attn.c_proj" if sizes.kind == "gpt2" else "self_attn.o_proj", attended.reshape(len(x), -1))

        h, activation = _norm(sizes, weights, sizes.norms[1], x), ACTIVATIONS[sizes.activation]
        if sizes.kind == "gpt2":
            return (x + linear("mlp.c_proj", activation(linear("mlp.c_fc", h))), cache), None
        return (
            x + linear("mlp.down_proj", activation(linear("mlp.gate_proj", h)) * linear("mlp.up_proj", h)),
            cache,
        ), None

    layers = jnp.arange(sizes.depth), base["blocks"], {name: own for name, own in adapters.items() if name != HEAD}
    (x, cache), _ = jax.lax.scan(
        jax.checkpoint(block, prevent_cse=False) if rematerialise else block, (x, cache), layers
    )
    return _norm(sizes, base, sizes.norms[2], x), cache


def output_logits(sizes: Architecture, base: Params, adapters: Params, hidden: jax.Array) -> jax.Array:
    flat, head = hidden.reshape(-1, sizes.width), jax.tree.map(lambda stack: stack[0], adapters.get(HEAD))
    logits = _product("ti,oi->to", flat, base[sizes.embedding if sizes.is_tied else f"{HEAD}.weight"])
    return low_rank_update(head, flat, logits).reshape(*hidden.shape[:-1], -1)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array) -> jax.Array:
    """`q` is `[rows, queries, heads, size]`, `k` and `v` are `[rows, key heads, keys, size]`, and `allowed` is
    `[rows or 1, queries, keys]`. Several heads of queries may share one of keys."""
    grouped = q.reshape(*q.shape[:2], k.shape[1], -1, q.shape[-1]) * q.shape[-1] ** -0.5
    scores = jnp.where(allowed[:, None, None], jnp.einsum("rqhgd,rhkd->rhgqk", grouped, k), -1e30)
    return jnp.einsum("rhgqk,rhkd->rqhgd", jax.nn.softmax(scores), v).reshape(q.shape)


def _product(axes: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum(axes, x.astype(weight.dtype), weight, preferred_element_type=jnp.float32)


def _norm(sizes: Architecture, weights: Params, name: str, x: jax.Array) -> jax.Array:
    """Llama's norm neither centres nor has a bias."""
    x = x - x.mean(axis=1, keepdims=True) if sizes.kind == "gpt2" else x
    x *= jax.lax.rsqrt(jnp.mean(x**2, axis=1, keepdims=True) + sizes.epsilon)
    return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def _turned(x: jax.Array, positions: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Apply the rotary position embedding (Su et al., 2021), which pairs a head's first half with its second."""
    angles = positions[:, None, None] * jnp.array(frequencies, jnp.float32)
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
