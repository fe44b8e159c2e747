"""The diagonal of the Fisher information, and the sums of squared per-example gradients that it is made of."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from cl_jax.ops.trees import Params

Labels = Literal["exact", "sampled", "empirical"]
Likelihood = Literal["categorical", "gaussian", "bernoulli"] | Callable[[jax.Array, Params], jax.Array]
Leaves = dict[int, jax.Array]  # The keys are positions among the leaves of the parameters.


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
        >>> inputs = jnp.array([[1.0, 2.0], [3.0, 0.0]])
        >>> ops.fisher_diagonal(lambda w, x: x @ w, jnp.zeros((2, 1)), inputs, likelihood="gaussian").tolist()
        [[5.0], [2.0]]
    """
    if callable(likelihood) and labels != "empirical":
        raise ValueError("a function cannot draw targets: pass labels='empirical' and the targets")
    count = len(jax.tree.leaves(inputs)[0])
    weights = jnp.ones(count) if weights is None else jnp.asarray(weights)
    examples = (inputs, _targets_or_keys(labels, count, targets, key), weights)

    def checked_apply(params: Params, inputs: Params) -> jax.Array:
        return _checked_outputs(apply_fn(params, inputs), likelihood)

    def batch_sum(inputs: Params, targets_or_keys: jax.Array, weights: jax.Array) -> Params:
        outputs, sum_squares = squared_gradients(checked_apply, params, inputs)
        if callable(likelihood):
            scores = jax.grad(lambda outputs: likelihood(outputs, targets_or_keys).sum())(outputs)
            return sum_squares(scores, weights)
        distribution = LIKELIHOODS[likelihood or "categorical"]
        if labels == "empirical":
            return sum_squares(distribution.score(targets_or_keys, outputs), weights)
        if labels == "sampled":
            sampled = jax.vmap(distribution.sample)(targets_or_keys, outputs)
            return sum_squares(distribution.score(sampled, outputs), weights)

        def add_output(index: jax.Array, total: Params) -> Params:
            direction, share = distribution.component(index, outputs)
            shares = weights * share

            def added() -> Params:
                return optax.tree.add(total, sum_squares(direction, shares))

            # Masked outputs have probability 0, and need no backward pass.
            return jax.lax.cond(jnp.all(shares == 0), lambda: total, added)

        return jax.lax.fori_loop(0, outputs[0].size, add_output, optax.tree.zeros_like(params))

    return optax.tree.scale(1 / weights.sum(), _sum_in_batches(batch_sum, examples, count, batch_size))


class _Distribution(NamedTuple):
    """The three functions that the Fisher information needs of a likelihood.

    Attributes:
        sample: draws a target from `(key, one example's outputs)`.
        score: maps `(targets, outputs)` to the gradient of the log-likelihood in the outputs.
        component: maps `(index, outputs)` to a direction and its weight. The weighted outer products of all directions
            sum to the Fisher of the outputs.
    """

    sample: Callable[[jax.Array, jax.Array], jax.Array]
    score: Callable[[jax.Array, jax.Array], jax.Array]
    component: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array | float]]


def _one_hot_like(index: jax.Array, outputs: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jax.nn.one_hot(index, outputs.shape[-1], dtype=outputs.dtype), outputs.shape)


