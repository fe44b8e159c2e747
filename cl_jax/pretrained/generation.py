"""Generating text one token at a time, with a cache of the earlier tokens' keys and values."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params, Scalar
from cl_jax.pretrained.decoder import PADDING, LanguageModel, Tokens, attention, hidden_states

SAMPLING_CACHE_BYTES = 2**30  # Samples are drawn in parts whose cache stays below this size.


class Generated(NamedTuple):
    ids: jax.Array  # [texts, steps], with `PADDING` from a text's stop token on
    hidden: jax.Array  # [texts, steps, width]: the state from which each token was drawn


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

    `first_tokens`, `[texts, vocabulary]`, is true at the tokens that a continuation may begin with.
    """
    (count, length), sizes, lengths = prompts.shape, model.sizes, jnp.sum(prompts != PADDING, axis=1)
    cache = (jnp.zeros((sizes.depth, count, sizes.key_heads, length + steps, sizes.head_size)),) * 2

    def run(ids: jax.Array, positions: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        """What padding writes into the cache is overwritten before any real token may attend to it."""

        def attend(layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
            q, k, v = (own.reshape(*ids.shape, *own.shape[1:]) for own in (q, k, v))
            place = (layer, jnp.arange(count)[:, None], slice(None), positions)
            cache = cache[0].at[place].set(k), cache[1].at[place].set(v)
            allowed = jnp.arange(length + steps) <= positions[..., None]
            return attention(q, cache[0][layer], cache[1][layer], allowed), cache

        hidden, cache = hidden_states(sizes, base, adapters, ids.ravel(), positions.ravel(), attend, cache)
        return hidden.reshape(*ids.shape, -1), cache

    def draw(step: Any, hidden: jax.Array, done: jax.Array, made: Generated) -> tuple[jax.Array, Generated]:
        logits = model.logits(adapters, base, hidden)
        if first_tokens is not None:
            logits = jnp.where(first_tokens | (step > 0), logits, -jnp.inf)
        ids = logits.argmax(-1) if key is None else draw_tokens(jax.random.fold_in(key, step), logits / temperature)
        done |= jnp.isin(ids, jnp.array(stops, jnp.int32))
        return done, Generated(
            made.ids.at[:, step].set(jnp.where(done, PADDING, ids)), made.hidden.at[:, step].set(hidden)
        )

    def advance(carry: Any) -> Any:
        step, cache, done, made = carry
        hidden, cache = run(made.ids[:, step - 1, None], (lengths + step - 1)[:, None], cache)
        return step + 1, cache, *draw(step, hidden[:, 0], done, made)

    hidden, cache = run(prompts, Tokens.whole(prompts).places, cache)
    blank = Generated(jnp.full((count, steps), PADDING), jnp.zeros((count, steps, sizes.width)))
    first = draw(0, hidden[jnp.arange(count), lengths - 1], jnp.zeros(count, bool), blank)
    return jax.lax.while_loop(lambda carry: (carry[0] < steps) & ~carry[2].all(), advance, (1, cache, *first))[3]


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
    most = max(1, SAMPLING_CACHE_BYTES // (model.sizes.cache_bytes * (length + steps)))
    parts = math.ceil(count / most)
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
    (first_key, key), first = jax.random.split(key), jnp.full((count, 1), model.start)
    if not model.adds_start:
        (hidden,) = model.hidden(adapters, base, [Tokens.whole(first[:1])])
        first = jax.random.categorical(first_key, model.logits(adapters, base, hidden)[0, 0], shape=(count, 1))
    following = sample(model, adapters, base, first, length, key)
    return jnp.concatenate([first, following.ids[:, :-1]], axis=1), following


def draw_tokens(key: jax.Array, logits: jax.Array) -> jax.Array:
    """`jax.random.categorical` draws a number for every word of the vocabulary, which takes five times as long."""
    shares = jax.nn.softmax(logits.reshape(-1, logits.shape[-1]))
    drawn = jax.vmap(lambda key, own: jax.random.choice(key, len(own), p=own))(
        jax.random.split(key, len(shares)), shares
    )
    return drawn.reshape(logits.shape[:-1])
