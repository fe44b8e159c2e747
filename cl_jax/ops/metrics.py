"""Summaries of an accuracy matrix, where `accuracy[t, u]` is the accuracy on task u after task t.

Entries above the diagonal are ignored. A figure that is undefined is NaN.
"""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def forgetting_ratio(accuracy: ArrayLike, joint: ArrayLike, random: ArrayLike) -> jax.Array:
    """Return the forgetting ratio after each task t (eq. 4.1, 4.2).

    It is the mean over u ≤ t of `(A[t,u] - R[u]) / (J[t,u] - R[u]) - 1`. A ratio of 0 is as good as joint training,
    and -1 is as bad as guessing.

    Args:
        accuracy: the accuracy matrix A, `[tasks, tasks]`.
        joint: J, the accuracy matrix of joint training.
        random: R, the accuracy of guessing, `[tasks]`. It is `[tasks, tasks]` where it changes as classes arrive.

    Returns:
        The ratios, `[tasks]`. One is NaN where the joint model is not above the random one.

    Examples:
        >>> from cl_jax import ops
        >>> accuracy = [[1.0, 0.0], [0.75, 1.0]]
        >>> joint = [[1.0, 0.0], [1.0, 1.0]]
        >>> ops.forgetting_ratio(accuracy, joint, random=[0.5, 0.5]).tolist()
        [0.0, -0.25]
    """
    accuracy = jnp.asarray(accuracy)
    joint = jnp.asarray(joint)
    random = jnp.asarray(random)
    chex.assert_shape([accuracy, joint], (len(random), len(random)))
    is_seen = jnp.tri(len(random), dtype=bool)
    is_defined = is_seen & (joint > random)
    ratios = jnp.where(is_defined, accuracy - random, 0) / jnp.where(is_defined, joint - random, 1)
    means = ratios.sum(axis=1) / is_seen.sum(axis=1)
    return jnp.where((is_defined == is_seen).all(axis=1), means - 1, jnp.nan)


def random_accuracy(train_counts: ArrayLike, test_counts: ArrayLike) -> jax.Array:
    """Return the accuracy of guessing each class as often as it occurs in training: `sum p_train * p_test`.

    Args:
        train_counts: the number of training examples of each class, `[classes]`.
        test_counts: the number of test examples of each class, `[classes]`.

    Returns:
        A scalar.

    Examples:
        >>> from cl_jax import ops
        >>> float(ops.random_accuracy([30, 10], [3, 1]))
        0.625
    """
    train = jnp.asarray(train_counts)
    test = jnp.asarray(test_counts)
    return jnp.sum(train / train.sum() * (test / test.sum()))


def average_accuracy(accuracy: ArrayLike) -> jax.Array:
    """Return the mean accuracy over all tasks after the last one, which is the mean of `A[-1, u]`.

    Args:
        accuracy: the accuracy matrix A, `[tasks, tasks]`.

    Returns:
        A scalar.

    Examples:
        >>> from cl_jax import ops
        >>> float(ops.average_accuracy([[1.0, 0.0], [0.5, 1.0]]))
        0.75
    """
    return jnp.asarray(accuracy)[-1].mean()


def forgetting(accuracy: ArrayLike) -> jax.Array:
    """Return how far the earlier tasks have fallen below their best accuracy.

    It is the mean of `max over t < last of A[t, u] - A[-1, u]`, over all tasks u but the last.

    Args:
        accuracy: the accuracy matrix A, `[tasks, tasks]`.

    Returns:
        A scalar.

    Examples:
        >>> from cl_jax import ops
        >>> float(ops.forgetting([[1.0, 0.0], [0.75, 1.0]]))
        0.25
    """
    accuracy = jnp.asarray(accuracy)
    earlier = accuracy[:-1, :-1]
    best = jnp.max(earlier, axis=0, where=jnp.tri(len(earlier), dtype=bool), initial=-jnp.inf)
    return jnp.mean(best - accuracy[-1, :-1])


def backward_transfer(accuracy: ArrayLike) -> jax.Array:
    """Return how much later tasks have helped earlier ones, which is negative if they were forgotten.

    It is the mean of `A[-1, u] - A[u, u]`, over all tasks u but the last.

    Args:
        accuracy: the accuracy matrix A, `[tasks, tasks]`.

    Returns:
        A scalar.

    Examples:
        >>> from cl_jax import ops
        >>> float(ops.backward_transfer([[1.0, 0.0], [0.75, 1.0]]))
        -0.25
    """
    accuracy = jnp.asarray(accuracy)
    return jnp.mean((accuracy[-1] - jnp.diagonal(accuracy))[:-1])


def forward_transfer(before: ArrayLike, untrained: ArrayLike) -> jax.Array:
    """Return how much earlier tasks help later ones: the mean of `before - untrained` over all tasks but the first.

    Args:
        before: the accuracy on each task just before it is learned, `[tasks]`.
        untrained: the untrained network's accuracy on each task, `[tasks]`.

    Returns:
        A scalar.

    Examples:
        >>> from cl_jax import ops
        >>> float(ops.forward_transfer(before=[0.5, 0.75], untrained=[0.5, 0.5]))
        0.25
    """
    return jnp.mean((jnp.asarray(before) - jnp.asarray(untrained))[1:])


def pooled_accuracy(accuracy: ArrayLike, counts: ArrayLike) -> jax.Array:
    """Return the share of all test examples so far that are right: `sum over u ≤ t of n[u] A[t,u] / sum n[u]`.

    Its last entry is what class-incremental papers call the final accuracy, and its mean is their average incremental
    accuracy (Rebuffi et al., 2017).

    Args:
        accuracy: the accuracy matrix A, `[tasks, tasks]`.
        counts: n, the number of each task's test examples, `[tasks]`.

    Returns:
        The accuracy after each task, `[tasks]`.

    Examples:
        >>> from cl_jax import ops
        >>> ops.pooled_accuracy([[1.0, 0.0], [0.5, 1.0]], counts=[32, 96]).tolist()
        [1.0, 0.875]
    """
    counts = jnp.asarray(counts)
    return jnp.sum(jnp.tril(jnp.asarray(accuracy)) * counts, axis=1) / jnp.cumsum(counts)
