"""A pretrained network, from a Hugging Face id or a folder of safetensors; or filters drawn from the data."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.backbones import bert, patches, resnet, transformer
from cl_jax.backbones.hub import fetched
from cl_jax.backbones.layers import Layers, Weights
from cl_jax.backbones.preprocessing import Preprocessing
from cl_jax.backbones.tokeniser import Tokeniser
from cl_jax.errors import InputError

CONFIG, PROCESSOR, TOKENIZER, WEIGHTS = "config.json", "preprocessor_config.json", "tokenizer.json", "model.safetensors"
FAMILIES = "DINOv2, ViT, ResNet and BERT"
PATCHES_SIDE = 32
STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    weights: Weights  # of `patches`, none until they are drawn
    config: str = dataclasses.field(metadata=STATIC)  # JSON
    preprocessing: Any = dataclasses.field(metadata=STATIC)  # a `Preprocessing` or a `Tokeniser`
    revision: str = dataclasses.field(default="", metadata=STATIC)  # on Hugging Face
    checksum: str = dataclasses.field(default="", metadata=STATIC)  # of all its files
    precision: str = dataclasses.field(default="float32", metadata=STATIC)
    rank: int = dataclasses.field(default=0, metadata=STATIC)  # of its adapters; with 0 it is frozen

    @property
    def reads_text(self) -> bool:
        return isinstance(self.preprocessing, Tokeniser)

    @property
    def batch_size(self) -> int:
        """Batches are always full, so that no example's features depend on how many came with it."""
        return 32 if _architecture(json.loads(self.config)) in (resnet.pooled, patches.pooled_responses) else 8

    @cached_property
    def width(self) -> int:
        blank = jax.ShapeDtypeStruct((1, *self.preprocessing.shape), jnp.int32)
        return jax.eval_shape(self.forward, self.weights, jax.eval_shape(self.preprocessing.standardised, blank)).size

    @jax.jit
    def features(self, inputs: jax.Array) -> jax.Array:
        """`[examples, features]`, of what `preprocessing` has fitted."""
        return self.forward(self.weights, self.preprocessing.standardised(inputs))

    def forward(self, weights: Weights, standardised: jax.Array) -> jax.Array:
        config = json.loads(self.config)
        return _architecture(config)(config, Layers(weights, self.precision), standardised)

    def with_filters(self, weights: Weights) -> "Backbone":
        content = b"".join(np.asarray(weights[name], "<f4").tobytes() for name in sorted(weights))
        return dataclasses.replace(self, weights=weights, checksum=hashlib.sha256(content).hexdigest())


def load_backbone(name: str, crop: bool, stored: tuple[str, ...] = (), size: int = 0) -> Backbone:
    """`stored` is the revision and the checksum that a run began with. `size` replaces the side, or the most tokens."""
    if name.lower() == "patches":
        preprocessing = Preprocessing((PATCHES_SIDE,) * 2, PATCHES_SIDE * crop, "bicubic", (0,), (1 / 255,), False)
        return Backbone({}, json.dumps({"model_type": "patches"}), preprocessing.resized(size))
    try:
        from safetensors import SafetensorError
        from safetensors.flax import load_file
    except ImportError as error:
        raise InputError("--backbone needs cl_jax's extra: pip install '.[backbones]'") from error
    try:
        folder, revision = fetched(name, stored[0] if stored else "", [CONFIG])
        config = json.loads((folder / CONFIG).read_bytes())
        of_text = _architecture(config) is bert.sentence  # before the weights are downloaded
        needed = [TOKENIZER] if of_text else [PROCESSOR] * ("pretrained_cfg" not in config)
        optional = [bert.MODULES, bert.POOLING, bert.LENGTH] * of_text
        folder, _ = fetched(name, revision, [WEIGHTS, *needed], optional)
        if not (files := sorted(folder.glob("[!.]*.safetensors"))):
            raise InputError(f"the backbone {name} has no .safetensors file; other weights could run code")
        present = [*needed, *(file for file in optional if (folder / file).exists())]
        about = {file: json.loads((folder / file).read_bytes()) for file in present}
        checksum = _checksum([config, about], files)
        if stored and checksum != stored[1]:
            raise InputError(f"the files of the backbone {name} differ from those that the run began with")
        weights = {_usual(key): x.astype(jnp.float32) for path in files for key, x in load_file(path).items()}
        if of_text:
            config |= bert.readout(about)
        preparing = (
            _tokeniser(config, about, size)
            if of_text
            else Preprocessing.of(config, about.get(PROCESSOR, {}), crop).resized(size)
        )
        backbone = Backbone(weights, json.dumps(config), preparing, revision, checksum)
        _ = backbone.width  # tracing finds any weight that is missing
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"the backbone {name} is damaged or incomplete ({type(error).__name__}: {error})") from error
    return backbone


def transformer_width(name: str) -> int | None:
    """From the configuration alone. `load_backbone` says what is wrong with one that cannot be read."""
    with suppress(OSError, ValueError, KeyError, TypeError, InputError):
        return int(json.loads((fetched(name, "", [CONFIG])[0] / CONFIG).read_bytes())["hidden_size"])
    return None


def _architecture(config: Mapping[str, Any]) -> Callable[[Mapping[str, Any], Layers, jax.Array], jax.Array]:
    kind, activation = config.get("model_type") or config.get("architecture"), config.get("hidden_act", "relu")
    positions = config.get("position_embedding_type", "absolute")
    variant = "SwiGLU" if config.get("use_swiglu_ffn") else activation if positions == "absolute" else positions
    family = "resnet" if re.fullmatch(r"resnet(18|34|50|101|152)", str(kind)) else kind
    known: dict[Any, Any] = {(name, "gelu"): transformer.class_token for name in transformer.NAMES}
    known |= {
        ("bert", "gelu"): bert.sentence,
        ("resnet", "relu"): resnet.pooled,
        ("patches", "relu"): patches.pooled_responses,
    }
    if (family, variant) not in known:
        detail = f" with {variant}" * any(family == name for name, _ in known)
        raise InputError(f"the backbone's architecture is '{kind}'{detail}, and cl_jax has the usual {FAMILIES}")
    return known[family, variant]


def _tokeniser(config: Mapping[str, Any], about: Mapping[str, Any], size: int) -> Tokeniser:
    own, most = about.get(bert.LENGTH, {}), config["max_position_embeddings"]
    if size > most:
        raise InputError(f"backbone.size is {size}, but this backbone takes at most {most} tokens")
    length = size or min(most, own.get("max_seq_length") or most)
    tokeniser = Tokeniser.of(about[TOKENIZER], length, own.get("do_lower_case", False))
    try:
        tokeniser.fitted("")
    except Exception as error:  # the library raises no kind of its own
        raise ValueError(f"{TOKENIZER}: {error}") from error
    return tokeniser


def _usual(key: str) -> str:
    """Without the prefix of a model that has a head, or the first BERT's names for layer norm."""
    key = re.sub(r"^(vit|dinov2|resnet|bert)\.", "", key)
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _checksum(configuration: Any, files: list[Path]) -> str:
    digest = hashlib.sha256(json.dumps(configuration, sort_keys=True).encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
