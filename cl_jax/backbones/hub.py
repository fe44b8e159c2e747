"""Finding a backbone's files: in a folder, or on Hugging Face."""

import json
import re
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from cl_jax.errors import InputError
from cl_jax.storage.download import http_status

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
