"""What is learned: the loss, the likelihood whose Fisher information EWC takes, and the metric that is reported."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cl_jax.errors import InputError, unknown
from cl_jax.ops.fisher import LIKELIHOODS, Likelihood

PerExample = Callable[[jax.Array, Any], jax.Array]  # It maps outputs and targets to one value an example.


@dataclasses.dataclass(frozen=True)
class Objective:
    """Your own loss, for `trainer`. Each function maps outputs `[examples, outputs]` and targets to `[examples]`.

    Attributes:
        loss: the function whose mean is minimised. It may return that mean itself, but then cannot ignore padding.
        likelihood: for methods that take a Fisher information: `"categorical"`, `"gaussian"` or `"bernoulli"`, as in
            `ops.fisher_diagonal`; or the log-likelihood of the targets, whose squared gradients are then averaged.
        metric: a function that is averaged like the loss, and reported by each step.
        metric_name: its key among a step's metrics.
        inputs: a function that takes the model's inputs from a batch. That may then be any pytree, and is the targets.

    Examples:
        >>> import cl_jax, jax, numpy as np, optax
        >>> def huber(outputs, targets):
        ...     return optax.huber_loss(outputs, targets).sum(-1)
        >>> objective = cl_jax.Objective(huber, likelihood="gaussian")
        >>> trainer = cl_jax.trainer("sgd", cl_jax.models.mlp([4]), optax.sgd(0.1), outputs=1, objective=objective)
        >>> batch = np.zeros((2, 3), "float32"), np.array([[3.0], [5.0]])
        >>> state = trainer.begin_task(trainer.init(jax.random.key(0), batch[0]), batch)
        >>> state, metrics = jax.jit(trainer.step)(state, batch)
        >>> float(metrics["loss"])
        3.5
    """

    loss: PerExample
    likelihood: Likelihood | None = None
    metric: PerExample | None = None
    metric_name: str = "metric"
    inputs: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.likelihood, str) and self.likelihood not in LIKELIHOODS:
            raise unknown("likelihood", self.likelihood, LIKELIHOODS)

    @property
    def _absent(self) -> Any:
        """What stands in for an output that the task does not use."""
        return jnp.finfo(jnp.float32).min if self.likelihood in ("categorical", "bernoulli") else 0.0

    def _expected(self, outputs: jax.Array) -> jax.Array:
        """Return the mean of the targets under the likelihood, which makes probabilities of logits."""
        if self.likelihood == "categorical":
            return jax.nn.softmax(outputs)
        if self.likelihood == "bernoulli":
            return jax.nn.sigmoid(outputs)
        return outputs


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def is_right(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return logits.argmax(-1) == labels


def token_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Return each token's cross-entropy, `[examples, tokens]`, which is 0 where its label is negative."""
    if logits.shape[:-1] != labels.shape:
        raise InputError(
            f"the model must return logits for targets of shape {labels.shape}, not of shape {logits.shape}"
        )
    return jnp.where(labels >= 0, cross_entropy(logits, labels.clip(0)), 0)


def _as_rows(outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return both as `[examples, values]`, so that an example's loss does not depend on how its values are arranged."""
    if not _hold_same_values(outputs.shape, targets.shape):
        raise InputError(
            f"the model returns outputs of shape {outputs.shape}, but the targets have shape {targets.shape}"
        )
    return outputs.reshape(len(outputs), -1), targets.reshape(len(targets), -1).astype(outputs.dtype)


def _hold_same_values(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Return whether two batches' shapes differ only by axes of size 1, or in that one of them is flattened."""
    if first[:1] != second[:1] or math.prod(first) != math.prod(second):
        return False
    first_axes = [size for size in first[1:] if size != 1]
    second_axes = [size for size in second[1:] if size != 1]
    return first_axes == second_axes or min(len(first_axes), len(second_axes)) == 1


def _half_squared_error(values: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.l2_loss(*_as_rows(values, targets)).sum(-1)


def _mean_squared_error(values: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.squared_error(*_as_rows(values, targets)).mean(-1)


def _binary_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(*_as_rows(logits, labels)).sum(-1)


def _share_right(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Return the share of each example's labels that are right, among the outputs that its task uses."""
    logits, labels = _as_rows(logits, labels)
    is_used = logits > jnp.finfo(logits.dtype).min
    return jnp.mean((logits > 0) == (labels > 0.5), axis=-1, where=is_used)


# Each loss is the negative log-likelihood, so that a strength means the same under all of them.
CLASSIFICATION = Objective(cross_entropy, "categorical", is_right, "accuracy")
LANGUAGE = Objective(token_cross_entropy, "categorical", is_right, "accuracy")
OBJECTIVES = {
    "language": LANGUAGE,
    "classification": CLASSIFICATION,
    "regression": Objective(_half_squared_error, "gaussian", _mean_squared_error, "error"),
    "multilabel": Objective(_binary_cross_entropy, "bernoulli", _share_right, "accuracy"),
}


def blank_targets(objective: Objective, outputs: int) -> jax.ShapeDtypeStruct | None:
    """Return the shape of the targets in a batch of one example. For a user's objective, only a real batch can tell."""
    if objective == CLASSIFICATION:
        return jax.ShapeDtypeStruct((1,), jnp.int32)
    if outputs and objective in OBJECTIVES.values():
        return jax.ShapeDtypeStruct((1, outputs), jnp.float32)
    return None


def checked_targets(objective: Objective, outputs: int, targets: Any, count: int) -> Any:
    """Return the targets in the loss's shape, since broadcasting would compare every output with every target."""
    if objective == LANGUAGE:
        return masked_tokens(*targets) if isinstance(targets, tuple) else masked_tokens(targets)
    blank = blank_targets(objective, outputs)
    if blank is None:
        return jax.tree.map(jnp.asarray, targets)
    targets = jnp.asarray(targets)
    shape = (count, *blank.shape[1:])
    has_fractional_classes = objective == CLASSIFICATION and jnp.issubdtype(targets.dtype, jnp.floating)
    if has_fractional_classes or not _hold_same_values(targets.shape, shape):
        wanted = "whole numbers" if objective == CLASSIFICATION else "numbers"
        raise InputError(f"the targets must be {wanted} of shape {shape}, not {targets.dtype} of shape {targets.shape}")
    return targets.reshape(shape).astype(blank.dtype)


def masked_tokens(ids: Any, mask: Any = None) -> jax.Array:
    """Return the targets with -1 wherever the mask is 0, so that whatever stores targets also stores their mask."""
    ids = jnp.asarray(ids)
    mask_fits = mask is None or jnp.shape(mask) == ids.shape
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or not mask_fits:
        raise InputError(
            "the targets must be whole numbers [examples, tokens], or a pair of those and a mask of that shape"
        )
    is_scored = True if mask is None else jnp.asarray(mask) != 0
    return jnp.where(is_scored, ids.astype(jnp.int32), -1)
