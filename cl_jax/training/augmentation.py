"""Random changes to training images, on the device."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.config.code import imported, is_code
from cl_jax.errors import InputError, unknown

Change = Callable[[jax.Array, Any], Any]  # It maps a key and one example to the changed example.


def crop(key: jax.Array, image: jax.Array) -> jax.Array:
    """Shift by up to an eighth of the side, which is CIFAR's usual four pixels. The edge has the mean colour."""
    margins = [(side // 8, side // 8) for side in image.shape[:2]]
    return _dm_pix().random_crop(key, jnp.pad(image, [*margins, (0, 0)]), image.shape)


def flip(key: jax.Array, image: jax.Array) -> jax.Array:
    """Mirror the image from left to right, half of the time."""
    return _dm_pix().random_flip_left_right(key, image)


BUILT_IN = {"crop": crop, "flip": flip}


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Several changes in turn, each with a key of its own."""

    changes: tuple[Change, ...]

    def __call__(self, key: jax.Array, example: Any) -> Any:
        for index, change in enumerate(self.changes):
            example = change(jax.random.fold_in(key, index), example)
        return example


def augmentation(given: Sequence[str | Change], inputs: Any) -> Augmentation:
    """Chain the changes that are given as names or functions, and check that each fits a batch like `inputs`."""
    changes = tuple(_find(name) for name in given)
    for name, change in zip(given, changes, strict=True):
        _check(name, change, inputs)
    return Augmentation(changes)


def _find(name: str | Change) -> Change:
    if callable(name):
        return name
    if is_code(name):
        return imported(name)
    if name.lower() not in BUILT_IN:
        raise unknown("augmentation", name, BUILT_IN)
    return BUILT_IN[name.lower()]


def _check(name: str | Change, change: Change, inputs: Any) -> None:
    if change in BUILT_IN.values() and inputs.ndim != 4:
        raise InputError(f"the augmentation {name} needs images, not inputs of shape {inputs.shape[1:]}")
    try:
        result = jax.eval_shape(jax.vmap(change, (None, 0)), jax.random.key(0), inputs)
    except InputError:
        raise
    except Exception as error:  # A user's code may raise anything.
        raise InputError(f"the augmentation {name} fails on a key and one example: {error}") from error
    if getattr(result, "shape", None) != inputs.shape or result.dtype != inputs.dtype:
        raise InputError(f"the augmentation {name} must keep the example's shape and dtype")


def _dm_pix() -> Any:
    try:
        import dm_pix
    except ImportError as error:
        raise InputError("crop and flip need cl_jax's extra: pip install '.[augment]'") from error
    return dm_pix
