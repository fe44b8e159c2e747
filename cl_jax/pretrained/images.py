"""Resizing, cropping and standardising images as a backbone's files ask."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from cl_jax.pretrained.hub import CONFIG, ModelFolder, check_options, unsupported, with_defaults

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


PROCESSOR, COMBINED = "preprocessor_config.json", "processor_config.json"
RESAMPLE = {int(code): name for name, code in FILTERS.items()}
COMMON = {
    "size": 224,
    "default_to_square": True,
    "resample": 3,
    "do_center_crop": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
CLIP = COMMON | {
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
PROCESSORS = {
    "ViT": COMMON | {"resample": 2},
    "DeiT": COMMON | {"size": 256, "do_center_crop": True, "crop_size": 224},
    "ConvNext": COMMON | {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Bit": CLIP,
    "CLIP": CLIP,
}
USUAL_PROCESSOR = {"vit": "ViT", "dinov2": "Bit", "resnet": "ConvNext"}
CONVNEXT_UNCROPPED = 384  # From this side on, ConvNeXt's processor resizes the whole image.
TIMM = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


def read_preprocessing(model: ModelFolder, config: Mapping[str, Any], crop: bool) -> Preprocessing:
    """Without `crop` the whole image is resized, so the model's way of cropping is neither used nor checked."""
    if "architecture" in config:  # timm's first files have these options at the top level.
        return _of_timm(with_defaults(config.get("pretrained_cfg", config), TIMM), crop)
    if model.lists(COMBINED) and "image_processor" in model.read(COMBINED):
        return _of_transformers(COMBINED, model.read(COMBINED)["image_processor"], config["model_type"], crop)
    return _of_transformers(PROCESSOR, model.read(PROCESSOR), config["model_type"], crop)


def _of_timm(options: Mapping[str, Any], crop: bool) -> Preprocessing:
    channels, height, width = options["input_size"]
    check_options(CONFIG, options, {"interpolation": FILTERS})
    if crop:
        check_options(CONFIG, options, {"crop_mode": ("center",)})
    if channels != 3 or (crop and height != width):
        raise unsupported(CONFIG, "input_size", options["input_size"])
    if crop and options["crop_pct"] > 1:
        raise unsupported(CONFIG, "crop_pct", options["crop_pct"])
    short_side = int(height / options["crop_pct"]) if crop else 0
    mean, deviation = tuple(options["mean"]), tuple(options["std"])
    return Preprocessing((height, width), short_side, options["interpolation"], mean, deviation, rounds=True)


def _of_transformers(file: str, published: Mapping[str, Any], model_type: str, crop: bool) -> Preprocessing:
    option = "image_processor_type" if published.get("image_processor_type") else "feature_extractor_type"
    named = published.get(option) or USUAL_PROCESSOR[model_type]
    if (kind := re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", named)) not in PROCESSORS:
        raise unsupported(file, option, named, [f"{name}ImageProcessor" for name in PROCESSORS])
    options = with_defaults(published, PROCESSORS[kind])
    check_options(file, options, {"do_resize": (True,), "do_pad": (False,), "resample": RESAMPLE, "auto_map": ()})
    size, short_side = _geometry(file, options, kind, crop)
    # `Preprocessing` always divides by 255, so any other scale goes into the mean and the deviation.
    scale = 255 * (options["rescale_factor"] if options["do_rescale"] else 1)
    moments = (options["image_mean"], options["image_std"]) if options["do_normalize"] else (0, 1)
    mean, deviation = (tuple((np.ravel(values) / scale).tolist()) for values in moments)
    return Preprocessing(size, short_side, RESAMPLE[options["resample"]], mean, deviation, rounds=False)


def _geometry(file: str, options: Mapping[str, Any], kind: str, crop: bool) -> tuple[tuple[int, int], int]:
    """Return the size of the model's input, and the short side before the crop or 0 for no crop."""
    resized, keeps_ratio = _size(file, "size", options["size"], options["default_to_square"])
    size = _size(file, "crop_size", options["crop_size"], True)[0] if options["do_center_crop"] else resized
    if not crop or (not keeps_ratio and size == resized):
        return size, 0
    if kind == "ConvNext":
        check_options(file, options, {"do_center_crop": (False,)})
        if options["crop_pct"] > 1:
            raise unsupported(file, "crop_pct", options["crop_pct"])
        return size, int(size[0] / options["crop_pct"]) if size[0] < CONVNEXT_UNCROPPED else 0
    if not options["do_center_crop"]:  # Each image would keep a shape of its own.
        raise unsupported(file, "do_center_crop", False)
    if not keeps_ratio or max(size) > resized[0]:  # The image would be squashed or padded before the crop.
        raise unsupported(file, f"crop_size to {list(size)} and size", options["size"])
    return size, resized[0]


def _size(file: str, option: str, size: Any, square: bool) -> tuple[tuple[int, int], bool]:
    """Return the two sides, and whether they only bound the image's short side."""
    match {key: side for key, side in size.items() if side} if isinstance(size, dict) else size:
        case int(side):
            return (side, side), not square
        case {"shortest_edge": side, **others} if not others:
            return (side, side), True
        case [height, width] | {"height": height, "width": width}:
            return (height, width), False
    raise unsupported(file, option, size)
