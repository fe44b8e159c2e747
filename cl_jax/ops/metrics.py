"""Summaries of an accuracy matrix, where `accuracy[t, u]` is the accuracy on task u after task t.

Entries above the diagonal are ignored. A figure that is undefined is NaN.
"""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def forgetting_ratio(accuracy: ArrayLike, joint: ArrayLike, random: ArrayLike) -> jax.Array:
    """After each task: 0 is as good as joint training, -1 as bad as guessing (eq. 4.1, 4.2).

    `random` is `[T]`, or `[T, T]` like the others where chance changes as classes arrive. The ratio is NaN where the
    joint model is not above the random one.
    """
    accuracy, joint, random = jnp.asarray(accuracy), jnp.asarray(joint), jnp.asarray(random)
    chex.assert_shape([accuracy, joint], (len(random), len(random)))
    seen = jnp.tri(len(random), dtype=bool)
    defined = seen & (joint > random)
    ratios = jnp.where(defined, accuracy - random, 0) / jnp.where(defined, joint - random, 1)
    return jnp.where((defined == seen).all(axis=1), ratios.sum(axis=1) / seen.sum(axis=1) - 1, jnp.nan)


def random_accuracy(train_counts: ArrayLike, test_counts: ArrayLike) -> jax.Array:
    """The accuracy of guessing each class as often as it occurs in training."""
    train, test = jnp.asarray(train_counts), jnp.asarray(test_counts)
    return jnp.sum(train / train.sum() * (test / test.sum()))


def average_accuracy(accuracy: ArrayLike) -> jax.Array:
    """The mean over all tasks, after the last."""
    return jnp.asarray(accuracy)[-1].mean()


def forgetting(accuracy: ArrayLike) -> jax.Array:
    """Best earlier accuracy minus the last, averaged over all tasks but the last."""
    accuracy = jnp.asarray(accuracy)
    earlier = accuracy[:-1, :-1]
    best = jnp.max(earlier, axis=0, where=jnp.tri(len(earlier), dtype=bool), initial=-jnp.inf)
    return jnp.mean(best - accuracy[-1, :-1])


def backward_transfer(accuracy: ArrayLike) -> jax.Array:
    """Last accuracy minus the one just after learning, averaged over all tasks but the last."""
    accuracy = jnp.asarray(accuracy)
    return jnp.mean((accuracy[-1] - jnp.diagonal(accuracy))[:-1])


def forward_transfer(before: ArrayLike, untrained: ArrayLike) -> jax.Array:
    """Accuracy on each task just before learning it, minus the untrained network's, over all tasks but the first."""
    return jnp.mean((jnp.asarray(before) - jnp.asarray(untrained))[1:])
