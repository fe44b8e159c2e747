"""Backbones, which turn images or texts into features: a published encoder, or else filters drawn from the data."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.errors import InputError
from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import EncoderLayers, Weights, with_kernels, without_kernels
from cl_jax.pretrained.hub import (
    CONFIG,
    MALFORMED_FILE_ERRORS,
    ModelFolder,
    check_options,
    checksum_of,
    open_model,
    open_tensors,
    reading_model,
    unsupported,
    weight_files,
    with_defaults,
)
from cl_jax.pretrained.image_models import (
    ImageProcessor,
    patch_features,
    read_image_processor,
    resnet_features,
    vit_features,
)
from cl_jax.pretrained.lora import new_encoder_adapters
from cl_jax.pretrained.text_models import TextProcessor, bert_features, read_text_setup


class Family(NamedTuple):
    """One `model_type` of config.json."""

    forward: Callable[[Mapping[str, Any], EncoderLayers, jax.Array], jax.Array]
    defaults: Mapping[str, Any]  # transformers gives these values to the options that config.json leaves out.
    batch_size: int = 8


TRANSFORMER_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}
BERT_DEFAULTS = TRANSFORMER_DEFAULTS | {"max_position_embeddings": 512}
FAMILIES = {
    "vit": Family(vit_features, TRANSFORMER_DEFAULTS),
    "dinov2": Family(vit_features, TRANSFORMER_DEFAULTS | {"layer_norm_eps": 1e-6, "layerscale_value": 1.0}),
    "resnet": Family(resnet_features, {"hidden_act": "relu", "depths": [3, 4, 6, 3]}, batch_size=32),
    "bert": Family(bert_features, BERT_DEFAULTS),
    "mpnet": Family(bert_features, BERT_DEFAULTS),
    "roberta": Family(bert_features, BERT_DEFAULTS | {"pad_token_id": 1}),
    "xlm-roberta": Family(bert_features, BERT_DEFAULTS | {"pad_token_id": 1}),
}
FAMILY_NAMES = "DINOv2, ViT, ResNet, BERT, MPNet, RoBERTa and XLM-RoBERTa"
PATCHES = Family(patch_features, {}, batch_size=32)
PATCHES_IMAGE_SIDE = 32

SUPPORTED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "auto_map": (),  # It names the model's own code.
    "pruned_heads": (),
    "is_decoder": (False,),
    "is_causal": (False,),
    "add_cross_attention": (False,),
    "position_embedding_type": ("absolute",),
    "use_swiglu_ffn": (False,),
    "num_channels": (3,),
    "global_pool": ("avg",),
}
TIMM_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}
# These arguments of timm's ResNet either show in the weights' shapes, or act only on the head or in training.
TIMM_FREE_ARGUMENTS = {
    "layers",
    "channels",
    "base_width",
    "block_reduce_first",
    "num_classes",
    "zero_init_last",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
}
TIMM_DEFAULT_ARGUMENTS = {
    "in_chans": 3,
    "output_stride": 32,
    "global_pool": "avg",
    "cardinality": 1,
    "stem_width": 64,
    "stem_type": "",
    "replace_stem_pool": False,
    "down_kernel_size": 1,
    "avg_down": False,
    "act_layer": "relu",
}

WEIGHT_RENAMES = {
    r"^(vit|dinov2|resnet|bert|roberta|mpnet)\.": "",  # A model with a head has its body under this prefix.
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    # MPNet has BERT's layers under other names.
    r"attention\.attn\.q\.": "attention.self.query.",
    r"attention\.attn\.k\.": "attention.self.key.",
    r"attention\.attn\.v\.": "attention.self.value.",
    r"attention\.attn\.o\.": "attention.output.dense.",
    r"attention\.LayerNorm\.": "attention.output.LayerNorm.",
}
QKV_BIASES = ("query.bias", "key.bias", "value.bias")
STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    """A network that turns images or texts into features.

    Attributes:
        weights: the arrays, by their published names. `patches` has none until its filters are drawn.
        config: the model's configuration, as JSON.
        preprocessing: an `ImageProcessor` for images, or a `TextProcessor` for texts.
        revision: the model's revision on Hugging Face.
        checksum: the checksum of all its files.
        precision: the type of its matrix products.
        rank: the rank of its adapters. With 0, it is frozen.
    """

    weights: Weights
    config: str = dataclasses.field(metadata=STATIC)
    preprocessing: Any = dataclasses.field(metadata=STATIC)
    revision: str = dataclasses.field(default="", metadata=STATIC)
    checksum: str = dataclasses.field(default="", metadata=STATIC)
    precision: str = dataclasses.field(default="float32", metadata=STATIC)
    rank: int = dataclasses.field(default=0, metadata=STATIC)

    @property
    def reads_text(self) -> bool:
        return isinstance(self.preprocessing, TextProcessor)

    @property
    def batch_size(self) -> int:
        """The size to which batches are padded, so that an example's features do not depend on its neighbours."""
        return self._family.batch_size

    @cached_property
    def width(self) -> int:
        """The number of features."""
        example = jax.ShapeDtypeStruct((1, *self.preprocessing.shape), jnp.int32)
        standardised = jax.eval_shape(self.preprocessing.standardised, example)
        return jax.eval_shape(self.forward, self.weights, standardised).size

    @jax.jit
    def features(self, inputs: jax.Array) -> jax.Array:
        """Return the features, `[examples, features]`, of inputs that `preprocessing` has fitted."""
        return self.forward(self.weights, self.preprocessing.standardised(inputs))

    def forward(self, weights: Weights, standardised: jax.Array) -> jax.Array:
        """Run the network with these weights, which may include adapters."""
        return self._family.forward(json.loads(self.config), EncoderLayers(weights, self.precision), standardised)

    def with_filters(self, weights: Weights) -> "Backbone":
        """Return the `patches` backbone with these filters, and with their checksum."""
        content = b"".join(np.asarray(weights[name], "<f4").tobytes() for name in sorted(weights))
        return dataclasses.replace(self, weights=weights, checksum=hashlib.sha256(content).hexdigest())

    @property
    def _family(self) -> Family:
        model_type = json.loads(self.config)["model_type"]
        return PATCHES if model_type == "patches" else FAMILIES[model_type]


