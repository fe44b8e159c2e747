"""Generating text one token at a time, with a cache of the earlier tokens' keys and values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.models.language.model import PADDING, LanguageModel, Tokens
from cl_jax.models.language.transformer import attention, hidden_states
from cl_jax.ops.trees import Params, Scalar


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
) -> Generated:
    """Continue each of the `prompts`, which have `PADDING` after their ends. Without a `key` it is greedy."""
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
    following = generate(model, adapters, base, first, length, key)
    return jnp.concatenate([first, following.ids[:, :-1]], axis=1), following


def draw_tokens(key: jax.Array, logits: jax.Array) -> jax.Array:
    """`jax.random.categorical` draws a number for every word of the vocabulary, which takes five times as long."""
    shares = jax.nn.softmax(logits.reshape(-1, logits.shape[-1]))
    drawn = jax.vmap(lambda key, own: jax.random.choice(key, len(own), p=own))(
        jax.random.split(key, len(shares)), shares
    )
    return drawn.reshape(logits.shape[:-1])
