"""The diagonal of the Fisher information, from per-example gradients."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.squared_gradients import squared_gradients
from cl_jax.ops.trees import Params

Labels = Literal["exact", "sampled", "empirical"]
Likelihood = Literal["categorical", "gaussian", "bernoulli"] | Callable[[jax.Array, Params], jax.Array]


def fisher_diagonal(
    apply_fn: Callable[[Params, Params], jax.Array],
    params: Params,
    inputs: Params,
    *,
    labels: Labels = "exact",
    likelihood: Likelihood | None = None,
    targets: Params = None,
    key: jax.Array | None = None,
    weights: jax.Array | None = None,
    batch_size: int = 64,
) -> Params:
    """Return the diagonal of the Fisher information, which EWC takes as each weight's importance.

    It is `F = mean over examples x of E_y[(d log p(y | x) / d params)^2]` (Kirkpatrick et al., 2017). Each example's
    gradient is squared, not the batch's.

    Args:
        apply_fn: a function from `(params, batch)` to outputs `[examples, ..., outputs]`, with dropout off.
            An example's log-likelihood is the sum over its positions.
        params: the parameters, as any pytree.
        inputs: an array, or a pytree of arrays, with examples along the first axis.
        labels: `exact` takes the expectation over targets, with a backward pass per output; `sampled` draws one
            target from the model, and needs `key`; `empirical` takes the true one, and needs `targets`.
        likelihood: what the outputs mean. `categorical`, the default for two or more, takes them as the logits of
            classes; `gaussian` as means, with variance 1; `bernoulli` as the logits of independent labels. With
            `empirical`, it may be a function from `(outputs, targets)` to the log-likelihoods `[examples]`.
        targets: each example's true target.
        key: the random key for sampling targets.
        weights: each example's weight in the mean. A weight of 0 leaves an example out.
        batch_size: the number of examples held in memory at once. It does not change the result.

    Returns:
        A tree like `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> # For a linear model with Gaussian noise, F is the mean of the squared inputs.
        >>> inputs, kernel = jnp.array([[1.0, 2.0], [3.0, 0.0]]), jnp.zeros((2, 1))
        >>> ops.fisher_diagonal(lambda w, x: x @ w, kernel, inputs, likelihood="gaussian").tolist()
        [[5.0], [2.0]]
    """
    if callable(likelihood) and labels != "empirical":
        raise ValueError("a function cannot draw targets: pass labels='empirical' and the targets")
    count = len(jax.tree.leaves(inputs)[0])
    weights = jnp.ones(count) if weights is None else jnp.asarray(weights)
    examples = (inputs, _label_sources(labels, count, targets, key), weights)

    def batch_sum(inputs: Params, sources: jax.Array, weights: jax.Array) -> Params:
        outputs, square = squared_gradients(lambda p, x: _rows(apply_fn(p, x), likelihood), params, inputs)
        if callable(likelihood):
            return square(jax.grad(lambda z: likelihood(z, sources).sum())(outputs), weights)
        kind = LIKELIHOODS[likelihood or "categorical"]
        if labels != "exact":
            drawn = jax.vmap(kind.sample)(sources, outputs) if labels == "sampled" else sources
            return square(kind.score(drawn, outputs), weights)

        def add_output(index: jax.Array, total: Params) -> Params:
            direction, share = kind.component(index, outputs)
            shares = weights * share
            # Masked outputs have probability 0, and need no backward pass.
            return jax.lax.cond(
                jnp.all(shares == 0), lambda: total, lambda: optax.tree.add(total, square(direction, shares))
            )

        return jax.lax.fori_loop(0, outputs[0].size, add_output, optax.tree.zeros_like(params))

    return optax.tree.scale(1 / weights.sum(), _sum_in_batches(batch_sum, examples, count, batch_size))


class _Distribution(NamedTuple):
    """These are the three things that the Fisher needs of a likelihood.

    Attributes:
        sample: draws a target from `(key, one example's outputs)`.
        score: maps `(targets, outputs)` to the gradient of the log-likelihood in the outputs.
        component: maps `(index, outputs)` to a direction and its weight. The weighted outer products of all directions
            sum to the Fisher of the outputs.
    """

    sample: Callable[[jax.Array, jax.Array], jax.Array]
    score: Callable[[jax.Array, jax.Array], jax.Array]
    component: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array | float]]


def _unit(index: jax.Array, outputs: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jax.nn.one_hot(index, outputs.shape[-1], dtype=outputs.dtype), outputs.shape)


def _class_component(index: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `index` counts through the classes of all of an example's positions, each of which has its own softmax."""
    probabilities = jax.nn.softmax(logits)
    unit = jax.nn.one_hot(index, logits[0].size, dtype=logits.dtype).reshape(logits.shape[1:])
    is_position = unit.sum(axis=-1, keepdims=True)
    return unit - is_position * probabilities, probabilities.reshape(len(logits), -1)[:, index]


LIKELIHOODS = {
    "categorical": _Distribution(
        jax.random.categorical,
        lambda y, z: _unit(y, z) - jax.nn.softmax(z),
        _class_component,
    ),
    "gaussian": _Distribution(
        lambda key, z: z + jax.random.normal(key, z.shape, z.dtype),
        lambda y, z: y.reshape(z.shape).astype(z.dtype) - z,
        lambda i, z: (_unit(i, z), 1.0),
    ),
    "bernoulli": _Distribution(
        lambda key, z: jax.random.bernoulli(key, jax.nn.sigmoid(z)),
        lambda y, z: y.reshape(z.shape).astype(z.dtype) - jax.nn.sigmoid(z),
        lambda i, z: (_unit(i, z), jax.nn.sigmoid(z[:, i]) * jax.nn.sigmoid(-z[:, i])),
    ),
}


def _rows(outputs: jax.Array, likelihood: Likelihood | None) -> jax.Array:
    if not callable(likelihood) and likelihood not in (None, *LIKELIHOODS):
        raise ValueError(f"likelihood must be one of {', '.join(LIKELIHOODS)}, not {likelihood!r}")
    if likelihood is None and outputs.size == len(outputs):
        raise ValueError("a softmax over one output has a Fisher of 0: pass likelihood='gaussian' or 'bernoulli'")
    return outputs.reshape(len(outputs), -1) if likelihood in ("gaussian", "bernoulli") else outputs


def _label_sources(labels: Labels, count: int, targets: Params, key: jax.Array | None) -> jax.Array:
    if labels == "exact":
        return jnp.zeros(count)
    if labels == "sampled" and key is not None:
        return jax.random.split(key, count)
    if labels == "empirical" and targets is not None:
        return jnp.asarray(targets) if isinstance(targets, list) else jax.tree.map(jnp.asarray, targets)
    raise ValueError(f"labels must be 'exact', 'sampled' with a key, or 'empirical' with targets; got {labels!r}")


def _sum_in_batches(batch_sum: Callable[..., Params], examples: Params, count: int, size: int) -> Params:
    full_batches = (count - 1) // size
    total = batch_sum(*jax.tree.map(lambda leaf: leaf[full_batches * size :], examples))
    if full_batches == 0:
        return total
    batches = jax.tree.map(lambda leaf: leaf[: full_batches * size].reshape(-1, size, *leaf.shape[1:]), examples)
    return jax.lax.scan(lambda total, batch: (optax.tree.add(total, batch_sum(*batch)), None), total, batches)[0]
