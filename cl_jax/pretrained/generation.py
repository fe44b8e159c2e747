"""Generating text one token at a time, with a cache of the earlier tokens' keys and values."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params, Scalar
from cl_jax.pretrained.blocks import PADDING, grouped_attention
from cl_jax.pretrained.language_model import LanguageModel, Tokens, hidden_states

SAMPLING_CACHE_BYTES = 2**30  # Samples are drawn in parts whose cache stays below this size.


class Generated(NamedTuple):
    ids: jax.Array  # [texts, steps], with `PADDING` from a text's stop token on
    hidden: jax.Array  # [texts, steps, hidden_size]: the state from which each token was drawn


class KeyValueCache(NamedTuple):
    keys: jax.Array  # [num_layers, texts, num_key_value_heads, positions, head_dim]
    values: jax.Array


class _Decoding(NamedTuple):
    """The state of the generation loop."""

    step: Any  # This many tokens have been drawn for each text.
    cache: KeyValueCache
    has_stopped: jax.Array  # [texts]
    generated: Generated


def generate(
    model: LanguageModel,
    adapters: Params,
    base: Params,
    prompts: jax.Array,
    steps: int,
    key: jax.Array | None = None,
    temperature: Scalar = 1.0,
    stops: tuple[int, ...] = (),
    first_tokens: jax.Array | None = None,
) -> Generated:
    """Continue each of the `prompts`, which have `PADDING` after their ends. Without a `key` it is greedy.

    `first_tokens`, `[texts, vocab_size]`, is true at the tokens that a continuation may begin with.
    """
    count, length = prompts.shape
    prompt_lengths = jnp.sum(prompts != PADDING, axis=1)

    def draw(state: _Decoding, hidden: jax.Array) -> _Decoding:
        step = state.step
        logits = model.logits(adapters, base, hidden)
        if first_tokens is not None:
            logits = jnp.where(first_tokens | (step > 0), logits, -jnp.inf)
        ids = logits.argmax(-1) if key is None else draw_tokens(jax.random.fold_in(key, step), logits / temperature)
        has_stopped = state.has_stopped | jnp.isin(ids, jnp.array(stops, jnp.int32))
        all_ids = state.generated.ids.at[:, step].set(jnp.where(has_stopped, PADDING, ids))
        all_hidden = state.generated.hidden.at[:, step].set(hidden)
        return _Decoding(step + 1, state.cache, has_stopped, Generated(all_ids, all_hidden))

    def is_unfinished(state: _Decoding) -> jax.Array:
        return (state.step < steps) & ~state.has_stopped.all()

    def advance(state: _Decoding) -> _Decoding:
        last_ids = state.generated.ids[:, state.step - 1, None]
        positions = (prompt_lengths + state.step - 1)[:, None]
        hidden, cache = _run_with_cache(model, adapters, base, last_ids, positions, state.cache)
        return draw(state._replace(cache=cache), hidden[:, 0])

    cache = _empty_cache(model, count, length + steps)
    hidden, cache = _run_with_cache(model, adapters, base, prompts, Tokens.whole(prompts).places, cache)
    blank = Generated(jnp.full((count, steps), PADDING), jnp.zeros((count, steps, model.architecture.hidden_size)))
    last_hidden = hidden[jnp.arange(count), prompt_lengths - 1]
    state = draw(_Decoding(0, cache, jnp.zeros(count, bool), blank), last_hidden)
    return jax.lax.while_loop(is_unfinished, advance, state).generated


def _empty_cache(model: LanguageModel, count: int, length: int) -> KeyValueCache:
    architecture = model.architecture
    zeros = jnp.zeros((architecture.num_layers, count, architecture.num_key_value_heads, length, architecture.head_dim))
    return KeyValueCache(zeros, zeros)


def _run_with_cache(
    model: LanguageModel, adapters: Params, base: Params, ids: jax.Array, positions: jax.Array, cache: KeyValueCache
) -> tuple[jax.Array, KeyValueCache]:
    """Return the hidden states of `ids`, `[texts, tokens]`, and the cache with their keys and values at `positions`.

    What padding writes into the cache is overwritten before any real token may attend to it.
    """

    def by_text(flat: jax.Array) -> jax.Array:
        return flat.reshape(*ids.shape, *flat.shape[1:])

    def attend(
        layer: jax.Array, queries: jax.Array, keys: jax.Array, values: jax.Array, cache: KeyValueCache
    ) -> tuple[jax.Array, KeyValueCache]:
        place = (layer, jnp.arange(len(ids))[:, None], slice(None), positions)
        cache = KeyValueCache(cache.keys.at[place].set(by_text(keys)), cache.values.at[place].set(by_text(values)))
        allowed = jnp.arange(cache.keys.shape[3]) <= positions[..., None]
        return grouped_attention(by_text(queries), cache.keys[layer], cache.values[layer], allowed), cache

    hidden, cache = hidden_states(model.architecture, base, adapters, ids.ravel(), positions.ravel(), attend, cache)
    return by_text(hidden), cache


def sample(
    model: LanguageModel,
    adapters: Params,
    base: Params,
    prompts: jax.Array,
    steps: int,
    key: jax.Array,
    temperature: Scalar = 1.0,
) -> Generated:
    """Draw a continuation of each prompt, in as many parts as keep the cache small."""
    count, length = prompts.shape
    bytes_per_text = model.architecture.cache_bytes * (length + steps)
    texts_per_part = max(1, SAMPLING_CACHE_BYTES // bytes_per_text)
    parts = math.ceil(count / texts_per_part)
    if parts == 1:
        return generate(model, adapters, base, prompts, steps, key, temperature)

    def draw_part(part: tuple[jax.Array, jax.Array]) -> Generated:
        part_prompts, part_key = part
        return generate(model, adapters, base, part_prompts, steps, part_key, temperature)

    in_parts = jnp.resize(prompts, (parts, math.ceil(count / parts), length))
    drawn = jax.lax.map(draw_part, (in_parts, jax.random.split(key, parts)))
    return jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:])[:count], drawn)


def unprompted(
    model: LanguageModel, adapters: Params, base: Params, key: jax.Array, count: int, length: int
) -> tuple[jax.Array, Generated]:
    """Sample texts, and return them with the token that was drawn after each of theirs.

    They begin as users' texts do, which for most models is without the start token. Adapters could otherwise tell the
    two apart by that alone, and keep only the samples as they were.
    """
    first_key, key = jax.random.split(key)
    first_ids = jnp.full((count, 1), model.start)
    if not model.adds_start:
        (hidden,) = model.hidden(adapters, base, [Tokens.whole(first_ids[:1])])
        logits = model.logits(adapters, base, hidden)[0, 0]
        first_ids = jax.random.categorical(first_key, logits, shape=(count, 1))
    following = sample(model, adapters, base, first_ids, length, key)
    return jnp.concatenate([first_ids, following.ids[:, :-1]], axis=1), following


def draw_tokens(key: jax.Array, logits: jax.Array) -> jax.Array:
    """Draw a token from each row of `[..., vocab_size]`.

    `jax.random.categorical` draws a number for every word of the vocabulary, which takes five times as long.
    """

    def draw_token(row_key: jax.Array, probabilities: jax.Array) -> jax.Array:
        return jax.random.choice(row_key, len(probabilities), p=probabilities)

    rows = jax.nn.softmax(logits.reshape(-1, logits.shape[-1]))
    return jax.vmap(draw_token)(jax.random.split(key, len(rows)), rows).reshape(logits.shape[:-1])
