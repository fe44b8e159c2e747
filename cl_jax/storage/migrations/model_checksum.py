"""The files that version 0.1.0 covered with a backbone's checksum, which its runs still store."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cl_jax.pretrained.hub import ModelFolder

TEXT_FILES = ("tokenizer.json", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
IMAGE_FILES = ("preprocessor_config.json",)


def first_checksum_parts(model: "ModelFolder") -> tuple[list[Any], list[Path]]:
    """Return the JSON documents and the weight files that version 0.1.0 hashed, whether or not it used them."""
    config = model.read("config.json")
    documents = {}
    if "pretrained_cfg" not in config:  # A model of timm has everything in its config.json.
        files = TEXT_FILES if "tokenizer.json" in model.documents else IMAGE_FILES
        documents = {file: model.read(file) for file in files if model.has(file)}
    return [config, documents], model.safetensors_files()
