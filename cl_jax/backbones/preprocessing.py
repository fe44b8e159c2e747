"""How a backbone wants its images, as its own files say."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from cl_jax.errors import InputError

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    short_side: int  # the image is brought to this, and its centre is cut out; with 0, all of it is resized
    filter: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    rounds: bool  # timm rounds an odd margin's half to the even number; transformers rounds it down

    @classmethod
    def of(cls, config: Mapping[str, Any], processor: Mapping[str, Any], crop: bool) -> "Preprocessing":
        if timm := config.get("pretrained_cfg"):
            size, filter, mean, deviation = timm["input_size"][1:], timm["interpolation"], timm["mean"], timm["std"]
            short_side = int(size[0] / timm["crop_pct"])
        else:
            size, short_side = _sides(processor["size"]), 0
            if processor.get("do_center_crop"):
                size, short_side = _sides(processor["crop_size"]), size[0]
            elif processor.get("crop_pct") and size[0] < 384:  # from there on, ConvNeXt's processor cuts nothing
                short_side = int(size[0] / processor["crop_pct"])
            filter = Image.Resampling(processor.get("resample", 2)).name.lower()
            normalised = processor.get("do_normalize", True)
            mean, deviation = (processor["image_mean"], processor["image_std"]) if normalised else ([0], [1])
        if filter not in FILTERS:
            raise InputError(f"the backbone resizes with the filter '{filter}', and cl_jax has {' and '.join(FILTERS)}")
        return cls((size[0], size[1]), short_side * crop, filter, tuple(mean), tuple(deviation), bool(timm))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, 3)

    def resized(self, side: int) -> "Preprocessing":
        """To another side, unless that is 0. A crop keeps its share."""
        short_side = self.short_side * side // self.size[0]
        return dataclasses.replace(self, size=(side, side), short_side=short_side) if side else self

    def fitted(self, image: np.ndarray) -> np.ndarray:
        """Bytes `[H, W, 3]` of any size."""
        (height, width), window = self._geometry(*image.shape[:2])
        return np.asarray(Image.fromarray(image).resize((width, height), FILTERS[self.filter]))[window]

    def fitted_in_jax(self, images: jax.Array) -> jax.Array:
        """The same for a batch on the scale of bytes. Pillow resizes the width first, and rounds after each axis."""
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


def _sides(size: int | Mapping[str, int]) -> list[int]:
    if isinstance(size, int):
        return [size, size]
    return [size["shortest_edge"]] * 2 if "shortest_edge" in size else [size["height"], size["width"]]
