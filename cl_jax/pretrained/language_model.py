"""Causal language models: the blocks of Llama (Touvron et al., 2023), of its relatives, and of GPT-2.

They are written here because transformers has dropped its Flax models, and the JAX libraries that have these bring
their own trainers. All blocks are one `lax.scan` over stacked weights, so a deep model compiles as quickly as a shallow
one. Tokens lie in one flat array, so that batches of different lengths share each product with a weight.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from cl_jax.core.model import AdapterModel
from cl_jax.core.objectives import is_right, token_cross_entropy
from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import (
    ACTIVATIONS,
    apply_rope,
    as_bits,
    causal_attention,
    from_bits,
    frozen_matmul,
    rms_norm,
    rope_tables,
)
from cl_jax.pretrained.language_model_files import HEAD, Architecture
from cl_jax.pretrained.lora import low_rank_update, new_adapter

# It maps the layer's number, queries, keys, values and a cache to the attended values and the new cache.
Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]
Measure = Callable[[jax.Array], Any]  # It maps a linear layer's inputs, `[tokens, inputs]`, to any arrays.

KEPT = "kept for the gradient"
MOST_LOGITS = 2**24  # A loss is computed from about so many at a time.
# Each of these linear layers reads what another reads.
SAME_INPUTS = {
    "self_attn.k_proj": "self_attn.q_proj",
    "self_attn.v_proj": "self_attn.q_proj",
    "mlp.up_proj": "mlp.gate_proj",
}


class ChatFormat(NamedTuple):
    """The tokens that a chat template puts around the user's first turn."""

    opening: tuple[int, ...]
    handover: tuple[int, ...]  # These close the user's turn, and open the assistant's.


