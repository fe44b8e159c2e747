"""Image encoders, read as transformers and timm read them.

An image is resized, cropped and standardised as the model's files ask. It then passes through a Vision Transformer
(Dosovitskiy et al., 2021), DINOv2 (Oquab et al., 2023), a ResNet (He et al., 2016), or filters drawn from the data.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from PIL import Image

from cl_jax.models import patches
from cl_jax.pretrained.blocks import EncoderLayers, Weights, gelu
from cl_jax.pretrained.hub import CONFIG, ModelFolder, check_options, unsupported, with_defaults

PROCESSOR = "preprocessor_config.json"
COMBINED_PROCESSOR = "processor_config.json"
RESIZE_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
RESIZE_FILTER_BY_CODE = {int(code): name for name, code in RESIZE_FILTERS.items()}

COMMON_DEFAULTS = {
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
CLIP_DEFAULTS = COMMON_DEFAULTS | {
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
PROCESSOR_DEFAULTS = {
    "ViT": COMMON_DEFAULTS | {"resample": 2},
    "DeiT": COMMON_DEFAULTS | {"size": 256, "do_center_crop": True, "crop_size": 224},
    "ConvNext": COMMON_DEFAULTS | {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Bit": CLIP_DEFAULTS,
    "CLIP": CLIP_DEFAULTS,
}
TIMM_DEFAULTS = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
USUAL_PROCESSOR = {"vit": "ViT", "dinov2": "Bit", "resnet": "ConvNext"}
SUPPORTED_PROCESSOR: dict[str, Any] = {
    "do_resize": (True,),
    "do_pad": (False,),
    "resample": RESIZE_FILTER_BY_CODE,
    "auto_map": (),
}
CONVNEXT_UNCROPPED = 384  # From this side on, ConvNeXt's processor resizes the whole image.

# These are the names of a transformer block's two layer norms, and of the two layers of its MLP.
BLOCK_LAYERS = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}
BATCH_NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class ImageProcessor:
    """The steps from an image to the pixels that its encoder takes."""

    size: tuple[int, int]
    short_side: int  # The short side is resized to this before the centre crop. With 0, there is no crop.
    filter: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    rounds: bool  # timm rounds half of an odd margin to an even number, and transformers rounds it down.

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, 3)

    def resized(self, side: int) -> "ImageProcessor":
        """Return the same steps for another side, unless that is 0. A crop keeps its share of the image."""
        if not side:
            return self
        return dataclasses.replace(self, size=(side, side), short_side=self.short_side * side // self.size[0])

    def fitted(self, image: np.ndarray) -> np.ndarray:
        """Resize and crop one image of bytes, `[H, W, 3]`, to the backbone's size."""
        height, width = self._size_before_crop(*image.shape[:2])
        resized = Image.fromarray(image).resize((width, height), RESIZE_FILTERS[self.filter])
        return np.asarray(resized)[self._crop_window(height, width)]

    def fitted_in_jax(self, images: jax.Array) -> jax.Array:
        """Do as `fitted` does for a batch. Like Pillow, it resizes the width first, and rounds after each axis."""
        height, width = self._size_before_crop(*images.shape[1:3])
        for sides in ((images.shape[1], width), (height, width)):
            images = jax.image.resize(images, (images.shape[0], *sides, 3), self.filter).round().clip(0, 255)
        rows, columns = self._crop_window(height, width)
        return images[:, rows, columns]

    def standardised(self, images: jax.Array) -> jax.Array:
        return (images.astype(jnp.float32) / 255 - jnp.array(self.mean)) / jnp.array(self.deviation)

    def _size_before_crop(self, height: int, width: int) -> tuple[int, int]:
        if not self.short_side:
            return self.size
        shorter = min(height, width)
        return height * self.short_side // shorter, width * self.short_side // shorter

    def _crop_window(self, height: int, width: int) -> tuple[slice, slice]:
        def centred(side: int, kept: int) -> slice:
            margin = side - kept
            start = round(margin / 2) if self.rounds else margin // 2
            return slice(start, start + kept)

        return centred(height, self.size[0]), centred(width, self.size[1])


