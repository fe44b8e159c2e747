"""This module models each context's fixed features by a Gaussian for each class, all with one covariance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.ops.closed_form import discriminants, within_classes
from cl_jax.ops.trees import Scalar

ABSENT = -1e30
WORTH_A_SHORTLIST = 16  # One product with all classes costs as much as fetching a 16th of them for each example.


class ClassGaussians(NamedTuple):
    counts: jax.Array  # [contexts, classes]
    sums: jax.Array  # [contexts, classes, features]
    gram: jax.Array
    glimpses: jax.Array  # The mean of each context's first batch stands in until the context has examples.

    @classmethod
    def blank(cls, contexts: int, classes: int, width: int) -> "ClassGaussians":
        shapes = (contexts, classes), (contexts, classes, width), (width, width), (contexts, width)
        return cls(*map(jnp.zeros, shapes))

    def add(self, context: jax.Array, features: jax.Array, members: jax.Array) -> "ClassGaussians":
        """Add a batch to the sums. `members`, `[examples, classes]`, is 1 at each real example's class."""
        features *= members.sum(axis=1, keepdims=True)
        return self._replace(
            counts=self.counts.at[context].add(members.sum(axis=0)),
            sums=self.sums.at[context].add(jnp.matmul(members.T, features, precision="highest")),
            gram=self.gram + jnp.matmul(features.T, features, precision="highest"),
        )

    def means(self, context: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the context's mean, and its classes' means. A class without examples gets the context's."""
        counts, sums = self.counts[context, :, None], self.sums[context]
        overall = jnp.where(counts.any(), sums.sum(axis=0) / counts.sum().clip(1), self.glimpses[context])
        return overall, jnp.where(counts > 0, sums / counts.clip(1), overall)

    def priors(self) -> jax.Array:
        """Return the log of each class's count, or of the average count where it has no examples yet."""
        known = self.counts > 0
        return jnp.log(jnp.where(known, self.counts, self.counts.sum().clip(1) / known.sum().clip(1)))

    def solved(self, shrinkage: Scalar) -> "Index":
        (contexts, classes, width), total = self.sums.shape, self.counts.sum()
        covariance = within_classes(self.counts.ravel(), self.sums.reshape(-1, width), self.gram, shrinkage)
        overall, means = jax.vmap(self.means)(jnp.arange(contexts))
        weights, biases = discriminants(
            jnp.concatenate([overall, means.reshape(-1, width)]),
            self.sums.sum(axis=(0, 1)) / total.clip(1),
            jnp.where(total > 0, covariance, jnp.eye(width)),
        )
        by_class = weights[contexts:].reshape(means.shape), biases[contexts:].reshape(contexts, classes)
        return Index(weights[:contexts], biases[:contexts], *by_class)


class Index(NamedTuple):
    """It holds the log-densities of each context as a whole, and of its classes, as linear functions."""

    context_weights: jax.Array
    context_biases: jax.Array
    weights: jax.Array
    biases: jax.Array

    def search(self, features: jax.Array, allowed: jax.Array, shortlist: int) -> tuple[jax.Array, jax.Array]:
        """Return the shortlisted contexts, `[examples, n]`, and their classes' scores, `[examples, n, classes]`."""
        contexts = jnp.arange(len(allowed))
        if not shortlist or len(allowed) <= WORTH_A_SHORTLIST * shortlist:
            scores = jnp.einsum("bf,tcf->btc", features, self.weights, precision="highest") + self.biases
            return jnp.broadcast_to(contexts, scores.shape[:2]), jnp.where(allowed, scores, ABSENT)
        rough = jnp.matmul(features, self.context_weights.T, precision="highest") + self.context_biases
        contexts = largest(jnp.where(allowed.any(axis=1), rough, ABSENT), shortlist)
        return contexts, self.scores(features, allowed, contexts)

    def scores(self, features: jax.Array, allowed: jax.Array, contexts: jax.Array) -> jax.Array:
        """Return the class scores of the given `contexts`, which are `[examples, n]` or `[1, n]`."""
        weights, biases = self.weights[contexts], self.biases[contexts]
        scores = jnp.einsum("bf,btcf->btc", features, weights, precision="highest") + biases
        return jnp.where(allowed[contexts], scores, ABSENT)


def largest(scores: jax.Array, count: int) -> jax.Array:
    """Return the indices of each row's `count` largest scores, in falling order.

    For so few, `lax.top_k` is slower, and the ONNX export lacks it.
    """
    indices = []
    for _ in range(count):
        best = scores.argmax(axis=1)
        indices.append(best)
        scores = jnp.where(jnp.arange(scores.shape[1]) == best[:, None], -jnp.inf, scores)
    return jnp.stack(indices, axis=1)
