"""Causal language models: the blocks of Llama (Touvron et al., 2023) and GPT-2 (Radford et al., 2019).

They are written here because transformers has dropped its Flax models, and the JAX libraries that have these bring
their own trainers. All blocks are one `lax.scan` over stacked weights, so a deep model compiles as quickly as a shallow
one. Tokens lie in one flat array, so that batches of different lengths share each product with a weight.
"""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.model import AdapterModel
from cl_jax.ops.trees import Params
from cl_jax.pretrained.decoder_config import HEAD, Architecture
from cl_jax.pretrained.lora import low_rank_update, new_adapter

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


PADDING = -1


class Tokens(NamedTuple):
    """A batch of texts. The output layer is large, so it runs only at the places whose next token is scored."""

    ids: Any  # [texts, length], with `PADDING` after a text's end
    places: Any  # [texts, scored]
    packed: Any = None  # If it is given, the linear layers run only at these places of the flattened `ids`.

    @classmethod
    def whole(cls, ids: jax.Array) -> "Tokens":
        return cls(ids, jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape))

    @property
    def token_count(self) -> int:
        """The number of tokens that pass through the linear layers."""
        return self.ids.size if self.packed is None else self.packed.size

    def pack(self, values: jax.Array) -> jax.Array:
        """Turn `[texts, length, ...]` into `[tokens, ...]`."""
        flat = values.reshape(-1, *values.shape[2:])
        return flat if self.packed is None else flat[self.packed]

    def unpack(self, values: jax.Array) -> jax.Array:
        """Turn `[tokens, ...]` into `[texts, length, ...]`, with 0 at the padding that was skipped."""
        if self.packed is not None:
            blank = jnp.zeros((self.ids.size, *values.shape[1:]), values.dtype)
            values = blank.at[self.packed].set(values, unique_indices=True)
        return values.reshape(*self.ids.shape, *values.shape[1:])


@dataclasses.dataclass(frozen=True)
class LanguageModel(AdapterModel):
    """The published weights go in as its `stats`: no method trains those, and no step has them compiled in."""

    sizes: Architecture
    layers: tuple[str, ...]  # These have adapters.
    rank: int
    start: int  # This token comes before a document.
    adds_start: bool  # Whether the tokeniser puts it before every text.
    rematerialise: bool = False

    runs_in_loops = False  # A step takes long enough to be a dispatch of its own.

    def init(self, key: jax.Array, inputs: Any) -> tuple[Params, Params]:
        shapes = self.sizes.linear_layers | {HEAD: (self.sizes.width, self.sizes.vocabulary)}
        return {
            name: new_adapter(
                own_key, 1 if name == HEAD else self.sizes.depth, shapes[name][0], self.rank, shapes[name][1]
            )
            for name, own_key in zip(self.layers, jax.random.split(key, len(self.layers)), strict=True)
        }, None

    def apply(
        self, params: Params, stats: Params, inputs: Any, weight: Any, key: Any, train: bool
    ) -> tuple[Any, Params]:
        """Return the logits, `[texts, scored, vocabulary]`, of one `Tokens` or of each in a list."""
        hidden = self.hidden(params, stats, inputs if isinstance(inputs, list) else [inputs])
        flat = self.logits(params, stats, jnp.concatenate([own.reshape(-1, self.sizes.width) for own in hidden]))
        logits = _cut(flat, [own.shape[:2] for own in hidden])
        return logits if isinstance(inputs, list) else logits[0], stats

    def hidden(self, adapters: Params, base: Params, batches: list[Tokens]) -> list[jax.Array]:
        """Return what the output layer reads at each batch's places. Padding comes last, so no real token sees it."""
        ids = jnp.concatenate([batch.pack(batch.ids) for batch in batches])
        positions = jnp.concatenate([batch.pack(Tokens.whole(batch.ids).places) for batch in batches])
        edges = list(itertools.accumulate(batch.token_count for batch in batches[:-1]))

        def by_batch(flat: jax.Array) -> list[jax.Array]:
            return [batch.unpack(part) for batch, part in zip(batches, jnp.split(flat, edges), strict=True)]

        def attend(layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, cache: None) -> tuple[jax.Array, None]:
            attended = []
            for batch, queries, keys, values in zip(batches, by_batch(q), by_batch(k), by_batch(v), strict=True):
                is_earlier = jnp.tri(queries.shape[1], dtype=bool)[None]
                attended.append(batch.pack(attention(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), is_earlier)))
            return jnp.concatenate(attended), None

        flat, _ = hidden_states(self.sizes, base, adapters, ids, positions, attend, None, self.rematerialise)
        return [
            states[jnp.arange(len(states))[:, None], batch.places]
            for batch, states in zip(batches, by_batch(flat), strict=True)
        ]

    def logits(self, adapters: Params, base: Params, hidden: jax.Array) -> jax.Array:
        return output_logits(self.sizes, base, adapters, hidden)


def _cut(flat: jax.Array, shapes: list[tuple[int, ...]]) -> list[jax.Array]:
    """Undo the flattening and joining of arrays whose first two axes had these shapes."""
    parts = jnp.split(flat, list(itertools.accumulate(texts * length for texts, length in shapes[:-1])))
    return [part.reshape(*shape, *flat.shape[1:]) for part, shape in zip(parts, shapes, strict=True)]
