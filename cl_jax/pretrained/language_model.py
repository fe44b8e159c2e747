"""Causal language models: the blocks of Llama (Touvron et al., 2023) and GPT-2 (Radford et al., 2019).

They are written here because transformers has dropped its Flax models, and the JAX libraries that have these bring
their own trainers. All blocks are one `lax.scan` over stacked weights, so a deep model compiles as quickly as a shallow
one. Tokens lie in one flat array, so that batches of different lengths share each product with a weight.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.model import AdapterModel
from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import ACTIVATIONS, apply_rope, grouped_attention, matmul, rms_norm
from cl_jax.pretrained.language_model_files import HEAD, Architecture
from cl_jax.pretrained.lora import low_rank_update, new_adapter

# It maps the layer's number, queries, keys, values and a cache to the attended values and the new cache.
Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


class Tokens(NamedTuple):
    """A batch of texts. The output layer is large, so it runs only at the places whose next token is scored."""

    ids: Any  # [texts, length], with `PADDING` after a text's end
    places: Any  # [texts, scored]
    packed: Any = None  # If it is given, the linear layers run only at these places of the flattened `ids`.

    @classmethod
    def whole(cls, ids: jax.Array) -> "Tokens":
        """Return a batch in which every place is scored."""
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
    """A causal language model whose parameters are its adapters.

    The published weights, the `base`, go in as its `stats`: no method trains those, and no step has them compiled in.
    """

    architecture: Architecture
    layers: tuple[str, ...]  # These have adapters.
    rank: int
    start: int  # This token comes before a document.
    adds_start: bool  # With it, the tokenizer puts that token before every text.
    rematerialise: bool = False

    runs_in_loops = False  # A step takes long enough to be a dispatch of its own.

    def init(self, key: jax.Array, inputs: Any) -> tuple[Params, Params]:
        architecture = self.architecture
        adapters = {}
        for name, layer_key in zip(self.layers, jax.random.split(key, len(self.layers)), strict=True):
            if name == HEAD:
                adapters[name] = new_adapter(layer_key, 1, architecture.hidden_size, self.rank, architecture.vocab_size)
            else:
                num_inputs, num_outputs = architecture.linear_layers[name]
                adapters[name] = new_adapter(layer_key, architecture.num_layers, num_inputs, self.rank, num_outputs)
        return adapters, None

    def apply(
        self, params: Params, stats: Params, inputs: Any, weight: Any, key: Any, train: bool
    ) -> tuple[Any, Params]:
        """Return the logits, `[texts, scored, vocab_size]`, of one `Tokens` or of each in a list."""
        is_list = isinstance(inputs, list)
        hidden = self.hidden(params, stats, inputs if is_list else [inputs])
        rows = [states.reshape(-1, self.architecture.hidden_size) for states in hidden]
        flat_logits = self.logits(params, stats, jnp.concatenate(rows))

        parts = _split_rows(flat_logits, [len(batch_rows) for batch_rows in rows])
        logits = [part.reshape(*states.shape[:2], part.shape[-1]) for part, states in zip(parts, hidden, strict=True)]
        return (logits if is_list else logits[0]), stats

    def hidden(self, adapters: Params, base: Params, batches: list[Tokens]) -> list[jax.Array]:
        """Return what the output layer reads at each batch's places. Padding comes last, so no real token sees it."""
        ids = jnp.concatenate([batch.pack(batch.ids) for batch in batches])
        positions = jnp.concatenate([batch.pack(Tokens.whole(batch.ids).places) for batch in batches])

        def by_batch(flat: jax.Array) -> list[jax.Array]:
            parts = _split_rows(flat, [batch.token_count for batch in batches])
            return [batch.unpack(part) for batch, part in zip(batches, parts, strict=True)]

        def attend(layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, cache: None) -> tuple[jax.Array, None]:
            attended = []
            for batch, queries, keys, values in zip(batches, by_batch(q), by_batch(k), by_batch(v), strict=True):
                is_earlier = jnp.tri(queries.shape[1], dtype=bool)[None]
                outputs = grouped_attention(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), is_earlier)
                attended.append(batch.pack(outputs))
            return jnp.concatenate(attended), None

        flat, _ = hidden_states(self.architecture, base, adapters, ids, positions, attend, None, self.rematerialise)
        at_places = []
        for batch, states in zip(batches, by_batch(flat), strict=True):
            texts = jnp.arange(len(states))[:, None]
            at_places.append(states[texts, batch.places])
        return at_places

    def logits(self, adapters: Params, base: Params, hidden: jax.Array) -> jax.Array:
        """Apply the output layer, from `[..., hidden_size]` to `[..., vocab_size]`."""
        architecture = self.architecture
        rows = hidden.reshape(-1, architecture.hidden_size)
        adapter = jax.tree.map(lambda stack: stack[0], adapters.get(HEAD))
        weight = base[architecture.embedding if architecture.tie_word_embeddings else f"{HEAD}.weight"]
        logits = low_rank_update(adapter, rows, matmul(rows, weight, transposed=True))
        return logits.reshape(*hidden.shape[:-1], -1)


