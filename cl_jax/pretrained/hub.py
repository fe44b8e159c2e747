"""A published model's files: finding them, checking their options, reading the weights, and recognising them again."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cl_jax.data.readers.benchmarks import http_status
from cl_jax.errors import InputError
from cl_jax.storage.files import machine_fault
from cl_jax.storage.migrations.model_checksum import first_checksum_parts

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

EXTRA_PACKAGES = ("huggingface_hub", "safetensors", "tokenizers")
MALFORMED_FILE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
INTEGER_BUFFERS = ("position_ids", "token_type_ids", "num_batches_tracked")  # No forward pass uses these.
REFUSALS = {
    401: "there is no such public model. If it is gated or private, log in with `hf auth login`",
    403: "access is denied. Check the name, accept the model's terms, and see that your token and any proxy allow it",
    429: "it has had too many requests. Wait a few minutes, or log in with `hf auth login`",
}


class Unreachable(InputError):
    """Raised when neither Hugging Face nor its cache has a file, or can say that the model has no such file."""


class ModelFolder:
    """A model's files on disk.

    Attributes:
        documents: the JSON files that have been read, by name. The checksum covers exactly these.
        unverified: the error to show if the model turns out incomplete, because a file was taken as absent without
            proof.
    """

    revision = ""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.documents: dict[str, Any] = {}
        self.unverified: Unreachable | None = None

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def is_known_to_have(self, file: str) -> bool:
        """Return whether the model has a file that hardly any model has. In doubt, the answer is no."""
        return self.has(file)

    def path(self, file: str) -> Path:
        """Return the path of a file that the model must have."""
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise InputError(f"the backbone {self.name} names the file {file}, which is outside its folder")
        if not self.has(file):
            raise self.unverified or InputError(f"the backbone {self.name} lacks the file {file}")
        return self.folder / file

    def read(self, file: str) -> Any:
        """Return the content of a JSON file."""
        if file not in self.documents:
            try:
                self.documents[file] = json.loads(self.path(file).read_bytes())
            except (json.JSONDecodeError, UnicodeError) as error:
                raise ValueError(f"{file}: {error}") from error
        return self.documents[file]

    def read_optional(self, file: str) -> Any:
        """Return the content of a JSON file, or an empty dictionary if the model has no such file."""
        return self.read(file) if self.has(file) else {}

    def safetensors_files(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.safetensors"))


class HubModel(ModelFolder):
    """One revision of a model on Hugging Face. Each file is downloaded when it is first needed.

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
        cached = try_to_load_from_cache(self.name, file, revision=self.revision)
        if cached is not None:
            return isinstance(cached, str)
        if self._listing is not None:
            return file in self._listing
        error = self._unreachable(f"the cache has no {file}, and Hugging Face does not answer", self._listing_error)
        if not self._has_checksum:
            raise error
        self.unverified = self.unverified or error
        return False

    def is_known_to_have(self, file: str) -> bool:
        return super().has(file) or file in (self._listing or ())

    def path(self, file: str) -> Path:
        super().path(file)  # This refuses a file that the model lacks.
        return self._download(file)

    @cached_property
    def _listing(self) -> set[str] | None:
        """The names of all files, or None if they are unknown. A snapshot download keeps them in the cache."""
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
            first_line = str(error).strip().partition("\n")[0]
            raise self._unreachable(f"{file}: {first_line}", error) from error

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
    """Open the folder of that name, or else the model with that id on Hugging Face."""
    folder = Path(name).expanduser()
    if folder.is_dir():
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


@contextmanager
def reading_model(name: str) -> Iterator[None]:
    """Turn whatever a model's malformed files raise within this block into one `InputError`."""
    if not all(find_spec(package) for package in EXTRA_PACKAGES):
        raise InputError("--backbone needs cl_jax's extra: pip install '.[backbones]'")
    from safetensors import SafetensorError

    try:
        yield
    except InputError:
        raise
    except Exception as error:
        is_from_tokenizers = type(error) is Exception  # That library has no kind of error of its own.
        if not is_from_tokenizers and not isinstance(error, (*MALFORMED_FILE_ERRORS, SafetensorError)):
            raise
        if fault := machine_fault(error):
            raise InputError(f"cannot read the backbone {name}: {fault}") from error
        raise InputError(f"the backbone {name} is damaged or incomplete ({type(error).__name__}: {error})") from error