def read_image_processor(model: ModelFolder, config: Mapping[str, Any], crop: bool) -> ImageProcessor:
    """Read how the model's images are prepared.

    Without `crop` the whole image is resized, so the model's way of cropping is neither used nor checked.
    """
    if "architecture" in config:
        options = config.get("pretrained_cfg", config)  # timm's first files have these at the top level.
        return _from_timm(with_defaults(options, TIMM_DEFAULTS), crop)
    if model.is_known_to_have(COMBINED_PROCESSOR) and "image_processor" in model.read(COMBINED_PROCESSOR):
        options = model.read(COMBINED_PROCESSOR)["image_processor"]
        return _from_transformers(COMBINED_PROCESSOR, options, config["model_type"], crop)
    return _from_transformers(PROCESSOR, model.read(PROCESSOR), config["model_type"], crop)


def _from_timm(options: Mapping[str, Any], crop: bool) -> ImageProcessor:
    channels, height, width = options["input_size"]
    check_options(CONFIG, options, {"interpolation": RESIZE_FILTERS})
    if crop:
        check_options(CONFIG, options, {"crop_mode": ("center",)})
    if channels != 3 or (crop and height != width):
        raise unsupported(CONFIG, "input_size", options["input_size"])
    if crop and options["crop_pct"] > 1:
        raise unsupported(CONFIG, "crop_pct", options["crop_pct"])
    return ImageProcessor(
        size=(height, width),
        short_side=int(height / options["crop_pct"]) if crop else 0,
        filter=options["interpolation"],
        mean=tuple(options["mean"]),
        deviation=tuple(options["std"]),
        rounds=True,
    )


def _from_transformers(file: str, published: Mapping[str, Any], model_type: str, crop: bool) -> ImageProcessor:
    option = "image_processor_type" if published.get("image_processor_type") else "feature_extractor_type"
    class_name = published.get(option) or USUAL_PROCESSOR[model_type]
    family = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", class_name)
    if family not in PROCESSOR_DEFAULTS:
        raise unsupported(file, option, class_name, [f"{name}ImageProcessor" for name in PROCESSOR_DEFAULTS])
    options = with_defaults(published, PROCESSOR_DEFAULTS[family])
    check_options(file, options, SUPPORTED_PROCESSOR)
    size, short_side = _size_and_short_side(file, options, family, crop)

    mean = options["image_mean"] if options["do_normalize"] else 0
    deviation = options["image_std"] if options["do_normalize"] else 1
    # Pixels are always divided by 255, so any other scale goes into the mean and the deviation.
    scale = 255 * (options["rescale_factor"] if options["do_rescale"] else 1)
    return ImageProcessor(
        size=size,
        short_side=short_side,
        filter=RESIZE_FILTER_BY_CODE[options["resample"]],
        mean=tuple((np.ravel(mean) / scale).tolist()),
        deviation=tuple((np.ravel(deviation) / scale).tolist()),
        rounds=False,
    )


def _size_and_short_side(file: str, options: Mapping[str, Any], family: str, crop: bool) -> tuple[tuple[int, int], int]:
    """Return the size of the model's input, and the short side before the crop or 0 for no crop."""
    resized, keeps_ratio = _parse_size(file, "size", options["size"], options["default_to_square"])
    size = resized
    if options["do_center_crop"]:
        size, _ = _parse_size(file, "crop_size", options["crop_size"], square=True)
    if not crop or (not keeps_ratio and size == resized):
        return size, 0
    if family == "ConvNext":
        check_options(file, options, {"do_center_crop": (False,)})
        if options["crop_pct"] > 1:
            raise unsupported(file, "crop_pct", options["crop_pct"])
        if size[0] >= CONVNEXT_UNCROPPED:
            return size, 0
        return size, int(size[0] / options["crop_pct"])
    if not options["do_center_crop"]:  # Each image would keep a shape of its own.
        raise unsupported(file, "do_center_crop", False)
    if not keeps_ratio or max(size) > resized[0]:  # The image would be squashed or padded before the crop.
        raise unsupported(file, f"crop_size to {list(size)} and size", options["size"])
    return size, resized[0]