def _class_component(index: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the score of one class as the target, and that class's probability.

    The `index` counts through the classes of all of an example's positions, each of which has its own softmax.
    """
    probabilities = jax.nn.softmax(logits)
    target = jax.nn.one_hot(index, logits[0].size, dtype=logits.dtype).reshape(logits.shape[1:])
    is_position = target.sum(axis=-1, keepdims=True)
    return target - is_position * probabilities, probabilities.reshape(len(logits), -1)[:, index]


def _bernoulli_component(index: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the direction of one label, and its variance `p (1 - p)`."""
    return _one_hot_like(index, logits), jax.nn.sigmoid(logits[:, index]) * jax.nn.sigmoid(-logits[:, index])


def _shaped_like(targets: jax.Array, outputs: jax.Array) -> jax.Array:
    return targets.reshape(outputs.shape).astype(outputs.dtype)


LIKELIHOODS = {
    "categorical": _Distribution(
        sample=jax.random.categorical,
        score=lambda targets, logits: _one_hot_like(targets, logits) - jax.nn.softmax(logits),
        component=_class_component,
    ),
    "gaussian": _Distribution(
        sample=lambda key, means: means + jax.random.normal(key, means.shape, means.dtype),
        score=lambda targets, means: _shaped_like(targets, means) - means,
        component=lambda index, means: (_one_hot_like(index, means), 1.0),
    ),
    "bernoulli": _Distribution(
        sample=lambda key, logits: jax.random.bernoulli(key, jax.nn.sigmoid(logits)),
        score=lambda targets, logits: _shaped_like(targets, logits) - jax.nn.sigmoid(logits),
        component=_bernoulli_component,
    ),
}


def _checked_outputs(outputs: jax.Array, likelihood: Likelihood | None) -> jax.Array:
    """Refuse outputs that the likelihood cannot take, and flatten those whose values are independent."""
    if not callable(likelihood) and likelihood not in (None, *LIKELIHOODS):
        raise ValueError(f"likelihood must be one of {', '.join(LIKELIHOODS)}, not {likelihood!r}")
    if likelihood is None and outputs.size == len(outputs):
        raise ValueError("a softmax over one output has a Fisher of 0: pass likelihood='gaussian' or 'bernoulli'")
    return outputs.reshape(len(outputs), -1) if likelihood in ("gaussian", "bernoulli") else outputs


def _targets_or_keys(labels: Labels, count: int, targets: Params, key: jax.Array | None) -> jax.Array:
    """Return what gives each example its target: the target itself, a key to draw it with, or a placeholder."""
    if labels == "exact":
        return jnp.zeros(count)
    if labels == "sampled" and key is not None:
        return jax.random.split(key, count)
    if labels == "empirical" and targets is not None:
        return jnp.asarray(targets) if isinstance(targets, list) else jax.tree.map(jnp.asarray, targets)
    raise ValueError(f"labels must be 'exact', 'sampled' with a key, or 'empirical' with targets; got {labels!r}")


def _sum_in_batches(batch_sum: Callable[..., Params], examples: Params, count: int, size: int) -> Params:
    """Sum a function over batches of `size` examples. The last batch may be smaller, so it runs outside the scan."""
    full_batches = (count - 1) // size
    last_start = full_batches * size
    total = batch_sum(*jax.tree.map(lambda leaf: leaf[last_start:], examples))
    if full_batches == 0:
        return total

    def add_batch(total: Params, batch: Params) -> tuple[Params, None]:
        return optax.tree.add(total, batch_sum(*batch)), None

    batches = jax.tree.map(lambda leaf: leaf[:last_start].reshape(-1, size, *leaf.shape[1:]), examples)
    total, _ = jax.lax.scan(add_batch, total, batches)
    return total


def squared_gradients(
    apply_fn: Callable[[Params, Params], jax.Array],
    params: Params,
    inputs: Params,
    magnitude: Callable[..., Any] = jnp.square,
) -> tuple[jax.Array, Callable[[jax.Array, jax.Array], Params]]:
    """Return the outputs, and a function that sums the squares of the examples' gradients.

    That function takes the gradients in the outputs, and each example's weight in the sum. `magnitude` may replace the
    square by any function with `f(a b) = f(a) f(b)`, such as `abs`.

    One example's gradient of a dense kernel is the outer product of the layer's input and its output's gradient. The
    squares therefore sum to `(inputs^2).T @ (output gradients^2)`, which is one product for the whole batch. Dense
    layers are found in the traced function, so this holds for any model. Other parameters get per-example gradients.
    """
    leaves, structure = jax.tree.flatten(params)
    batches_of_one = jax.tree.map(lambda leaf: leaf[:, None], inputs)
    traced = jax.make_jaxpr(apply_fn)(params, jax.tree.map(lambda leaf: leaf[0], batches_of_one))
    products = _dense_products(traced.jaxpr, len(leaves))

    # The probes are what is differentiated. That of a dense kernel is an array of zeros added to the layer's output,
    # and that of any other parameter is the parameter itself. Each example gets a copy of them.
    probes = dict(enumerate(leaves))
    for position, product in products.items():
        probes[position] = jnp.zeros_like(cast(Any, product.outvars[0].aval))
    count = len(jax.tree.leaves(inputs)[0])
    copies = jax.tree.map(lambda probe: jnp.broadcast_to(probe, (count, *jnp.shape(probe))), probes)

    def run_example(probes: Leaves, example: Params) -> tuple[jax.Array, Leaves]:
        return _evaluate(traced, [*leaves, *jax.tree.leaves(example)], products, probes)

    def run_batch(copies: Leaves) -> tuple[jax.Array, Leaves]:
        return jax.vmap(run_example)(copies, batches_of_one)

    # A pullback made inside the vmap would carry a copy of every dense kernel for each example.
    outputs, pullback, layer_inputs = jax.vjp(run_batch, copies, has_aux=True)

    def sum_squares(cotangents: jax.Array, weights: jax.Array) -> Params:
        (grads,) = pullback(cotangents)
        totals = []
        for position, leaf in enumerate(leaves):
            if position in products:
                input_rows = layer_inputs[position].reshape(len(weights), -1)
                grad_rows = grads[position].reshape(len(weights), -1)
                total = magnitude(input_rows).T @ (weights[:, None] * magnitude(grad_rows))
            else:
                total = jnp.tensordot(weights, magnitude(grads[position]), axes=1)
            totals.append(total.astype(leaf.dtype))
        return jax.tree.unflatten(structure, totals)

    return outputs, sum_squares


def _dense_products(jaxpr: core.Jaxpr, parameter_count: int) -> dict[int, core.JaxprEqn]:
    """Find each kernel whose only use is `row @ kernel`, and return those products by the kernel's position."""
    uses = Counter(id(variable) for equation in jaxpr.eqns for variable in equation.invars)
    positions = {id(variable): position for position, variable in enumerate(jaxpr.invars[:parameter_count])}
    products = {}
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general" and _is_row_times_matrix(equation):
            kernel = id(equation.invars[1])
            if kernel in positions and uses[kernel] == 1:
                products[positions[kernel]] = equation
    return products


def _is_row_times_matrix(product: core.JaxprEqn) -> bool:
    row_shape, matrix_shape = (cast(Any, variable.aval).shape for variable in product.invars)
    (_, contracted_axes), (batch_axes, _) = product.params["dimension_numbers"]
    is_matrix_product = len(matrix_shape) == 2 and tuple(contracted_axes) == (0,) and not batch_axes
    return is_matrix_product and math.prod(row_shape) == matrix_shape[0]


def _evaluate(
    traced: core.ClosedJaxpr, arguments: list[jax.Array], products: dict[int, core.JaxprEqn], probes: Leaves
) -> tuple[jax.Array, Leaves]:
    """Run the traced function on the probes, and return its output and each dense layer's input."""
    jaxpr = traced.jaxpr
    arguments = list(arguments)
    for position, probe in probes.items():
        if position not in products:
            arguments[position] = probe
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))
    kernel_positions = {id(equation): position for position, equation in products.items()}
    layer_inputs = {}

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        operands = [read(variable) for variable in equation.invars]
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        if id(equation) in kernel_positions:
            position = kernel_positions[id(equation)]
            layer_inputs[position] = operands[0]
            result = result + probes[position]
        results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars[0])[0], layer_inputs
