"""Resizing, cropping and standardising images for a backbone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    short_side: int  # The short side is resized to this before the centre crop. With 0, there is no crop.
    filter: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    rounds: bool  # timm rounds half of an odd margin to an even number, and transformers rounds it down.

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, 3)

    def resized(self, side: int) -> "Preprocessing":
        """Return the preprocessing for another side, unless that is 0. A crop keeps its share of the image."""
        short_side = self.short_side * side // self.size[0]
        return dataclasses.replace(self, size=(side, side), short_side=short_side) if side else self

    def fitted(self, image: np.ndarray) -> np.ndarray:
        """Resize and crop one image of bytes, `[H, W, 3]`, to the backbone's size."""
        (height, width), window = self._geometry(*image.shape[:2])
        return np.asarray(Image.fromarray(image).resize((width, height), FILTERS[self.filter]))[window]

    def fitted_in_jax(self, images: jax.Array) -> jax.Array:
        """Do as `fitted` does for a batch. Like Pillow, it resizes the width first, and rounds after each axis."""
        size, window = self._geometry(*images.shape[1:3])
        for sides in ((images.shape[1], size[1]), size):
            images = jax.image.resize(images, (images.shape[0], *sides, 3), self.filter).round().clip(0, 255)
        return images[:, window[0], window[1]]

    def standardised(self, images: jax.Array) -> jax.Array:
        return (images.astype(jnp.float32) / 255 - jnp.array(self.mean)) / jnp.array(self.deviation)

    def _geometry(self, height: int, width: int) -> tuple[tuple[int, int], tuple[slice, slice]]:
        if self.short_side:
            height, width = (side * self.short_side // min(height, width) for side in (height, width))
        else:
            height, width = self.size
        margins = (height - self.size[0], width - self.size[1])
        top, left = (round(margin / 2) if self.rounds else margin // 2 for margin in margins)
        return (height, width), (slice(top, top + self.size[0]), slice(left, left + self.size[1]))
