"""A backbone is a pretrained network from Hugging Face or a folder, or else filters drawn from the data."""

import dataclasses
import hashlib
import json
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.errors import InputError
from cl_jax.pretrained import bert, patches, resnet
from cl_jax.pretrained.architectures import forward_pass, read_config
from cl_jax.pretrained.hub import ModelFolder, checksum_of, open_model, read_weights, weight_files
from cl_jax.pretrained.images import Preprocessing, read_preprocessing
from cl_jax.pretrained.layers import Layers, Weights, with_kernels
from cl_jax.pretrained.texts import Tokeniser, read_text_setup
from cl_jax.storage.files import machine_fault

EXTRA = ("huggingface_hub", "safetensors", "tokenizers")
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)  # Malformed files raise these.
QKV_BIASES = ("query.bias", "key.bias", "value.bias")
PATCHES_SIDE = 32
STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    """A backbone turns images or texts into features.

    Attributes:
        weights: the arrays, by their published names. `patches` has none until its filters are drawn.
        config: the model's configuration, as JSON.
        preprocessing: a `Preprocessing` for images, or a `Tokeniser` for texts.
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
        return isinstance(self.preprocessing, Tokeniser)

    @property
    def batch_size(self) -> int:
        """Batches are padded to this, so that an example's features do not depend on its neighbours."""
        return 32 if forward_pass(json.loads(self.config)) in (resnet.pooled, patches.pooled_responses) else 8

    @cached_property
    def width(self) -> int:
        blank = jax.ShapeDtypeStruct((1, *self.preprocessing.shape), jnp.int32)
        return jax.eval_shape(self.forward, self.weights, jax.eval_shape(self.preprocessing.standardised, blank)).size

    @jax.jit
    def features(self, inputs: jax.Array) -> jax.Array:
        """Return the features, `[examples, features]`, of inputs that `preprocessing` has fitted."""
        return self.forward(self.weights, self.preprocessing.standardised(inputs))

    def forward(self, weights: Weights, standardised: jax.Array) -> jax.Array:
        config = json.loads(self.config)
        return forward_pass(config)(config, Layers(weights, self.precision), standardised)

    def with_filters(self, weights: Weights) -> "Backbone":
        content = b"".join(np.asarray(weights[name], "<f4").tobytes() for name in sorted(weights))
        return dataclasses.replace(self, weights=weights, checksum=hashlib.sha256(content).hexdigest())


def load_backbone(name: str, crop: bool, stored: tuple[str, ...] = (), size: int = 0) -> Backbone:
    """Load a backbone by its id or folder.

    `stored` is the revision and the checksum that a run began with. `size`, unless it is 0, replaces the side of an
    image or the length at which texts are cut.
    """
    if name.lower() == "patches":
        preprocessing = Preprocessing((PATCHES_SIDE,) * 2, PATCHES_SIDE * crop, "bicubic", (0,), (1 / 255,), False)
        return Backbone({}, json.dumps({"model_type": "patches"}), preprocessing.resized(size))
    if not all(map(find_spec, EXTRA)):
        raise InputError("--backbone needs cl_jax's extra: pip install '.[backbones]'")
    from safetensors import SafetensorError

    revision, checksum = stored or ("", "")
    try:
        backbone = _pretrained(open_model(name, revision), crop, checksum, size)
        _ = backbone.width  # Tracing finds any weight that is missing.
    except InputError:
        raise
    except (*DAMAGE, SafetensorError) as error:
        if fault := machine_fault(error):
            raise InputError(f"cannot read the backbone {name}: {fault}") from error
        raise InputError(f"the backbone {name} is damaged or incomplete ({type(error).__name__}: {error})") from error
    return backbone


def transformer_width(name: str) -> int | None:
    """Return the hidden size from the configuration alone, or None. `load_backbone` says what is wrong with a model."""
    if name.lower() != "patches":
        with suppress(*DAMAGE):
            return int(read_config(open_model(name))["hidden_size"])
    return None


def _pretrained(model: ModelFolder, crop: bool, stored_checksum: str, size: int) -> Backbone:
    """Read the small files first, so that an unsupported model is refused before its weights are downloaded."""
    config = read_config(model)
    preprocessing: Preprocessing | Tokeniser
    if forward_pass(config) is bert.sentence:
        preprocessing, config["readout"], dense_files = read_text_setup(model, config, size)
    else:
        preprocessing, dense_files = read_preprocessing(model, config, crop).resized(size), {}
    files, dense = weight_files(model, config), {prefix: model.path(file) for prefix, file in dense_files.items()}
    checksum = checksum_of(model, [*files, *dense.values()], stored_checksum)
    weights = read_weights(files)
    for prefix, path in dense.items():
        weights |= read_weights([path], prefix)
    if isinstance(preprocessing, Tokeniser):
        weights = with_kernels(weights)
    elif not config.get("qkv_bias", True):
        weights = {name: array for name, array in weights.items() if not name.endswith(QKV_BIASES)}
    return Backbone(weights, json.dumps(config), preprocessing, model.revision, checksum)