def _parse_size(file: str, option: str, size: Any, square: bool) -> tuple[tuple[int, int], bool]:
    """Return the two sides, and whether they only bound the image's short side."""
    stated = size
    if isinstance(size, dict):
        stated = {key: side for key, side in size.items() if side}
    match stated:
        case int(side):
            return (side, side), not square
        case {"shortest_edge": side, **others} if not others:
            return (side, side), True
        case [height, width] | {"height": height, "width": width}:
            return (height, width), False
    raise unsupported(file, option, size)


def vit_features(config: Mapping[str, Any], layers: EncoderLayers, pixels: jax.Array) -> jax.Array:
    """Return a ViT's or DINOv2's class token after the last layer norm, `[examples, hidden_size]`."""
    attention_norm, mlp_norm, mlp_in, mlp_out = BLOCK_LAYERS[config["model_type"]]
    num_layers = config["num_hidden_layers"]
    epsilon = config["layer_norm_eps"]
    default_scale = config.get("layerscale_value", 1)

    x = _embed_patches(layers.weights, pixels)
    for index in range(num_layers):
        block = f"encoder.layer.{index}"
        attention_scale = layers.weights.get(f"{block}.layer_scale1.lambda1", default_scale)
        mlp_scale = layers.weights.get(f"{block}.layer_scale2.lambda1", default_scale)
        kept_tokens = 1 if index == num_layers - 1 else x.shape[1]  # Only the class token leaves the last block.

        h = layers.layer_norm(f"{block}.{attention_norm}", x, epsilon)
        h = layers.attention(f"{block}.attention.attention", h, config["num_attention_heads"], kept_tokens)
        x = x[:, :kept_tokens] + attention_scale * layers.dense(f"{block}.attention.output.dense", h)

        h = layers.layer_norm(f"{block}.{mlp_norm}", x, epsilon)
        h = gelu(layers.dense(f"{block}.{mlp_in}", h))
        x += mlp_scale * layers.dense(f"{block}.{mlp_out}", h)
    return layers.layer_norm("layernorm", x[:, 0], epsilon)


def _embed_patches(weights: Weights, pixels: jax.Array) -> jax.Array:
    """Return the class token and a token for each patch, with their positions, `[examples, tokens, hidden_size]`."""
    kernel = weights["embeddings.patch_embeddings.projection.weight"]
    bias = weights["embeddings.patch_embeddings.projection.bias"]
    hidden_size, channels, side, _ = kernel.shape
    count = pixels.shape[0]
    rows = pixels.shape[1] // side
    columns = pixels.shape[2] // side
    tiles = pixels[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side, channels)

    # The published positions lie on a square grid, which is resized to this image's rows and columns.
    positions = weights["embeddings.position_embeddings"][0]
    grid_side = round((len(positions) - 1) ** 0.5)
    grid = positions[1:].reshape(grid_side, grid_side, hidden_size)
    grid = jnp.einsum("rh,cw,hwd->rcd", _cubic_resize(grid_side, rows), _cubic_resize(grid_side, columns), grid)

    tokens = jnp.einsum("brhcwi,dihw->brcd", tiles, kernel) + bias + grid
    tokens = tokens.reshape(count, rows * columns, hidden_size)
    class_token = jnp.broadcast_to(weights["embeddings.cls_token"] + positions[0], (count, 1, hidden_size))
    return jnp.concatenate([class_token, tokens], axis=1)