def hidden_states(
    architecture: Architecture,
    base: Params,
    adapters: Params,
    ids: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any = None,
    rematerialise: bool = False,
) -> tuple[jax.Array, Any]:
    """Run flat `ids` through all blocks. Return what the output layer reads, `[tokens, hidden_size]`, and the cache.

    The caller's `attend` knows which tokens belong to one text, and what the cache holds.
    """
    x = base[architecture.embedding][ids.clip(0)].astype(jnp.float32)
    if architecture.is_gpt2:
        x += base["wpe.weight"][positions]

    def run_block(carry: tuple[jax.Array, Any], layer: Any) -> tuple[tuple[jax.Array, Any], None]:
        x, cache = carry
        number, weights, block_adapters = layer
        block = _Block(architecture, weights, block_adapters)
        queries, keys, values = block.attention_inputs(x, positions)
        attended, cache = attend(number, queries, keys, values, cache)
        x += block.attention_output(attended)
        x += block.mlp(x)
        return (x, cache), None

    step = jax.checkpoint(run_block, prevent_cse=False) if rematerialise else run_block
    stacked_adapters = {name: adapter for name, adapter in adapters.items() if name != HEAD}
    layers = (jnp.arange(architecture.num_layers), base["blocks"], stacked_adapters)
    (x, cache), _ = jax.lax.scan(step, (x, cache), layers)
    return _norm(architecture, base, architecture.final_norm, x), cache


class _Block(NamedTuple):
    """One block's weights and adapters. Its methods take flat tokens, `[tokens, ...]`."""

    architecture: Architecture
    weights: Params
    adapters: Params

    def attention_inputs(self, x: jax.Array, positions: jax.Array) -> list[jax.Array]:
        """Return the queries, keys and values, each `[tokens, heads, head_dim]`."""
        architecture = self.architecture
        h = _norm(architecture, self.weights, architecture.attention_norm, x)
        if architecture.is_gpt2:
            parts = jnp.split(self._linear("attn.c_attn", h), 3, axis=1)
            return [part.reshape(len(x), architecture.num_heads, -1) for part in parts]
        shape = (len(x), -1, architecture.head_dim)
        queries = self._linear("self_attn.q_proj", h).reshape(shape)
        keys = self._linear("self_attn.k_proj", h).reshape(shape)
        values = self._linear("self_attn.v_proj", h).reshape(shape)
        frequencies = architecture.rope_frequencies
        return [apply_rope(queries, positions, frequencies), apply_rope(keys, positions, frequencies), values]

    def attention_output(self, attended: jax.Array) -> jax.Array:
        name = "attn.c_proj" if self.architecture.is_gpt2 else "self_attn.o_proj"
        return self._linear(name, attended.reshape(-1, self.weights[f"{name}.weight"].shape[0]))

    def mlp(self, x: jax.Array) -> jax.Array:
        h = _norm(self.architecture, self.weights, self.architecture.mlp_norm, x)
        activation = ACTIVATIONS[self.architecture.hidden_act]
        if self.architecture.is_gpt2:
            return self._linear("mlp.c_proj", activation(self._linear("mlp.c_fc", h)))
        gate = activation(self._linear("mlp.gate_proj", h))
        return self._linear("mlp.down_proj", gate * self._linear("mlp.up_proj", h))

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        y = matmul(x, self.weights[f"{name}.weight"]) + self.weights.get(f"{name}.bias", 0)
        return low_rank_update(self.adapters.get(name), x, y)


def _norm(architecture: Architecture, weights: Params, name: str, x: jax.Array) -> jax.Array:
    """Apply GPT-2's layer norm, or Llama's RMS norm, which neither centres nor has a bias."""
    if architecture.is_gpt2:
        x -= x.mean(axis=1, keepdims=True)
    return rms_norm(x, architecture.norm_eps) * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def _split_rows(rows: jax.Array, counts: Sequence[int]) -> list[jax.Array]:
    """Undo the concatenation of arrays that had these numbers of rows."""
    return jnp.split(rows, list(itertools.accumulate(counts[:-1])))