def unsupported(file: str, option: str, value: Any, supported: Collection[Any] = ()) -> InputError:
    """Return the error for an option whose value cl_jax would get wrong."""
    message = f"the backbone's {file} sets {option} to {json.dumps(value)}, which cl_jax does not support"
    if any(supported):
        message += f" (it supports {', '.join(map(json.dumps, supported))})"
    return InputError(message)


def check_options(file: str, options: Mapping[str, Any], supported: Mapping[str, Collection[Any]]) -> None:
    """Refuse the first option whose value is not supported. One that is left out, null or empty always passes."""
    for option, values in supported.items():
        if options.get(option) not in (None, {}, [], *values):
            raise unsupported(file, option, options[option], values)


def with_defaults(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the options that are left out or null."""
    given = {option: value for option, value in options.items() if value is not None}
    return {**defaults, **given}


def weight_files(model: ModelFolder, config: Mapping[str, Any]) -> list[Path]:
    """Return the files that transformers would read, or all that a folder has if none has a standard name."""
    chosen = config.get("transformers_weights") or next(filter(model.has, (WEIGHTS, WEIGHTS_INDEX)), "")
    if chosen.endswith(".index.json"):
        shards = set(model.read(chosen)["weight_map"].values())
        return [model.path(shard) for shard in sorted(shards)]
    if chosen:
        return [model.path(chosen)]
    if files := model.safetensors_files():
        return files
    raise model.unverified or InputError(
        f"the backbone {model.name} has no .safetensors file; other weights could run code"
    )


class StoredTensors:
    """The tensors of open .safetensors files. Each is read only when it is asked for.

    `renames` maps regular expressions to their replacements, and gives a tensor the name that a forward pass uses.
    """

    def __init__(self, files: Sequence[Any], renames: Mapping[str, str]) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        for file in files:
            for key in file.keys():  # noqa: SIM118, since the file cannot be iterated
                name = key
                for pattern, replacement in renames.items():
                    name = re.sub(pattern, replacement, name)
                if name in self._places:
                    raise InputError(f"the backbone has {key} twice: keep only one set of .safetensors files")
                self._places[name] = (file, key)

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Return a tensor in the type in which it is stored. If a `shape` is given, the tensor must have it."""
        if name not in self._places:
            raise InputError(f"the backbone's weights lack {name}")
        file, key = self._places[name]
        dtype = file.get_slice(key).get_dtype()
        if dtype not in FLOAT_TYPES and not key.endswith(INTEGER_BUFFERS):
            raise InputError(f"the backbone stores {key} as {dtype}, and cl_jax does not support quantized weights")
        tensor = file.get_tensor(key)
        if shape is not None and tensor.shape != shape:
            raise InputError(f"the backbone's {key} does not have the shape that its config.json gives")
        return tensor


@contextmanager
def open_tensors(paths: Sequence[Path], renames: Mapping[str, str]) -> Iterator[StoredTensors]:
    from safetensors import safe_open

    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "numpy")) for path in paths]
        yield StoredTensors(files, renames)


def checksum_of(model: ModelFolder, weight_files: Sequence[Path], stored: str) -> str:
    """Return the checksum of the files that were read. If a run has `stored` one, check it and return that."""

    @cache
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def checksum(documents: Any, files: Sequence[Path]) -> str:
        content = json.dumps(documents, sort_keys=True).encode() + b"".join(map(digest, files))
        return hashlib.sha256(content).hexdigest()

    current = checksum(model.documents, weight_files)
    if stored in ("", current):
        return current
    if stored == checksum(*first_checksum_parts(model)):
        return stored
    raise model.unverified or InputError(
        f"the files of the backbone {model.name} differ from those that the run began with"
    )
