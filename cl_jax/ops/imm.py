"""Incremental Moment Matching (Lee et al., 2017)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params, Scalar

Ratios = Sequence[Scalar] | jax.Array | None


def imm_mean(params_list: Sequence[Params], alphas: Ratios = None) -> Params:
    """Merge the tasks' parameters into their weighted mean, `sum alpha_k mu_k` (eq. 3.17).

    Args:
        params_list: each task's parameters, as pytrees of one structure.
        alphas: each task's mixing ratio. They should sum to 1, and are equal unless given.

    Returns:
        A pytree like one task's.

    Examples:
        >>> from cl_jax import ops
        >>> ops.imm_mean([{"w": 1.0}, {"w": 5.0}], alphas=[0.75, 0.25])
        {'w': 2.0}
    """
    ratios = [1 / len(params_list)] * len(params_list) if alphas is None else alphas
    if len(ratios) != len(params_list):
        raise ValueError(f"{len(ratios)} mixing ratios for {len(params_list)} models")
    return jax.tree.map(lambda *mus: sum(a * mu for a, mu in zip(ratios, mus, strict=True)), *params_list)


def imm_variance(params_list: Sequence[Params], variance_list: Sequence[Params], alphas: Ratios = None) -> Params:
    """Return the diagonal variance around `imm_mean`: `sum alpha_k (variance_k + (mu_k - mu)^2)` (eq. 3.18).

    Args:
        params_list: each task's parameters, as pytrees of one structure.
        variance_list: each task's variances, in that structure.
        alphas: each task's mixing ratio. They should sum to 1, and are equal unless given.

    Returns:
        A pytree like one task's.

    Examples:
        >>> from cl_jax import ops
        >>> ops.imm_variance([{"w": 1.0}, {"w": 5.0}], [{"w": 1.0}, {"w": 1.0}])
        {'w': 5.0}
    """
    mean = imm_mean(params_list, alphas)
    spreads = [
        jax.tree.map(lambda v, mu, m: v + (mu - m) ** 2, variance, params, mean)
        for params, variance in zip(params_list, variance_list, strict=True)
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
        alphas: each task's mixing ratio. They should sum to 1, and are equal unless given.
        eps: a constant added to the Fisher.

    Returns:
        A pytree like one task's.

    Examples:
        >>> from cl_jax import ops
        >>> merged = ops.imm_mode([{"w": 1.0}, {"w": 5.0}], fisher_list=[{"w": 3.0}, {"w": 1.0}])
        >>> round(float(merged["w"]), 3)
        2.0
    """
    precisions = [jax.tree.map(lambda f: f + eps, fisher) for fisher in fisher_list]
    weighted = [jax.tree.map(jnp.multiply, p, mu) for p, mu in zip(precisions, params_list, strict=True)]
    return jax.tree.map(jnp.divide, imm_mean(weighted, alphas), imm_mean(precisions, alphas))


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
    leaves, structure = jax.tree.flatten(params)
    keys = jax.tree.unflatten(structure, list(jax.random.split(key, len(leaves))))

    def drop(key: jax.Array, mu: jax.Array, old: jax.Array) -> jax.Array:
        if mu.ndim < 2:
            return mu
        kept = jax.random.bernoulli(key, 1 - rate, (mu.shape[-2], 1))
        return jnp.where(kept, (mu - rate * old) / (1 - rate), old)

    return jax.tree.map(drop, keys, params, previous)