def load_backbone(name: str, crop: bool, stored: tuple[str, ...] = (), size: int = 0) -> Backbone:
    """Load a backbone.

    Args:
        name: a folder, an id on Hugging Face, or `patches`.
        crop: whether images are cropped as the model's files say, or resized whole.
        stored: the revision and the checksum that a run began with.
        size: the side of an image, or the length at which texts are cut. With 0, the model's files decide.
    """
    if name.lower() == "patches":
        return _patches_without_filters(crop, size)
    revision, checksum = stored or ("", "")
    with reading_model(name):
        backbone = _read_backbone(open_model(name, revision), crop, checksum, size)
        _ = backbone.width  # Tracing finds any weight that is missing.
    return backbone


def transformer_width(name: str) -> int | None:
    """Return the hidden size from the configuration alone, or None. `load_backbone` says what is wrong with a model."""
    if name.lower() != "patches":
        with suppress(*MALFORMED_FILE_ERRORS):
            return int(_read_config(open_model(name))["hidden_size"])
    return None


def _patches_without_filters(crop: bool, size: int) -> Backbone:
    preprocessing = ImageProcessor(
        size=(PATCHES_IMAGE_SIDE, PATCHES_IMAGE_SIDE),
        short_side=PATCHES_IMAGE_SIDE if crop else 0,
        filter="bicubic",
        mean=(0,),
        deviation=(1 / 255,),  # The filters take pixels on a scale of 0 to 255.
        rounds=False,
    )
    return Backbone({}, json.dumps({"model_type": "patches"}), preprocessing.resized(size))


def _read_backbone(model: ModelFolder, crop: bool, stored_checksum: str, size: int) -> Backbone:
    """Read the small files first, so that an unsupported model is refused before its weights are downloaded."""
    config = _read_config(model)
    reads_text = FAMILIES[config["model_type"]].forward is bert_features
    preprocessing: ImageProcessor | TextProcessor
    dense_files: dict[str, str] = {}
    if reads_text:
        preprocessing, readout, dense_files = read_text_setup(model, config, size)
        config["readout"] = readout
    else:
        preprocessing = read_image_processor(model, config, crop).resized(size)

    paths = weight_files(model, config)
    dense_paths = {prefix: model.path(file) for prefix, file in dense_files.items()}
    checksum = checksum_of(model, [*paths, *dense_paths.values()], stored_checksum)
    weights = _read_weights(paths)
    for prefix, path in dense_paths.items():
        weights |= _read_weights([path], prefix)

    if reads_text:
        weights = with_kernels(weights)
    elif not config.get("qkv_bias", True):
        weights = {name: weight for name, weight in weights.items() if not name.endswith(QKV_BIASES)}
    return Backbone(weights, json.dumps(config), preprocessing, model.revision, checksum)


def _read_weights(paths: Sequence[Path], prefix: str = "") -> dict[str, jax.Array]:
    with open_tensors(paths, WEIGHT_RENAMES) as tensors:
        weights = {prefix + name: tensors.read(name).astype(np.float32, copy=False) for name in tensors.names}
    return jax.device_put(weights)


def _read_config(model: ModelFolder) -> dict[str, Any]:
    """Return config.json with its defaults filled in, or refuse a model that the forward passes would get wrong."""
    config = model.read(CONFIG)
    kind = config.get("model_type") or config.get("architecture")
    if kind in TIMM_DEPTHS:
        config = config | {"model_type": "resnet", "depths": _timm_depths(config)}
    elif kind not in FAMILIES:
        raise InputError(f"the backbone's architecture is '{kind}', and cl_jax has the usual {FAMILY_NAMES}")

    defaults = FAMILIES[config["model_type"]].defaults
    check_options(CONFIG, config, SUPPORTED_OPTIONS | {"hidden_act": (defaults["hidden_act"],)})
    for option in ("image_size", "patch_size"):
        sides = config.get(option)
        if isinstance(sides, list) and len(set(sides)) > 1:
            raise unsupported(CONFIG, option, sides)
    if model.is_known_to_have("adapter_config.json"):
        raise InputError("the backbone has an adapter_config.json: merge that PEFT adapter into its weights first")
    return with_defaults(config, defaults)


def _timm_depths(config: Mapping[str, Any]) -> list[int]:
    """Return the number of blocks in each stage of one of timm's ResNets, or refuse its other arguments."""
    arguments = config.get("model_args") or {}
    for name, value in arguments.items():
        if name not in TIMM_FREE_ARGUMENTS and value not in (None, TIMM_DEFAULT_ARGUMENTS.get(name)):
            raise unsupported(CONFIG, f"model_args.{name}", value)
    return arguments.get("layers") or TIMM_DEPTHS[config["architecture"]]


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A backbone as a model whose only parameters are low-rank adapters.

    The published weights are its statistics: no method trains or anchors those, and no step has them compiled in.
    """

    backbone: Backbone

    runs_in_loops = False  # A step takes long enough to be a dispatch of its own.

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        published = without_kernels(self.backbone.weights)
        return new_encoder_adapters(key, published, self.backbone.rank), published

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        return self.backbone.forward(stats | params, inputs), stats
