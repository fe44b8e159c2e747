"""Incremental Moment Matching (Lee et al., 2017)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params, Scalar

Ratios = Sequence[Scalar] | jax.Array | None


def imm_mean(params_list: Sequence[Params], alphas: Ratios = None) -> Params:
    """`sum alpha_k mu_k` (eq. 3.17).

    Args:
        params_list: each task's parameters, as pytrees of one structure.
        alphas: the mixing ratios, one a task. They should sum to 1, and are equal unless given.

    Returns:
        A pytree like one task's.
    """
    ratios = [1 / len(params_list)] * len(params_list) if alphas is None else alphas
    if len(ratios) != len(params_list):
        raise ValueError(f"{len(ratios)} mixing ratios for {len(params_list)} models")
    return jax.tree.map(lambda *mus: sum(a * mu for a, mu in zip(ratios, mus, strict=True)), *params_list)


def imm_variance(params_list: Sequence[Params], variance_list: Sequence[Params], alphas: Ratios = None) -> Params:
    """`sum alpha_k (variance_k + (mu_k - mu)^2)`, the diagonal variance around `imm_mean` (eq. 3.18).

    Args:
        params_list: each task's parameters, as pytrees of one structure.
        variance_list: each task's variances, in that structure.
        alphas: the mixing ratios, one a task. They should sum to 1, and are equal unless given.

    Returns:
        A pytree like one task's.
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
    """`sum alpha_k (F_k + eps) mu_k / sum alpha_k (F_k + eps)`: each weight follows the tasks that need it.

    Args:
        params_list: each task's parameters, as pytrees of one structure.
        fisher_list: each task's Fisher diagonal, in that structure.
        alphas: the mixing ratios, one a task. They should sum to 1, and are equal unless given.
        eps: added to the Fisher.

    Returns:
        A pytree like one task's.
    """
    precisions = [jax.tree.map(lambda f: f + eps, fisher) for fisher in fisher_list]
    weighted = [jax.tree.map(jnp.multiply, p, mu) for p, mu in zip(precisions, params_list, strict=True)]
    return jax.tree.map(jnp.divide, imm_mean(weighted, alphas), imm_mean(precisions, alphas))


def drop_transfer(key: jax.Array, params: Params, previous: Params, rate: Scalar) -> Params:
    """`previous` where a unit is dropped, and else `(params - rate * previous) / (1 - rate)` (eq. 3.27).

    A unit's weights are its outgoing ones, a row of a kernel. Biases stay as they are.

    Args:
        key: draws the units.
        params: any pytree.
        previous: the previous task's, in that structure.
        rate: the share of units dropped.

    Returns:
        A pytree like `params`.
    """
    leaves, structure = jax.tree.flatten(params)
    keys = jax.tree.unflatten(structure, list(jax.random.split(key, len(leaves))))

    def drop(key: jax.Array, mu: jax.Array, old: jax.Array) -> jax.Array:
        if mu.ndim < 2:
            return mu
        kept = jax.random.bernoulli(key, 1 - rate, (mu.shape[-2], 1))
        return jnp.where(kept, (mu - rate * old) / (1 - rate), old)

    return jax.tree.map(drop, keys, params, previous)
