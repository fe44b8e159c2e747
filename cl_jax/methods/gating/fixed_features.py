"""Features that never drift, because nothing in them is trained: the input itself, or its patch features."""

import jax
import jax.numpy as jnp

from cl_jax.core.values import Batch, Problem
from cl_jax.models import patches
from cl_jax.ops.gating import has_steps
from cl_jax.ops.trees import Params

MAX_FEATURES = 4608  # The covariance of more features would be larger than the network.
IMAGE_SIDE = 32
SEQUENCE_STEPS = 16
PIXEL_DEVIATION = 64  # It takes standardised images back to about the scale of bytes.


def suits_patches(problem: Problem) -> bool:
    """Return whether the model convolves images. Position then matters little, so raw pixels would say little."""
    return len(problem.input_shape) == 3 == len(problem.sites[0]) and problem.input_shape[-1] <= 4


def reads_sequences(problem: Problem) -> bool:
    """Return whether the inputs are no images, and the model keeps their steps apart at its first site."""
    return len(problem.input_shape) != 3 and has_steps(1 + len(problem.sites[0]), per_step=True)


def resampled(inputs: jax.Array) -> jax.Array:
    """Stretch or squeeze sequences to one length."""
    if inputs.ndim < 2:
        return inputs
    return jax.image.resize(inputs.astype(float), (inputs.shape[0], SEQUENCE_STEPS, *inputs.shape[2:]), "linear")


def draw_filters(batch: Batch, key: jax.Array) -> Params:
    images, (example_key, place_key) = _pixels(batch), jax.random.split(key)
    examples = jax.random.categorical(example_key, jnp.log(batch.weight), shape=(patches.DRAWN, 1, 1))
    top, left = jax.random.randint(place_key, (2, patches.DRAWN, 1, 1), 0, IMAGE_SIDE - patches.SIDE + 1)
    offsets = jnp.arange(patches.SIDE)
    return patches.whitened_filters(images[examples, top + offsets[:, None], left + offsets].reshape(patches.DRAWN, -1))


def fixed_features(filters: Params, batch: Batch) -> jax.Array:
    if filters is not None:
        return patches.pooled_responses(_pixels(batch), *filters)
    count = batch.weight.shape[0]
    flat = jnp.concatenate([leaf.reshape(count, -1) for leaf in jax.tree.leaves(batch.inputs)], axis=1, dtype=float)
    if (group := -(-flat.shape[1] // MAX_FEATURES)) > 1:  # Neighbouring values are averaged.
        flat = jnp.pad(flat, ((0, 0), (0, -flat.shape[1] % group))).reshape(count, -1, group).mean(axis=2)
    return flat


def _pixels(batch: Batch) -> jax.Array:
    images = jax.tree.leaves(batch.inputs)[0] * float(PIXEL_DEVIATION)
    return jax.image.resize(images, (images.shape[0], IMAGE_SIDE, IMAGE_SIDE, images.shape[-1]), "linear")
