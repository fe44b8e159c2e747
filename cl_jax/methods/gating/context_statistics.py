"""The statistics that tell sparse XdA's contexts apart, without storing an example.

They are taken on fixed features, which never drift because nothing in them is trained: the input itself, or its patch
features. Each class of each context is a Gaussian over these, and a cumulative sum notices when a stream leaves them.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.values import Batch, Problem
from cl_jax.models import patches
from cl_jax.ops.closed_form import discriminants, within_classes
from cl_jax.ops.gating import has_steps
from cl_jax.ops.trees import Params, Scalar

MAX_FEATURES = 4608  # The covariance of more features would be larger than the network.
IMAGE_SIDE = 32
SEQUENCE_STEPS = 16
PIXEL_DEVIATION = 64  # It takes standardised images back to about the scale of bytes.

ABSENT = -1e30  # A class or a context that cannot be the answer has this score.
WORTH_A_SHORTLIST = 16  # One product with all classes costs as much as fetching a 16th of them for each example.

MIN_EXAMPLES = 100  # A context needs this many examples before it can find any unusual.
MEMORY = 500  # A context's usual range follows about this many of its latest examples.
MAX_DEVIATIONS = 4.0  # An example counts for at most this many, so one outlier is never a change.
SLACK = 1.0  # This many deviations count as no evidence.


def suits_patches(problem: Problem) -> bool:
    """Return whether the model convolves images. Position then matters little, so raw pixels would say little."""
    is_image = len(problem.input_shape) == 3 and problem.input_shape[-1] <= 4
    return is_image and len(problem.sites[0]) == 3


def reads_sequences(problem: Problem) -> bool:
    """Return whether the inputs are no images, and the model keeps their steps apart at its first site."""
    return len(problem.input_shape) != 3 and has_steps(1 + len(problem.sites[0]), per_step=True)


def resampled(inputs: jax.Array) -> jax.Array:
    """Stretch or squeeze sequences to one length."""
    if inputs.ndim < 2:
        return inputs
    return jax.image.resize(inputs.astype(float), (inputs.shape[0], SEQUENCE_STEPS, *inputs.shape[2:]), "linear")


def draw_filters(batch: Batch, key: jax.Array) -> Params:
    """Make the filters of the patch features from random patches of the batch's real examples."""
    images = _pixels(batch)
    example_key, corner_key = jax.random.split(key)
    examples = jax.random.categorical(example_key, jnp.log(batch.weight), shape=(patches.DRAWN, 1, 1))
    top, left = jax.random.randint(corner_key, (2, patches.DRAWN, 1, 1), 0, IMAGE_SIDE - patches.SIDE + 1)
    offsets = jnp.arange(patches.SIDE)
    drawn = images[examples, top + offsets[:, None], left + offsets]
    return patches.whitened_filters(drawn.reshape(patches.DRAWN, -1))


def fixed_features(filters: Params, batch: Batch) -> jax.Array:
    """Return the responses of the `filters`, or without any the flattened inputs, as `[examples, features]`."""
    if filters is not None:
        return patches.pooled_responses(_pixels(batch), *filters)
    count = batch.weight.shape[0]
    flat = jnp.concatenate([leaf.reshape(count, -1) for leaf in jax.tree.leaves(batch.inputs)], axis=1, dtype=float)
    if flat.shape[1] <= MAX_FEATURES:
        return flat
    neighbours = math.ceil(flat.shape[1] / MAX_FEATURES)
    padded = jnp.pad(flat, ((0, 0), (0, -flat.shape[1] % neighbours)))
    return padded.reshape(count, -1, neighbours).mean(axis=2)


def _pixels(batch: Batch) -> jax.Array:
    images = jax.tree.leaves(batch.inputs)[0] * float(PIXEL_DEVIATION)
    return jax.image.resize(images, (images.shape[0], IMAGE_SIDE, IMAGE_SIDE, images.shape[-1]), "linear")


