"""Incremental Moment Matching (Lee et al., 2017), and its form with a whole matrix for each layer."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params, Scalar

DAMPING = 1e-4  # `regmean` pulls towards the mean with this share of a Gram matrix's mean diagonal.

Ratios = Sequence[Scalar] | jax.Array | None


def imm_mean(params_list: Sequence[Params], alphas: Ratios = None) -> Params:
    """Merge the tasks' parameters into their weighted mean, `sum alpha_k mu_k` (eq. 3.17).

    Arrays that hold no floats, such as an NNX state's random keys and counters, are taken from the last task.

    Args:
        params_list: each task's parameters, as pytrees of one structure.
        alphas: each task's mixing ratio. They are scaled to sum to 1, and are equal unless given.

    Returns:
        A pytree like one task's.

    Examples:
        >>> from cl_jax import ops
        >>> ops.imm_mean([{"w": 1.0}, {"w": 5.0}], alphas=[0.75, 0.25])
        {'w': 2.0}
    """
    _check_alike(params_list)
    ratios = _normalised(alphas, len(params_list))

    def weighted_mean(*mus: jax.Array) -> Params:
        return sum(ratio * mu for ratio, mu in zip(ratios, mus, strict=True))

    return _map_weights(weighted_mean, *params_list)


def imm_variance(params_list: Sequence[Params], variance_list: Sequence[Params], alphas: Ratios = None) -> Params:
    """Return the diagonal variance around `imm_mean`: `sum alpha_k (variance_k + (mu_k - mu)^2)` (eq. 3.18).

    Args:
        params_list: each task's parameters, as pytrees of one structure.
        variance_list: each task's variances, in that structure.
        alphas: each task's mixing ratio. They are scaled to sum to 1, and are equal unless given.

    Returns:
        A pytree like one task's.

    Examples:
        >>> from cl_jax import ops
        >>> ops.imm_variance([{"w": 1.0}, {"w": 5.0}], [{"w": 1.0}, {"w": 1.0}])
        {'w': 5.0}
    """
    _check_alike([*params_list, *variance_list])
    mean = imm_mean(params_list, alphas)

    def spread_around_mean(variance: jax.Array, mu: jax.Array, merged_mu: jax.Array) -> jax.Array:
        return variance + (mu - merged_mu) ** 2

    spreads = [
        _map_weights(spread_around_mean, variances, params, mean)
        for params, variances in zip(params_list, variance_list, strict=True)
    ]
    return imm_mean(spreads, alphas)


def imm_mode(
    params_list: Sequence[Params], fisher_list: Sequence[Params], alphas: Ratios = None, eps: Scalar = 1e-8
) -> Params:
    """Merge the tasks' parameters so that each weight follows the tasks that need it (Lee et al., 2017).

    The merge is `sum alpha_k (F_k + eps) mu_k / sum alpha_k (F_k + eps)`.

    Args:
        params_list: each task's parameters, as pytrees of one structure.
        fisher_list: each task's Fisher diagonal, in that structure.
        alphas: each task's mixing ratio. They are scaled to sum to 1, and are equal unless given.
        eps: a constant added to the Fisher.

    Returns:
        A pytree like one task's.

    Examples:
        >>> from cl_jax import ops
        >>> merged = ops.imm_mode([{"w": 1.0}, {"w": 5.0}], fisher_list=[{"w": 3.0}, {"w": 1.0}])
        >>> round(float(merged["w"]), 3)
        2.0
    """
    count = len(params_list)
    if len(fisher_list) != count:
        raise ValueError(f"{len(fisher_list)} Fisher diagonals for {count} models")
    _check_alike([*params_list, *fisher_list])
    ratios = _normalised(alphas, count)

    def merge(*leaves: jax.Array) -> jax.Array:
        fishers = leaves[:count]
        mus = leaves[count:]
        # The constant would vanish in half precision.
        precisions = [fisher + jnp.float32(eps) for fisher in fishers]
        terms = list(zip(ratios, precisions, mus, strict=True))
        weighted_sum = sum(ratio * (precision * mu) for ratio, precision, mu in terms)
        total_precision = sum(ratio * precision for ratio, precision, _ in terms)
        return jnp.divide(weighted_sum, total_precision)

    return _map_weights(merge, *fisher_list, *params_list)


def regmean(
    params_list: Sequence[Params], gram_list: Sequence[Params], alphas: Ratios = None, off_diagonal: Scalar = 0.9
) -> Params:
    """Merge the tasks' kernels so that each keeps its outputs on its own inputs (Jin et al., 2023).

    The merge is `(sum alpha_k G_k)^-1 sum alpha_k G_k W_k`, where `G_k` is the mean of `x x'` over task k's inputs to
    the layer. In directions that no input has, and in arrays that have no `G`, it is the mean.

    Args:
        params_list: each task's parameters, as pytrees of one structure. A kernel is `[..., inputs, outputs]`.
        gram_list: each task's tree of that structure, with `G` in a kernel's place and None in any other.
        alphas: each task's mixing ratio. They are scaled to sum to 1, and are equal unless given.
        off_diagonal: a factor on each `G` outside its diagonal, which steadies the merge.

    Returns:
        A pytree like one task's.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> kernels = [jnp.array([[4.0], [0.0]]), jnp.array([[0.0], [8.0]])]
        >>> grams = [jnp.diag(jnp.array([1.0, 0.0])), jnp.diag(jnp.array([0.0, 1.0]))]
        >>> ops.regmean(kernels, grams).round().tolist()
        [[4.0], [8.0]]
    """
    count = len(params_list)
    if len(gram_list) != count:
        raise ValueError(f"{len(gram_list)} trees of Gram matrices for {count} models")
    ratios = _normalised(alphas, count)

    def merge(mean: jax.Array, *leaves: jax.Array) -> jax.Array:
        kernels = leaves[:count]
        grams = leaves[count:]
        if grams[0] is None:
            return mean
        identity = jnp.eye(len(grams[0]))
        factors = identity + off_diagonal * (1 - identity)
        precisions = jnp.stack([ratio * factors * gram for ratio, gram in zip(ratios, grams, strict=True)])
        offsets = jnp.stack([(kernel - mean).reshape(len(identity), -1) for kernel in kernels])
        total = precisions.sum(axis=0)
        damping = DAMPING * total.diagonal().mean() + 1e-20
        pull = jnp.einsum("kij,kjo->io", precisions, offsets, precision="highest")
        return mean + jnp.linalg.solve(total + damping * identity, pull).reshape(mean.shape).astype(mean.dtype)

    return jax.tree.map(merge, imm_mean(params_list, alphas), *params_list, *gram_list)


def drop_transfer(key: jax.Array, params: Params, previous: Params, rate: Scalar) -> Params:
    """Apply dropout that falls back on the previous task's weights, in place of zeros (eq. 3.27).

    A dropped unit gets `previous`, and any other gets `(params - rate * previous) / (1 - rate)`. A unit's weights
    are its outgoing ones, which are a row of a kernel. Biases stay as they are.

    Args:
        key: the random key that chooses the units.
        params: the current parameters, as any pytree.
        previous: the previous task's parameters, in that structure.
        rate: the share of units dropped.

    Returns:
        A pytree like `params`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cl_jax import ops
        >>> kernel = ops.drop_transfer(jax.random.key(0), jnp.full((64, 1), 3.0), jnp.ones((64, 1)), rate=0.5)
        >>> sorted(set(kernel.ravel().tolist()))
        [1.0, 5.0]
    """
    _check_alike([params, previous])
    leaves, structure = jax.tree.flatten(params)
    keys = jax.tree.unflatten(structure, list(jax.random.split(key, len(leaves))))

    def drop(key: jax.Array, mu: jax.Array, old: jax.Array) -> jax.Array:
        if mu.ndim < 2 or not _is_weight(mu):
            return mu
        kept = jax.random.bernoulli(key, 1 - rate, (mu.shape[-2], 1))
        return jnp.where(kept, (mu - rate * old) / (1 - rate), old)

    return jax.tree.map(drop, keys, params, previous)


def _normalised(alphas: Ratios, count: int) -> list[Scalar]:
    """Return the mixing ratios of so many models, scaled to sum to 1."""
    if alphas is None:
        return [1 / count for _ in range(count)]
    if len(alphas) != count:
        raise ValueError(f"{len(alphas)} mixing ratios for {count} models")
    total = sum(alphas)
    if not isinstance(total, jax.core.Tracer) and not 0 < total < float("inf"):
        raise ValueError(f"the mixing ratios must have a positive sum, not {total}")
    return [alpha / total for alpha in alphas]


def _check_alike(trees: Sequence[Params]) -> None:
    """Refuse trees that differ in their arrays' names or shapes, which arithmetic might broadcast."""
    if not trees:
        raise ValueError("there is no model to merge")
    first, *others = [_shapes_by_path(tree) for tree in trees]
    for other in others:
        for path in first | other:
            if first.get(path) != other.get(path):
                found = f"{first.get(path, 'none')} and {other.get(path, 'none')}"
                raise ValueError(f"the trees must have the same shapes, but at {path or 'the root'} they have {found}")


def _shapes_by_path(tree: Params) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _is_weight(leaf: Params) -> bool:
    return not hasattr(leaf, "dtype") or jnp.issubdtype(leaf.dtype, jnp.inexact)


def _map_weights(function: Callable[..., Params], *trees: Params) -> Params:
    """Map a `function` over the weights. The result has the last tree's types, and its leaves that are no weights."""

    def map_leaf(*leaves: Params) -> Params:
        last = leaves[-1]
        if not _is_weight(last):
            return last
        result = function(*leaves)
        return result.astype(last.dtype) if hasattr(last, "dtype") else result

    return jax.tree.map(map_leaf, *trees)
