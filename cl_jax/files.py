"""Writing files whole or not at all, and reading them with their checksum and through their migrations."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from cl_jax.errors import InputError

Content = dict[str, Any]
# Each kind of file has its own list. The first step turns format 1 into 2, so n steps make today's format n + 1.
Migrations = Sequence[Callable[[Content, Path], Content]]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sealed(content: Content, migrations: Migrations = ()) -> Content:
    """Return the content as JSON gives it back, with its format and checksum."""
    content = json.loads(json.dumps({"format": len(migrations) + 1} | content, allow_nan=False))
    return content | {"checksum": _checksum(content)}


def write_json(path: Path, content: Content, migrations: Migrations = ()) -> None:
    with replacing(path) as file:
        file.write(json.dumps(sealed(content, migrations)).encode() + b"\n")


def read_json(path: Path, migrations: Migrations = ()) -> Content:
    """Return the file's content in today's format, once its checksum has proved right."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        check_format(version, len(migrations) + 1, path)
        # The first release wrote no checksums.
        if (version > 1 or "checksum" in content) and content["checksum"] != _checksum(content):
            raise ValueError("its checksum is wrong")
        for migrate in migrations[version - 1 :]:
            content = migrate(content, path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a cl_jax file ({error})") from error
    return content


def cache_folder() -> Path:
    """Return the folder of downloads, joint references and compiled code. Deleting it is always safe."""
    return Path(os.environ.get("CL_JAX_CACHE") or platformdirs.user_cache_dir("cl_jax"))


def check_format(version: Any, newest: int, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is damaged, or is not a cl_jax file (its format is {version!r})")
    if version > newest:
        raise NewerFormat(f"{path} has format {version}, but this cl_jax reads up to format {newest}: upgrade cl_jax")


class NewerFormat(InputError):
    """A later release wrote the file. It is not damaged, so nothing may fall back from it or overwrite it."""


def _checksum(content: Content) -> str:
    """The checksum covers only the values, so that a tool may indent the file or change its line ends."""
    values = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
