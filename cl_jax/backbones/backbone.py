"""A pretrained network, from a Hugging Face id or a folder of safetensors."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.backbones import resnet, transformer
from cl_jax.backbones.preprocessing import Preprocessing
from cl_jax.backbones.transformer import Weights
from cl_jax.errors import InputError

CONFIG, PROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
FAMILIES = "DINOv2, ViT and ResNet"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    weights: Weights
    config: str = dataclasses.field(metadata={"static": True})  # JSON
    preprocessing: Preprocessing = dataclasses.field(metadata={"static": True})
    revision: str = dataclasses.field(metadata={"static": True})  # empty for a folder
    checksum: str = dataclasses.field(metadata={"static": True})  # of all its files

    @jax.jit
    def features(self, images: jax.Array) -> jax.Array:
        """`[examples, features]`, of images on the scale of bytes that `preprocessing` has fitted."""
        config = json.loads(self.config)
        return _architecture(config)(config, self.weights, self.preprocessing.standardised(images))


def load_backbone(name: str, crop: bool, stored: tuple[str, ...] = ()) -> Backbone:
    """`stored` is the revision and the checksum that a run began with."""
    try:
        from safetensors import SafetensorError
        from safetensors.flax import load_file
    except ImportError as error:
        raise InputError("--backbone needs cl_jax's extra: pip install '.[backbones]'") from error
    try:
        folder, revision = _fetched(name, stored[0] if stored else "", CONFIG)
        config = json.loads((folder / CONFIG).read_bytes())
        _architecture(config)  # before the weights are downloaded
        folder, _ = _fetched(name, revision, WEIGHTS, *[PROCESSOR] * ("pretrained_cfg" not in config))
        if not (files := sorted(folder.glob("[!.]*.safetensors"))):
            raise InputError(f"the backbone {name} has no .safetensors file; other weights could run code")
        processor = {} if "pretrained_cfg" in config else json.loads((folder / PROCESSOR).read_bytes())
        digest = hashlib.sha256(json.dumps([config, processor], sort_keys=True).encode())
        for path in files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        if stored and digest.hexdigest() != stored[1]:
            raise InputError(f"the files of the backbone {name} differ from those that the run began with")
        published = {key: value for path in files for key, value in load_file(path).items()}
        weights = {re.sub(r"^(vit|dinov2|resnet)\.", "", key): x.astype(jnp.float32) for key, x in published.items()}
        preprocessing = Preprocessing.of(config, processor, crop)
        backbone = Backbone(weights, json.dumps(config), preprocessing, revision, digest.hexdigest())
        jax.eval_shape(Backbone.features, backbone, jax.ShapeDtypeStruct((1, *preprocessing.size, 3), jnp.uint8))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"the backbone {name} is damaged or incomplete ({type(error).__name__}: {error})") from error
    return backbone


def _architecture(config: Mapping[str, Any]) -> Callable[[Mapping[str, Any], Weights, jax.Array], jax.Array]:
    kind, activation = config.get("model_type") or config.get("architecture"), config.get("hidden_act", "relu")
    if kind in transformer.NAMES and activation == "gelu" and not config.get("use_swiglu_ffn"):
        return transformer.class_token
    if re.fullmatch(r"resnet(18|34|50|101|152)?", str(kind)) and activation == "relu":
        return resnet.pooled
    variant = f" with {'SwiGLU' if config.get('use_swiglu_ffn') else activation}" * (
        kind in (*transformer.NAMES, "resnet")
    )
    raise InputError(f"the backbone's architecture is '{kind}'{variant}, and cl_jax has the usual {FAMILIES}")


def _fetched(name: str, revision: str, *files: str) -> tuple[Path, str]:
    """The folder with those files, and its revision."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder, ""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InputError(f"the backbone {name} is neither a folder nor a Hugging Face id such as facebook/dinov2-small")
    try:
        from huggingface_hub import hf_hub_download

        for file in files:
            folder = Path(hf_hub_download(name, file, revision=revision or None)).parent
    except Exception as error:  # the client raises its own kinds, and those of its HTTP library
        raise InputError(
            f"cannot fetch the backbone {name} ({str(error).strip().partition(chr(10))[0]}). Download {CONFIG}, "
            f"{PROCESSOR} and {WEIGHTS} from its page on Hugging Face into a folder {name} here"
        ) from error
    return folder, folder.name
