"""Generating text one token at a time, with a cache of the earlier tokens' keys and values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params, Scalar
from cl_jax.pretrained.blocks import PADDING, grouped_attention, visible_keys
from cl_jax.pretrained.language_model import ChatFormat, LanguageModel, Tokens, run_blocks

SAMPLING_CACHE_BYTES = 2**30  # Samples are drawn in parts whose cache stays below this size.

# It maps the step, the tokens so far, `[texts, steps]`, and those that were just drawn to the ones that count.
Steer = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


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
    steer: Steer | None = None,
    copies: int = 1,
) -> Generated:
    """Continue each of the `prompts`, which have `PADDING` after their ends. Without a `key` it is greedy.

    `first_tokens`, `[texts, vocab_size]`, is true at the tokens that a continuation may begin with. Each prompt is
    read once, and gets so many `copies` of continuations.
    """
    count = len(prompts) * copies
    prompt_lengths = jnp.sum(prompts != PADDING, axis=1).repeat(copies)

    def draw(state: _Decoding, hidden: jax.Array) -> _Decoding:
        step = state.step
        logits = model.logits(adapters, base, hidden)
        if first_tokens is not None:
            logits = jnp.where(first_tokens | (step > 0), logits, -jnp.inf)
        ids = logits.argmax(-1) if key is None else draw_tokens(jax.random.fold_in(key, step), logits / temperature)
        if steer:
            ids = steer(step, state.generated.ids, ids)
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

    cache = _empty_cache(model, len(prompts), prompts.shape[1] + steps)
    hidden, cache = _run_with_cache(model, adapters, base, prompts, Tokens.whole(prompts).places, cache)
    cache = KeyValueCache(cache.keys.repeat(copies, axis=1), cache.values.repeat(copies, axis=1))
    blank = Generated(jnp.full((count, steps), PADDING), jnp.zeros((count, steps, model.architecture.hidden_size)))
    last_hidden = hidden[jnp.arange(count) // copies, prompt_lengths - 1]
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
        allowed = visible_keys(positions, cache.keys.shape[3], model.window(layer))
        return grouped_attention(by_text(queries), cache.keys[layer], cache.values[layer], allowed), cache

    hidden = run_blocks(model, base, adapters, ids.ravel(), positions.ravel(), attend, cache)
    return by_text(hidden.states), hidden.cache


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
    parts = _count_parts(model, count, length + steps)
    if parts == 1:
        return generate(model, adapters, base, prompts, steps, key, temperature)

    def draw_part(part: tuple[jax.Array, jax.Array]) -> Generated:
        part_prompts, part_key = part
        return generate(model, adapters, base, part_prompts, steps, part_key, temperature)

    in_parts = jnp.resize(prompts, (parts, math.ceil(count / parts), length))
    return _joined(jax.lax.map(draw_part, (in_parts, jax.random.split(key, parts))), count)


def general_samples(model: LanguageModel, base: Params, key: jax.Array, count: int, length: int) -> Generated:
    """Sample what the base model is used for: conversations if it has a chat template, and otherwise texts.

    Here `hidden` is the state after each of the `ids`. `after_opening` makes them a batch that the model reads again.
    """
    if model.chat:
        first_ids = jnp.full((count, 1), model.chat.opening[-1])
        following = _conversations(model, model.chat, base, key, count, length)
    else:
        first_key, key = jax.random.split(key)
        first_ids = _first_ids(model, base, first_key, count)
        following = sample(model, {}, base, first_ids, length, key)
    return Generated(jnp.concatenate([first_ids, following.ids[:, :-1]], axis=1), following.hidden)


def after_opening(model: LanguageModel, ids: jax.Array) -> Tokens:
    """Return general samples as a batch, after what the chat template writes first. Only their own places count."""
    opening = jnp.array(model.chat.opening[:-1] if model.chat else (), jnp.int32)
    openings = jnp.broadcast_to(opening, (len(ids), len(opening)))
    return Tokens(jnp.concatenate([openings, ids], axis=1), len(opening) + Tokens.whole(ids).places)


def _first_ids(model: LanguageModel, base: Params, key: jax.Array, count: int) -> jax.Array:
    """Draw tokens with which users' texts may begin, which for most models is without the start token.

    Adapters could otherwise tell samples from texts by that alone, and keep only the samples as they were.
    """
    starts = jnp.full((count, 1), model.start)
    if model.adds_start:
        return starts
    (hidden,) = model.hidden({}, base, [Tokens.whole(starts[:1])])
    return jax.random.categorical(key, model.logits({}, base, hidden)[0, 0], shape=(count, 1))


def _conversations(
    model: LanguageModel, chat: ChatFormat, base: Params, key: jax.Array, count: int, length: int
) -> Generated:
    """Let the model write a user's turn after the template's opening, and then its answer (Xu et al., 2024).

    A turn that has not ended after half of the `length` is cut there.
    """
    handover = jnp.array(chat.handover)
    ends_turn = jnp.array((*model.stops, chat.handover[0]))

    def hand_over(step: jax.Array, earlier: jax.Array, drawn: jax.Array) -> jax.Array:
        is_end = jnp.isin(earlier.at[:, step].set(drawn), ends_turn) | (jnp.arange(length) >= length // 2)
        since_end = step - is_end.argmax(axis=1)
        return jnp.where((since_end >= 0) & (since_end < len(handover)), handover[since_end], drawn)

    parts = _count_parts(model, count, len(chat.opening) + length)
    opening = jnp.array([chat.opening])
    draw_part = partial(generate, model, {}, base, opening, length, steer=hand_over, copies=math.ceil(count / parts))
    return _joined(jax.lax.map(draw_part, jax.random.split(key, parts)), count)


def _count_parts(model: LanguageModel, count: int, length: int) -> int:
    texts_per_part = max(1, SAMPLING_CACHE_BYTES // (model.architecture.cache_bytes * length))
    return math.ceil(count / texts_per_part)


def _joined(parts: Generated, count: int) -> Generated:
    return jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:])[:count], parts)


def draw_tokens(key: jax.Array, logits: jax.Array) -> jax.Array:
    """Draw a token from each row of `[..., vocab_size]`.

    `jax.random.categorical` draws a number for every word of the vocabulary, which takes five times as long.
    """

    def draw_token(row_key: jax.Array, probabilities: jax.Array) -> jax.Array:
        return jax.random.choice(row_key, len(probabilities), p=probabilities)

    rows = jax.nn.softmax(logits.reshape(-1, logits.shape[-1]))
    return jax.vmap(draw_token)(jax.random.split(key, len(rows)), rows).reshape(logits.shape[:-1])
