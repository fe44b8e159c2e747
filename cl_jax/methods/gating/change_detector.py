"""Noticing that a stream has changed: a cumulative sum of how unusual its examples are for the context (Page, 1954)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.methods.gating.class_gaussians import ClassGaussians

SETTLED = 100  # examples that a context needs before it can find any unusual
MEMORY = 500  # examples that its usual range follows
CAP = 4.0  # deviations; so one outlier is never a change
FITS = 2.0  # the surprise below which a batch returns to an old context, with room for a batch of one
SLACK = 1.0  # deviations that count as no evidence


class ChangeDetector(NamedTuple):
    usual: jax.Array  # [contexts, 2]: the mean and mean square of the distance from an example to its class's mean
    evidence: jax.Array

    @jax.default_matmul_precision("highest")
    def surprise(self, atlas: ClassGaussians, context: jax.Array, features: jax.Array, members: jax.Array) -> jax.Array:
        """The sum over a batch of the deviations beyond the slack. A class that is new to the context gets the cap."""
        (mean, square), counts = self.usual[context], atlas.counts[context]
        deviation = jnp.sqrt(jnp.maximum(square - mean**2, 1e-4 * square + 1e-30))
        unusual = jnp.clip((_distances(atlas, context, features, members) - mean) / deviation, -CAP, CAP)
        total = members.sum(axis=1) @ (jnp.where(members @ counts > 0, unusual, CAP) - SLACK)
        return jnp.where(counts.sum() >= SETTLED, total, 0)

    @jax.default_matmul_precision("highest")  # the deviation is a small difference of these moments
    def follow(
        self, atlas: ClassGaussians, context: jax.Array, features: jax.Array, members: jax.Array
    ) -> "ChangeDetector":
        """With a batch that the atlas does not hold yet."""
        distances, real = _distances(atlas, context, features, members), members.sum(axis=1)
        moments = jnp.stack([distances, distances**2]) @ real / real.sum().clip(1)
        # Early distances are from poor means, so they fade faster than in a plain average.
        rate = (real.sum() / jnp.clip(atlas.counts[context].sum() / 2, 1, MEMORY)).clip(max=1)
        return self._replace(usual=self.usual.at[context].add(rate * (moments - self.usual[context])))


def _distances(atlas: ClassGaussians, context: jax.Array, features: jax.Array, members: jax.Array) -> jax.Array:
    return jnp.linalg.norm(features - members @ atlas.means(context)[1], axis=1)
