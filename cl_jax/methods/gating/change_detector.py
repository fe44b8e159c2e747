"""Noticing that a stream has changed: a cumulative sum of how unusual its examples are for the context (Page, 1954)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.methods.gating.class_gaussians import ClassGaussians

MIN_EXAMPLES = 100  # A context needs this many examples before it can find any unusual.
MEMORY = 500  # A context's usual range follows about this many of its latest examples.
CAP = 4.0  # An example counts for at most this many deviations, so one outlier is never a change.
RETURN_THRESHOLD = 2.0  # Below this surprise a batch returns to an old context. It allows for a batch of one.
SLACK = 1.0  # This many deviations count as no evidence.


class ChangeDetector(NamedTuple):
    """`usual` holds each context's mean and mean square of the distance from an example to its class mean."""

    usual: jax.Array  # [contexts, 2]
    evidence: jax.Array

    @jax.default_matmul_precision("highest")
    def surprise(
        self, gaussians: ClassGaussians, context: jax.Array, features: jax.Array, members: jax.Array
    ) -> jax.Array:
        """Sum a batch's deviations beyond the slack. A class that is new to the context gets the cap."""
        (mean, square), counts = self.usual[context], gaussians.counts[context]
        deviation = jnp.sqrt(jnp.maximum(square - mean**2, 1e-4 * square + 1e-30))
        unusual = jnp.clip((_distances(gaussians, context, features, members) - mean) / deviation, -CAP, CAP)
        total = members.sum(axis=1) @ (jnp.where(members @ counts > 0, unusual, CAP) - SLACK)
        return jnp.where(counts.sum() >= MIN_EXAMPLES, total, 0)

    @jax.default_matmul_precision("highest")  # The deviation is a small difference of these moments.
    def follow(
        self, gaussians: ClassGaussians, context: jax.Array, features: jax.Array, members: jax.Array
    ) -> "ChangeDetector":
        """Update the context's usual distance with a batch that the `gaussians` do not hold yet."""
        distances, real = _distances(gaussians, context, features, members), members.sum(axis=1)
        moments = jnp.stack([distances, distances**2]) @ real / real.sum().clip(1)
        # Early distances are from poor means, so they fade faster than in a plain average.
        rate = (real.sum() / jnp.clip(gaussians.counts[context].sum() / 2, 1, MEMORY)).clip(max=1)
        return self._replace(usual=self.usual.at[context].add(rate * (moments - self.usual[context])))


def _distances(gaussians: ClassGaussians, context: jax.Array, features: jax.Array, members: jax.Array) -> jax.Array:
    return jnp.linalg.norm(features - members @ gaussians.means(context)[1], axis=1)
