"""The checksum by which a stored run recognises its backbone's files."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from cl_jax.backbones.hub import CONFIG, ModelFolder
from cl_jax.backbones.weights import all_weight_files
from cl_jax.errors import InputError

# Runs of version 0.1.0 store a checksum of config.json, of these files, and of every .safetensors file.
FIRST_TEXT_FILES = ("tokenizer.json", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
FIRST_IMAGE_FILES = ("preprocessor_config.json",)


def checksum_of(model: ModelFolder, weight_files: Sequence[Path], stored: str) -> str:
    """Return the checksum of the files that were read. If a run has stored one, check it and return that."""

    @cache
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def checksum(documents: Any, files: Sequence[Path]) -> str:
        return hashlib.sha256(json.dumps(documents, sort_keys=True).encode() + b"".join(map(digest, files))).hexdigest()

    current = checksum(model.documents, weight_files)
    if stored in ("", current):
        return current
    if stored == checksum(_first_documents(model), all_weight_files(model)):
        return stored
    raise model.unverified or InputError(
        f"the files of the backbone {model.name} differ from those that the run began with"
    )


def _first_documents(model: ModelFolder) -> list[Any]:
    config = model.read(CONFIG)
    files = FIRST_TEXT_FILES if "tokenizer.json" in model.documents else FIRST_IMAGE_FILES
    return [config, {file: model.read(file) for file in files if "pretrained_cfg" not in config and model.has(file)}]