def _cubic_resize(old: int, new: int, a: float = -0.75) -> np.ndarray:
    """Return the matrix `[new, old]` of the cubic interpolation that the positions were published for.

    JAX's own has a = -0.5, and so would give other features.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(centres - taps)
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    shares = np.where(distance <= 1, near, far)
    return np.einsum("nt,nto->no", shares, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


class ConvNames(NamedTuple):
    """The published names of a convolution and of the batch norm that follows it."""

    convolution: str
    norm: str

    @classmethod
    def in_transformers(cls, name: str) -> "ConvNames":
        return cls(f"{name}.convolution", f"{name}.normalization")

    def is_in(self, weights: Weights) -> bool:
        return f"{self.convolution}.weight" in weights


class ResidualBlock(NamedTuple):
    convolutions: list[ConvNames]  # A basic block has two, and a bottleneck three.
    shortcut: ConvNames
    stride: int


def resnet_features(config: Mapping[str, Any], layers: EncoderLayers, pixels: jax.Array) -> jax.Array:
    """Return the mean over positions of a ResNet's last stage, `[examples, channels]`."""
    is_timm = "conv1.weight" in layers.weights
    stem = ConvNames("conv1", "bn1") if is_timm else ConvNames.in_transformers("embedder.embedder")
    x = jax.nn.relu(_convolve_and_normalise(layers, stem, pixels, stride=2))
    x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))

    for block in _residual_blocks(config, layers.weights, is_timm):
        is_bottleneck = len(block.convolutions) == 3
        strided_index = 1 if is_bottleneck and not config.get("downsample_in_bottleneck") else 0
        h = x
        for index, names in enumerate(block.convolutions):
            if index > 0:
                h = jax.nn.relu(h)
            h = _convolve_and_normalise(layers, names, h, block.stride if index == strided_index else 1)
        if block.shortcut.is_in(layers.weights):
            x = _convolve_and_normalise(layers, block.shortcut, x, block.stride)
        x = jax.nn.relu(h + x)
    return x.mean(axis=(1, 2))


def _residual_blocks(config: Mapping[str, Any], weights: Weights, is_timm: bool) -> Iterator[ResidualBlock]:
    for stage, depth in enumerate(config["depths"]):
        downsamples = stage > 0 or config.get("downsample_in_first_stage")
        for block in range(depth):
            if is_timm:
                name = f"layer{stage + 1}.{block}"
                convolutions = [ConvNames(f"{name}.conv{index}", f"{name}.bn{index}") for index in (1, 2, 3)]
                shortcut = ConvNames(f"{name}.downsample.0", f"{name}.downsample.1")
            else:
                name = f"encoder.stages.{stage}.layers.{block}"
                convolutions = [ConvNames.in_transformers(f"{name}.layer.{index}") for index in range(3)]
                shortcut = ConvNames.in_transformers(f"{name}.shortcut")
            if not convolutions[2].is_in(weights):
                convolutions = convolutions[:2]
            yield ResidualBlock(convolutions, shortcut, stride=2 if downsamples and block == 0 else 1)


def _convolve_and_normalise(layers: EncoderLayers, names: ConvNames, x: jax.Array, stride: int) -> jax.Array:
    gain = layers.weights[f"{names.norm}.weight"]
    bias = layers.weights[f"{names.norm}.bias"]
    mean = layers.weights[f"{names.norm}.running_mean"]
    variance = layers.weights[f"{names.norm}.running_var"]
    z = layers.convolution(names.convolution, x, stride)
    return (z - mean) * (gain * jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)) + bias


def patch_features(config: Mapping[str, Any], layers: EncoderLayers, pixels: jax.Array) -> jax.Array:
    """Return the pooled responses to the filters of the `patches` backbone."""
    weights = layers.weights
    return patches.pooled_responses(pixels, weights["filters.weight"], weights["filters.bias"], layers.matmul)


def draw_patch_filters(images: np.ndarray) -> Weights:
    """Return the weights of the `patches` backbone, from patches at random places of these images."""
    random = np.random.RandomState(0)
    windows = np.lib.stride_tricks.sliding_window_view(images, (patches.SIDE, patches.SIDE, 3), axis=(1, 2, 3))
    places = tuple(random.randint(count, size=patches.DRAWN) for count in windows.shape[:3])
    weight, bias = patches.whitened_filters(windows[places].reshape(patches.DRAWN, -1).astype(float))
    return {"filters.weight": jnp.asarray(weight, jnp.float32), "filters.bias": jnp.asarray(bias, jnp.float32)}
