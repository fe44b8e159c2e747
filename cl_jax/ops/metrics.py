"""Summaries of an accuracy matrix, where `accuracy[t, u]` is the accuracy on task u after task t.

Entries above the diagonal are ignored. A figure that is undefined is NaN.
"""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def forgetting_ratio(accuracy: ArrayLike, joint: ArrayLike, random: ArrayLike) -> jax.Array:
    """The mean over u ≤ t of `(A[t,u] - R[u]) / (J[t,u] - R[u]) - 1` (eq. 4.1, 4.2).

    0 is as good as joint training, and -1 as bad as guessing.

    Args:
        accuracy: A, `[tasks, tasks]`.
        joint: J, the same of joint training.
        random: R, `[tasks]`; or `[tasks, tasks]` where chance changes as classes arrive.

    Returns:
        `[tasks]`, after each; NaN where the joint model is not above the random one.
    """
    accuracy, joint, random = jnp.asarray(accuracy), jnp.asarray(joint), jnp.asarray(random)
    chex.assert_shape([accuracy, joint], (len(random), len(random)))
    seen = jnp.tri(len(random), dtype=bool)
    defined = seen & (joint > random)
    ratios = jnp.where(defined, accuracy - random, 0) / jnp.where(defined, joint - random, 1)
    return jnp.where((defined == seen).all(axis=1), ratios.sum(axis=1) / seen.sum(axis=1) - 1, jnp.nan)


def random_accuracy(train_counts: ArrayLike, test_counts: ArrayLike) -> jax.Array:
    """`sum p_train * p_test`: the accuracy of guessing each class as often as it occurs in training.

    Args:
        train_counts: `[classes]`.
        test_counts: `[classes]`.

    Returns:
        A scalar.
    """
    train, test = jnp.asarray(train_counts), jnp.asarray(test_counts)
    return jnp.sum(train / train.sum() * (test / test.sum()))


def average_accuracy(accuracy: ArrayLike) -> jax.Array:
    """The mean of `A[-1, u]`: over all tasks, after the last.

    Args:
        accuracy: A, `[tasks, tasks]`.

    Returns:
        A scalar.
    """
    return jnp.asarray(accuracy)[-1].mean()


def forgetting(accuracy: ArrayLike) -> jax.Array:
    """The mean of `max over t < last of A[t, u] - A[-1, u]`, over all tasks u but the last.

    Args:
        accuracy: A, `[tasks, tasks]`.

    Returns:
        A scalar.
    """
    accuracy = jnp.asarray(accuracy)
    earlier = accuracy[:-1, :-1]
    best = jnp.max(earlier, axis=0, where=jnp.tri(len(earlier), dtype=bool), initial=-jnp.inf)
    return jnp.mean(best - accuracy[-1, :-1])


def backward_transfer(accuracy: ArrayLike) -> jax.Array:
    """The mean of `A[-1, u] - A[u, u]`, over all tasks u but the last.

    Args:
        accuracy: A, `[tasks, tasks]`.

    Returns:
        A scalar.
    """
    accuracy = jnp.asarray(accuracy)
    return jnp.mean((accuracy[-1] - jnp.diagonal(accuracy))[:-1])


def forward_transfer(before: ArrayLike, untrained: ArrayLike) -> jax.Array:
    """The mean of `before - untrained`, over all tasks but the first.

    Args:
        before: `[tasks]`: the accuracy on each just before learning it.
        untrained: `[tasks]`: that of the untrained network.

    Returns:
        A scalar.
    """
    return jnp.mean((jnp.asarray(before) - jnp.asarray(untrained))[1:])


def pooled_accuracy(accuracy: ArrayLike, counts: ArrayLike) -> jax.Array:
    """`sum over u ≤ t of n[u] A[t,u] / sum n[u]`: the share of all test examples so far that are right.

    Its last entry is what class-incremental papers call the final accuracy, and its mean is their average incremental
    accuracy (Rebuffi et al., 2017).

    Args:
        accuracy: A, `[tasks, tasks]`.
        counts: n, each task's test examples, `[tasks]`.

    Returns:
        `[tasks]`, after each.
    """
    counts = jnp.asarray(counts)
    return jnp.sum(jnp.tril(jnp.asarray(accuracy)) * counts, axis=1) / jnp.cumsum(counts)
