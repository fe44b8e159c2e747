"""Choosing a temperature on validation data (Guo et al., 2017)."""

import jax
import jax.numpy as jnp
import numpy as np

SHARPNESSES = 2.0 ** np.arange(-14, 16, 0.25, dtype=np.float32)  # Each is the reciprocal of a temperature.


def right_and_wrong(logits: jax.Array, labels: jax.Array, allowed: jax.Array) -> jax.Array:
    """Return the log-probabilities of the right class, and of all other `allowed` ones together.

    The result has the shape `[examples, sharpnesses, 2]`.
    """
    is_rival = allowed & (jnp.arange(logits.shape[1]) != labels[:, None])
    leads = logits - jnp.take_along_axis(logits, labels[:, None], axis=1)
    sharpened_leads = leads[:, None] * SHARPNESSES[:, None]
    log_odds = -jax.nn.logsumexp(jnp.where(is_rival[:, None], sharpened_leads, -1e30), axis=-1)
    log_odds = jnp.where(is_rival.any(axis=1)[:, None], log_odds, 0)
    return jax.nn.log_sigmoid(jnp.stack([log_odds, -log_odds], axis=-1))


def platt_fit(means: jax.Array, count: int | jax.Array) -> jax.Array:
    """Return the log-likelihood of each sharpness, from the `means` of `right_and_wrong` over `count` examples.

    As in Platt's scaling, no label is taken as certain, or examples without a mistake would ask for certainty.
    """
    doubt = 1 / (count + 2)
    likelihoods = jnp.matmul(means, jnp.array([1 - doubt, doubt]), precision="highest")
    return jnp.nan_to_num(likelihoods, nan=-jnp.inf)


def sharpened(logits: jax.Array, sharpness: float) -> jax.Array:
    """Multiply the logits by `sharpness`, except for the masked ones, which would overflow."""
    if sharpness == 1:
        return logits
    is_allowed = logits > jnp.finfo(logits.dtype).min
    return jnp.where(is_allowed, logits * sharpness, logits)