class ClassGaussians(NamedTuple):
    """The sums behind a Gaussian for each class of each context. All the Gaussians share one covariance."""

    counts: jax.Array  # [contexts, classes]
    sums: jax.Array  # [contexts, classes, features]
    gram: jax.Array  # [features, features]
    glimpses: jax.Array  # The mean of each context's first batch stands in until the context has examples.

    @classmethod
    def blank(cls, contexts: int, classes: int, width: int) -> "ClassGaussians":
        return cls(
            counts=jnp.zeros((contexts, classes)),
            sums=jnp.zeros((contexts, classes, width)),
            gram=jnp.zeros((width, width)),
            glimpses=jnp.zeros((contexts, width)),
        )

    def add(self, context: jax.Array, features: jax.Array, members: jax.Array) -> "ClassGaussians":
        """Add a batch to the sums. `members`, `[examples, classes]`, is 1 at each real example's class."""
        features = features * members.sum(axis=1, keepdims=True)
        return self._replace(
            counts=self.counts.at[context].add(members.sum(axis=0)),
            sums=self.sums.at[context].add(jnp.matmul(members.T, features, precision="highest")),
            gram=self.gram + jnp.matmul(features.T, features, precision="highest"),
        )

    def means(self, context: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the context's mean, and its classes' means. A class without examples gets the context's."""
        counts = self.counts[context, :, None]
        sums = self.sums[context]
        context_mean = jnp.where(counts.any(), sums.sum(axis=0) / counts.sum().clip(1), self.glimpses[context])
        class_means = jnp.where(counts > 0, sums / counts.clip(1), context_mean)
        return context_mean, class_means

    def distances(self, context: jax.Array, features: jax.Array, members: jax.Array) -> jax.Array:
        """Return each example's distance from its class's mean in the context."""
        _, class_means = self.means(context)
        return jnp.linalg.norm(features - members @ class_means, axis=1)

    def log_priors(self) -> jax.Array:
        """Return the log of each class's count, or of the average count where it has no examples yet."""
        is_known = self.counts > 0
        average_count = self.counts.sum().clip(1) / is_known.sum().clip(1)
        return jnp.log(jnp.where(is_known, self.counts, average_count))

    def solved(self, shrinkage: Scalar) -> "ContextIndex":
        """Return the linear discriminants of all contexts and classes."""
        contexts, classes, width = self.sums.shape
        examples = self.counts.sum()
        covariance = within_classes(self.counts.ravel(), self.sums.reshape(-1, width), self.gram, shrinkage)
        context_means, class_means = jax.vmap(self.means)(jnp.arange(contexts))
        all_means = jnp.concatenate([context_means, class_means.reshape(-1, width)])
        centre = self.sums.sum(axis=(0, 1)) / examples.clip(1)
        weights, biases = discriminants(all_means, centre, jnp.where(examples > 0, covariance, jnp.eye(width)))
        return ContextIndex(
            context_weights=weights[:contexts],
            context_biases=biases[:contexts],
            weights=weights[contexts:].reshape(class_means.shape),
            biases=biases[contexts:].reshape(contexts, classes),
        )


class ContextIndex(NamedTuple):
    """The log-densities of each context as a whole, and of its classes, as linear functions of the features."""

    context_weights: jax.Array  # [contexts, features]
    context_biases: jax.Array
    weights: jax.Array  # [contexts, classes, features]
    biases: jax.Array

    def search(self, features: jax.Array, allowed: jax.Array, shortlist: int) -> tuple[jax.Array, jax.Array]:
        """Return the shortlisted contexts, `[examples, n]`, and their classes' scores, `[examples, n, classes]`.

        `allowed`, `[contexts, classes]`, marks the possible answers. Where contexts are few, all of them are listed.
        """
        if not shortlist or len(allowed) <= WORTH_A_SHORTLIST * shortlist:
            scores = jnp.einsum("bf,tcf->btc", features, self.weights, precision="highest") + self.biases
            contexts = jnp.broadcast_to(jnp.arange(len(allowed)), scores.shape[:2])
            return contexts, jnp.where(allowed, scores, ABSENT)
        context_scores = jnp.matmul(features, self.context_weights.T, precision="highest") + self.context_biases
        contexts = largest(jnp.where(allowed.any(axis=1), context_scores, ABSENT), shortlist)
        return contexts, self.scores(features, allowed, contexts)

    def scores(self, features: jax.Array, allowed: jax.Array, contexts: jax.Array) -> jax.Array:
        """Return the class scores of the given `contexts`, which are `[examples, n]` or `[1, n]`."""
        products = jnp.einsum("bf,btcf->btc", features, self.weights[contexts], precision="highest")
        return jnp.where(allowed[contexts], products + self.biases[contexts], ABSENT)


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


class ChangeDetector(NamedTuple):
    """A cumulative sum of how unusual a stream's examples are for the current context (Page, 1954).

    Attributes:
        usual: each context's mean and mean square of the distance from an example to its class mean, `[contexts, 2]`.
        evidence: the sum of the surprises since it last was 0.
    """

    usual: jax.Array
    evidence: jax.Array

    @jax.default_matmul_precision("highest")
    def surprise(
        self, gaussians: ClassGaussians, context: jax.Array, features: jax.Array, members: jax.Array
    ) -> jax.Array:
        """Sum a batch's deviations beyond the slack. A class that is new to the context deviates the most."""
        mean, mean_square = self.usual[context]
        counts = gaussians.counts[context]
        deviation = jnp.sqrt(jnp.maximum(mean_square - mean**2, 1e-4 * mean_square + 1e-30))
        distances = gaussians.distances(context, features, members)
        deviations = jnp.clip((distances - mean) / deviation, -MAX_DEVIATIONS, MAX_DEVIATIONS)
        deviations = jnp.where(members @ counts > 0, deviations, MAX_DEVIATIONS)
        total = members.sum(axis=1) @ (deviations - SLACK)
        return jnp.where(counts.sum() >= MIN_EXAMPLES, total, 0)

    @jax.default_matmul_precision("highest")  # The deviation is a small difference of these moments.
    def follow(
        self, gaussians: ClassGaussians, context: jax.Array, features: jax.Array, members: jax.Array
    ) -> "ChangeDetector":
        """Update the context's usual distance with a batch that the `gaussians` do not hold yet."""
        distances = gaussians.distances(context, features, members)
        weights = members.sum(axis=1)
        moments = jnp.stack([distances, distances**2]) @ weights / weights.sum().clip(1)
        # Early distances are from poor means, so they fade faster than in a plain average.
        memory = jnp.clip(gaussians.counts[context].sum() / 2, 1, MEMORY)
        rate = (weights.sum() / memory).clip(max=1)
        return self._replace(usual=self.usual.at[context].add(rate * (moments - self.usual[context])))
