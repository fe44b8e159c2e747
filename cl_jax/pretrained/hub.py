"""A pretrained model's files: finding them, reading its weights, and recognising them again."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np

from cl_jax.data.readers.benchmarks import http_status
from cl_jax.errors import InputError

CONFIG = "config.json"
REFUSALS = {
    401: "there is no such public model. If it is gated or private, log in with `hf auth login`",
    403: "access is denied. Check the name, accept the model's terms, and see that your token and any proxy allow it",
    429: "it has had too many requests. Wait a few minutes, or log in with `hf auth login`",
}


class Unreachable(InputError):
    """Neither Hugging Face nor its cache has a file, or can say that the model has no such file."""


class ModelFolder:
    """It holds a model's files on disk, and remembers which JSON files were read, since the checksum covers them."""

    revision = ""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.documents: dict[str, Any] = {}
        self.unverified: Unreachable | None = None  # It is set if a file was taken as absent without proof.

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def lists(self, file: str) -> bool:
        """Return whether the model is known to have the file. This is for files that hardly any model has."""
        return self.has(file)

    def path(self, file: str) -> Path:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise InputError(f"the backbone {self.name} names the file {file}, which is outside its folder")
        if not self.has(file):
            raise self.unverified or InputError(f"the backbone {self.name} lacks the file {file}")
        return self.folder / file

    def read(self, file: str) -> Any:
        if file not in self.documents:
            try:
                self.documents[file] = json.loads(self.path(file).read_bytes())
            except (json.JSONDecodeError, UnicodeError) as error:
                raise ValueError(f"{file}: {error}") from error
        return self.documents[file]

    def read_optional(self, file: str) -> Any:
        """Return an empty dictionary if the model has no such file."""
        return self.read(file) if self.has(file) else {}


class HubModel(ModelFolder):
    """This is one revision of a model on Hugging Face. Each file is downloaded when it is first needed.

    A stored run gives its revision. It may do without the network, since its checksum shows if a file is missing.
    """

    def __init__(self, name: str, revision: str) -> None:
        self.name = name
        self.revision = revision
        self._has_checksum = bool(revision)
        self._listing_error: Exception | None = None
        super().__init__(name, self._download(CONFIG).parent)
        self.revision = self.folder.name

    def has(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        # The cache answers with a path, with a marker for a file that the hub said is absent, or with None.
        if (cached := try_to_load_from_cache(self.name, file, revision=self.revision)) is not None:
            return isinstance(cached, str)
        if self._listing is not None:
            return file in self._listing
        error = self._unreachable(f"the cache has no {file}, and Hugging Face does not answer", self._listing_error)
        if not self._has_checksum:
            raise error
        self.unverified = self.unverified or error
        return False

    def lists(self, file: str) -> bool:
        return super().has(file) or file in (self._listing or ())

    def path(self, file: str) -> Path:
        super().path(file)
        return self._download(file)

    @cached_property
    def _listing(self) -> set[str] | None:
        """Return the names of all files, or None if they are unknown. A snapshot download keeps them in the cache."""
        from huggingface_hub import get_cached_repo_tree, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        try:
            with disable_progress_bars():
                snapshot_download(self.name, revision=self.revision, allow_patterns=CONFIG)
            return {file.path for file in get_cached_repo_tree(self.name, revision=self.revision)}
        except Exception as error:  # The client raises its own kinds, and those of its HTTP library.
            self._listing_error = error
            return None

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision or None))
        except Exception as error:  # The client raises its own kinds, and those of its HTTP library.
            raise self._unreachable(f"{file}: " + str(error).strip().partition("\n")[0], error) from error

    def _unreachable(self, reason: str, error: Exception | None) -> Unreachable:
        """Return the error to show. The client blames the connection even when the hub has answered with a refusal."""
        status = http_status(error) or HTTPStatus.OK
        if status in REFUSALS:
            reason = f"Hugging Face answers {status}: {REFUSALS[status]}"
        elif status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            reason = f"Hugging Face answers {status}, a fault of its own"
        return Unreachable(
            f"the backbone {self.name} is neither a folder nor a model that can be fetched now ({reason}). To work "
            "without a network, download its .json files, those in subfolders too, and model.safetensors from its "
            f"page on Hugging Face into a folder {self.name} here"
        )


def open_model(name: str, revision: str = "") -> ModelFolder:
    """Open the folder of that name, or else the model with that id."""
    if (folder := Path(name).expanduser()).is_dir():
        return ModelFolder(name, folder)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise InputError(
            f"the backbone {name} is neither a folder nor a Hugging Face id such as facebook/dinov2-small, nor patches"
        )
    try:
        return HubModel(name, revision)
    except Unreachable:
        if "/" not in name:  # sentence-transformers names its own models without their owner.
            with suppress(Unreachable):
                return HubModel(f"sentence-transformers/{name}", revision)
        raise


def unsupported(file: str, option: str, value: Any, supported: Collection[Any] = ()) -> InputError:
    hint = f" (it supports {', '.join(map(json.dumps, supported))})" if any(supported) else ""
    return InputError(
        f"the backbone's {file} sets {option} to {json.dumps(value)}, which cl_jax does not support{hint}"
    )


def check_options(file: str, options: Mapping[str, Any], supported: Mapping[str, Collection[Any]]) -> None:
    """Refuse the first option whose value is not supported. One that is left out, null or empty always passes."""
    for option, values in supported.items():
        if options.get(option) not in (None, {}, [], *values):
            raise unsupported(file, option, options[option], values)


def with_defaults(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the options that are left out or null."""
    return {**defaults, **{option: value for option, value in options.items() if value is not None}}


WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("F64", "F32", "F16", "BF16")
COUNTERS = ("position_ids", "token_type_ids", "num_batches_tracked")  # These integer buffers are never used.
RENAMED = {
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


def weight_files(model: ModelFolder, config: Mapping[str, Any]) -> list[Path]:
    """Return the files that transformers would read, or all that a folder has if none has a standard name."""
    chosen = config.get("transformers_weights") or next(filter(model.has, (WEIGHTS, INDEX)), "")
    if chosen.endswith(".index.json"):
        return [model.path(file) for file in sorted(set(model.read(chosen)["weight_map"].values()))]
    if files := [model.path(chosen)] if chosen else all_weight_files(model):
        return files
    raise model.unverified or InputError(
        f"the backbone {model.name} has no .safetensors file; other weights could run code"
    )


def all_weight_files(model: ModelFolder) -> list[Path]:
    return sorted(model.folder.glob("[!.]*.safetensors"))


def read_weights(files: Sequence[Path], prefix: str = "") -> dict[str, jax.Array]:
    """Return the tensors in float32, under the names that the forward passes use."""
    from safetensors import safe_open

    weights = {}
    for path in files:
        with safe_open(path, "numpy") as file:
            for key in file.keys():  # noqa: SIM118, since the file cannot be iterated
                if (dtype := file.get_slice(key).get_dtype()) not in FLOATS and not key.endswith(COUNTERS):
                    raise InputError(
                        f"the backbone stores {key} as {dtype}, and cl_jax does not support quantized weights"
                    )
                if (name := prefix + _renamed(key)) in weights:
                    raise InputError(f"the backbone has {key} twice: keep only one set of .safetensors files")
                weights[name] = file.get_tensor(key).astype(np.float32, copy=False)
    return jax.device_put(weights)


def _renamed(key: str) -> str:
    for published, usual in RENAMED.items():
        key = re.sub(published, usual, key)
    return key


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