class Hidden(NamedTuple):
    """What a pass through all blocks gives."""

    states: jax.Array  # The output layer reads these, `[tokens, hidden_size]`.
    cache: Any
    measured: dict[str, Any]  # A `Measure` gave these for each linear layer. They are stacked over the blocks.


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
    chat: ChatFormat | None = None
    stops: tuple[int, ...] = ()  # These tokens end a text or a turn.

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
        """Return the hidden states, `[texts, scored, hidden_size]`, of one `Tokens` or of each in a list."""
        if isinstance(inputs, list):
            return self.hidden(params, stats, inputs), stats
        return self.hidden(params, stats, [inputs])[0], stats

    def hidden(self, adapters: Params, base: Params, batches: list[Tokens]) -> list[jax.Array]:
        """Return what the output layer reads at each batch's places."""
        flat = self._run(adapters, base, batches).states
        at_places = []
        for batch, states in zip(batches, _by_batch(flat, batches), strict=True):
            texts = jnp.arange(len(states))[:, None]
            at_places.append(states[texts, batch.places])
        return at_places

    def measure_inputs(self, adapters: Params, base: Params, batch: Tokens, measure: Measure) -> dict[str, Any]:
        """Return a `measure` of the packed inputs of each of `measured_layers`, stacked over the blocks."""
        hidden = self._run(adapters, base, [batch], measure)
        of_head = jax.tree.map(lambda array: array[None], measure(hidden.states))
        measured = hidden.measured | {HEAD: of_head}
        return {name: measured[name] for name in self.measured_layers}

    def window(self, layer: jax.Array) -> jax.Array:
        """Return how many tokens a query of this layer may see."""
        return jnp.array(self.architecture.windows)[layer]

    def fitting_length(self, length: int) -> int:
        """Return the `length`, or less if a sample so long would not fit after the chat template's opening."""
        opening = len(self.chat.opening) - 1 if self.chat else 0
        return min(length, self.architecture.max_positions - opening)

    @property
    def measured_layers(self) -> list[str]:
        """One linear layer for each input that an adapter reads."""
        return sorted({SAME_INPUTS.get(name, name) for name in self.layers})

    def logits(self, adapters: Params, base: Params, hidden: jax.Array) -> jax.Array:
        """Apply the output layer, from `[..., hidden_size]` to `[..., vocab_size]`."""
        architecture = self.architecture
        rows = hidden.reshape(-1, architecture.hidden_size)
        adapter = jax.tree.map(lambda stack: stack[0], adapters.get(HEAD))
        weight = base[architecture.embedding if architecture.tie_word_embeddings else f"{HEAD}.weight"]
        logits = low_rank_update(adapter, rows, frozen_matmul(rows, weight, True))
        return logits.reshape(*hidden.shape[:-1], -1)

    def score(
        self, adapters: Params, base: Params, hidden: jax.Array, labels: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Score a few places of all texts at a time. Their logits are computed again for the gradient."""

        @partial(jax.checkpoint, prevent_cse=False)
        def score_place(place: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            states, targets = place
            logits = self.logits(adapters, base, states)
            return token_cross_entropy(logits, targets), is_right(logits, targets)

        texts, places = labels.shape
        at_once = min(places, math.ceil(MOST_LOGITS / (texts * self.architecture.vocab_size)))
        losses, is_likeliest = jax.lax.map(score_place, (hidden.swapaxes(0, 1), labels.T), batch_size=at_once)
        return losses.T, is_likeliest.T

    def _run(self, adapters: Params, base: Params, batches: list[Tokens], measure: Measure | None = None) -> Hidden:
        """Run the batches' tokens through all blocks. Padding comes last, so no real token sees it."""
        ids = jnp.concatenate([batch.pack(batch.ids) for batch in batches])
        positions = jnp.concatenate([batch.pack(Tokens.whole(batch.ids).places) for batch in batches])

        def attend(layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, cache: None) -> tuple[jax.Array, None]:
            attended = []
            unpacked = [_by_batch(flat, batches) for flat in (q, k, v)]
            for batch, queries, keys, values in zip(batches, *unpacked, strict=True):
                attended.append(batch.pack(causal_attention(queries, keys, values, self.window(layer))))
            return checkpoint_name(jnp.concatenate(attended), KEPT), None

        return run_blocks(self, base, adapters, ids, positions, attend, measure=measure)


def run_blocks(
    model: LanguageModel,
    base: Params,
    adapters: Params,
    ids: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any = None,
    measure: Measure | None = None,
) -> Hidden:
    """Run flat `ids` through all blocks. The caller's `attend` knows which tokens belong to one text."""
    architecture = model.architecture
    x = from_bits(as_bits(base[architecture.embedding])[ids.clip(0)]).astype(jnp.float32)
    if architecture.is_gpt2:
        x += base["wpe.weight"][positions]
    if architecture.is_gemma:
        x *= architecture.hidden_size**0.5

    distinct = list(dict.fromkeys(architecture.rope_frequencies))
    tables = jnp.array([rope_tables(positions, jnp.array(frequencies)) for frequencies in distinct])
    table_of_layer = jnp.array([distinct.index(frequencies) for frequencies in architecture.rope_frequencies])

    def run_block(carry: tuple[jax.Array, Any], layer: Any) -> tuple[tuple[jax.Array, Any], dict[str, Any]]:
        x, cache = carry
        number, weights, block_adapters = layer
        block = _Block(architecture, weights, block_adapters, inputs={})
        queries, keys, values = block.attention_inputs(x)
        if distinct:
            rope = tables[table_of_layer[number]]
            queries = apply_rope(queries, rope)
            keys = apply_rope(keys, rope)
        attended, cache = attend(number, queries * architecture.attention_scale, keys, values, cache)
        x += block.attention_output(attended)
        x += block.mlp(x)
        measured = {name: measure(inputs) for name, inputs in block.inputs.items()} if measure else {}
        return (x, cache), measured

    # All but the outputs of linear layers and attention is quicker to compute again for the gradient than to store.
    kept = () if model.rematerialise else (KEPT,)
    step = jax.checkpoint(run_block, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(*kept))
    stacked_adapters = {name: adapter for name, adapter in adapters.items() if name != HEAD}
    layers = (jnp.arange(architecture.num_layers), base["blocks"], stacked_adapters)
    (x, cache), measured = jax.lax.scan(step, (x, cache), layers)
    return Hidden(_norm(architecture, base, architecture.final_norm, x), cache, measured)


class _Block(NamedTuple):
    """One block's weights and adapters. Its methods take flat tokens, `[tokens, ...]`."""

    architecture: Architecture
    weights: Params
    adapters: Params
    inputs: dict[str, jax.Array]  # Each linear layer that runs leaves its inputs here.

    def attention_inputs(self, x: jax.Array) -> list[jax.Array]:
        """Return the queries, keys and values, each `[tokens, heads, head_dim]`."""
        architecture = self.architecture
        h = self._norm(architecture.attention_norm, x)
        if architecture.is_gpt2:
            parts = jnp.split(self._linear("attn.c_attn", h), 3, axis=1)
            return [part.reshape(len(x), architecture.num_heads, -1) for part in parts]
        shape = (len(x), -1, architecture.head_dim)
        queries = self._linear("self_attn.q_proj", h).reshape(shape)
        keys = self._linear("self_attn.k_proj", h).reshape(shape)
        values = self._linear("self_attn.v_proj", h).reshape(shape)
        if architecture.normalises_heads:
            queries = self._norm("self_attn.q_norm", queries)
            keys = self._norm("self_attn.k_norm", keys)
        return [queries, keys, values]

    def attention_output(self, attended: jax.Array) -> jax.Array:
        name = "attn.c_proj" if self.architecture.is_gpt2 else "self_attn.o_proj"
        y = self._linear(name, attended.reshape(-1, self.weights[f"{name}.weight"].shape[0]))
        return self._norm("post_attention_layernorm", y) if self.architecture.is_gemma else y

    def mlp(self, x: jax.Array) -> jax.Array:
        h = self._norm(self.architecture.mlp_norm, x)
        activation = ACTIVATIONS[self.architecture.hidden_act]
        if self.architecture.is_gpt2:
            return self._linear("mlp.c_proj", activation(self._linear("mlp.c_fc", h)))
        gate = activation(self._linear("mlp.gate_proj", h))
        y = self._linear("mlp.down_proj", gate * self._linear("mlp.up_proj", h))
        return self._norm("post_feedforward_layernorm", y) if self.architecture.is_gemma else y

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        self.inputs[name] = x
        y = frozen_matmul(x, self.weights[f"{name}.weight"]) + self.weights.get(f"{name}.bias", 0)
        return checkpoint_name(low_rank_update(self.adapters.get(name), x, y), KEPT)

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return _norm(self.architecture, self.weights, name, x)


def _norm(architecture: Architecture, weights: Params, name: str, x: jax.Array) -> jax.Array:
    """Apply GPT-2's layer norm, or Llama's RMS norm, which neither centres nor has a bias."""
    if architecture.is_gpt2:
        x -= x.mean(axis=1, keepdims=True)
    gain = weights[f"{name}.weight"]
    if architecture.is_gemma:  # Gemma stores how far a gain lies from 1.
        gain += 1
    return rms_norm(x, architecture.norm_eps) * gain + weights.get(f"{name}.bias", 0)


def _by_batch(flat: jax.Array, batches: list[Tokens]) -> list[jax.Array]:
    """Turn the batches' tokens, which lie end to end, into `[texts, length, ...]` for each batch."""
    parts = _split_rows(flat, [batch.token_count for batch in batches])
    return [batch.unpack(part) for batch, part in zip(batches, parts, strict=True)]


def _split_rows(rows: jax.Array, counts: Sequence[int]) -> list[jax.Array]:
    """Undo the concatenation of arrays that had these numbers of rows."""
    return jnp.split(rows, list(itertools.accumulate(counts[:-1])))
