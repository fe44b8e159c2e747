"""Random numbers from a hash of their position, for what is drawn at every step. They cost a fraction of JAX's own."""

import math

import jax
import jax.numpy as jnp


def hashed_bits(key: jax.Array, shape: tuple[int, ...], start: int = 0) -> jax.Array:
    """Return 32 random bits for each position, counted from `start`.

    They come from a hash of the position, which costs a fraction of JAX's own numbers and so can run at every step.
    """
    first_word, second_word = jax.random.key_data(key)[:2]
    positions = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + jnp.uint32(start % 2**32)
    # The golden ratio spreads the positions, and the steps of MurmurHash3's finaliser mix their bits.
    bits = (positions + first_word) * jnp.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 16) ^ second_word) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)


def uniform_noise(key: jax.Array, shape: tuple[int, ...], start: int = 0) -> jax.Array:
    """Return uniform values of mean 0 and variance 1."""
    signed = jax.lax.bitcast_convert_type(hashed_bits(key, shape, start), jnp.int32)
    return signed * jnp.float32(3**0.5 / 2**31)
