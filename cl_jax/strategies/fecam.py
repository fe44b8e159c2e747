"""FeCAM (Goswami et al., 2023): the least Mahalanobis distance, under a correlation matrix for each class."""

from functools import partial

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.ops.trees import Params
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import POSITIVE
from cl_jax.strategies.closed_form import ClosedForm


class FeCAM(ClosedForm):
    shrinkages: tuple[float, ...] = setting((0.1, 1.0, 10.0), "mean variances to add, to choose from", POSITIVE)

    name = "fecam"
    summary = "closed form: a covariance for each class"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.shrinkages

    def embed(self, drawn: Params, features: jax.Array) -> jax.Array:
        return ops.unit_length(features)

    def moments(self, h: jax.Array, members: jax.Array) -> dict[str, jax.Array]:
        def gram(member: jax.Array) -> jax.Array:
            """Most classes are not in the batch."""
            absent = jnp.zeros((h.shape[1], h.shape[1]))
            return jax.lax.cond(member.any(), lambda: jnp.matmul(h.T * member, h, precision="highest"), lambda: absent)

        grams = jax.lax.map(gram, members.reshape(len(h), -1).T)
        return super().moments(h, members) | {"grams": grams.reshape(*members.shape[1:], *grams.shape[1:])}

    def solve(self, sums: dict[str, jax.Array], regulariser: jax.Array) -> Params:
        whiten = jax.vmap(jax.vmap(partial(ops.fecam_whitening, shrinkage=regulariser)))
        means = sums["sums"] / jnp.maximum(sums["counts"], 1)[..., None]
        return {"means": means, "whitening": whiten(sums["counts"], sums["sums"], sums["grams"])}

    def scores(self, solution: Params, h: jax.Array) -> jax.Array:
        def nearness(own: Params) -> jax.Array:
            return -jnp.square(jnp.matmul(h - own["means"], own["whitening"].T, precision="highest")).sum(axis=1)

        return jnp.moveaxis(jax.lax.map(lambda head: jax.lax.map(nearness, head), solution), -1, 0)
