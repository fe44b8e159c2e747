"""Arrays from NumPy's files, and from sources with a length and an index, such as Grain's."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from cl_jax.data.readers.images import as_array
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.storage.disk import CHUNK_VALUES, DiskArray, Rows, gathered

KEYS = ("x_train", "y_train", "x_test", "y_test")
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
DAMAGE = (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    size: int
    start: int | None  # The values begin here in the member. It is None unless they are row-major and uncompressed.


def read_npz(path: Path, limits: Limits, wanted: tuple[str, ...] = KEYS) -> dict[str, Rows]:
    """Return the wanted arrays, under lower-case names. Large inputs that are not compressed stay on disk."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members(path, archive, wanted)
            headers = {key: _header(archive, member) for key, member in members.items()}
            if pickled := [key for key, header in headers.items() if header.dtype.hasobject]:
                raise InputError(
                    f"{path}: {pickled[0]} holds pickled objects, which are never loaded because they can run code. "
                    "Save numbers or text instead: labels with .astype(str), a sparse matrix with .toarray()"
                )
            large = sum(header.size for header in headers.values()) > limits.resident_gb * 1e9
            left = {key for key, header in headers.items() if large and header.start and key.startswith("x_")}
            size = sum(header.size for key, header in headers.items() if key not in left)
            limits.check(str(path), max(math.prod(header.shape[:1]) for header in headers.values()), size)
            return {
                key: _in_place(path, archive, member, headers[key])
                if key in left
                else npy.read_array(archive.open(member), allow_pickle=False)
                for key, member in members.items()
            }
    except InputError:
        raise
    except DAMAGE as error:
        if path.suffix.lower() in ARCHIVES:
            raise InputError(f"{path} is an archive: unpack it, and give the folder") from error
        if path.suffix.lower() not in (".npz", ""):
            raise InputError(
                f"{path} is a {path.suffix} file; give an .npz with {', '.join(wanted)}, a table, or a folder"
            ) from error
        raise InputError(f"{path} is truncated, or is not an .npz file ({error})") from error


def open_npy(path: Path) -> np.ndarray:
    """Map the file into memory, so that nothing is read yet. Pickles are refused."""
    try:
        return npy.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is truncated, holds pickled objects, or is not an .npy file ({error})") from error


def npy_folder(folder: Path) -> dict[str, np.ndarray]:
    """Open the folder's arrays, or return none unless it holds `x_train.npy`."""
    files = {path.stem.lower(): path for path in folder.glob("*.[nN][pP][yY]") if path.stem.lower() in KEYS}
    return {key: open_npy(path) for key, path in files.items() if "x_train" in files}


def _members(path: Path, archive: zipfile.ZipFile, wanted: tuple[str, ...]) -> dict[str, str]:
    present = [(member.removesuffix(".npy").lower(), member) for member in archive.namelist()]
    members = {key: member for key, member in present if key in wanted}
    if not members and not any(member.endswith(".npy") for _, member in present):
        raise InputError(f"{path} is an archive: unpack it, and give the folder")
    if not members and {"format", "shape", "data"} <= dict(present).keys():
        raise InputError(f"{path} holds a SciPy sparse matrix: save its .toarray() as {wanted[0]} with np.savez")
    if not members or len(members) < sum(key in wanted for key, _ in present):
        found = ", ".join(member.removesuffix(".npy") for _, member in present[:8])
        raise InputError(f"{path} holds {found or 'nothing'}; expected {', '.join(wanted)}")
    return members


def _header(archive: zipfile.ZipFile, member: str) -> _Header:
    with archive.open(member) as file:
        read: Any = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(file)
        info, size = archive.getinfo(member), math.prod(shape) * dtype.itemsize
        plain = info.compress_type == zipfile.ZIP_STORED and not by_column and info.file_size == file.tell() + size
        return _Header(shape, dtype, size, file.tell() if plain and shape and size else None)


def _in_place(path: Path, archive: zipfile.ZipFile, member: str, header: _Header) -> DiskArray:
    with archive.open(member) as content:
        while content.read(2**24):  # Reading to the end verifies the checksum.
            pass
    with path.open("rb") as file:  # A zip's local header has 30 bytes, then a name and an extra field.
        file.seek((start := archive.getinfo(member).header_offset) + 26)
        start += 30 + sum(struct.unpack("<HH", file.read(4)))
    return DiskArray.of(path, start + (header.start or 0), header.shape, header.dtype)


INPUT_KEYS, TARGET_KEYS = ("x", "image", "inputs", "input", "features"), ("y", "label", "labels", "targets", "target")


def is_records(value: Any) -> bool:
    indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return indexed and not isinstance(value, str | bytes | Mapping | list | tuple) and not hasattr(value, "shape")


def as_arrays(name: str, given: Mapping[str, Any], limits: Limits) -> Mapping[str, Any]:
    """The entries `train` and `test`, if they are such sources, become `x_train`, `y_train`, `x_test` and `y_test`."""
    arrays = dict(given)
    for key, records in given.items():
        if (split := key.lower()) in ("train", "test"):
            arrays[f"x_{split}"], arrays[f"y_{split}"] = _read(f"{name}: {split}", records, limits)
    return arrays


def _read(name: str, records: Any, limits: Limits) -> tuple[Any, np.ndarray]:
    if not (count := len(records)):
        raise InputError(f"{name} is empty")
    first, targets = _example(name, records[0])[0], list[Any]()
    on_disk, step = limits.stays_on_disk(name, count, count * first.nbytes), CHUNK_VALUES // first.size + 1

    def parts() -> Iterator[np.ndarray]:
        targets.clear()
        for start in range(0, count, step):
            inputs, own = zip(
                *(_example(name, records[row]) for row in range(start, min(start + step, count))), strict=True
            )
            if other := {x.shape for x in inputs} - {first.shape}:
                raise InputError(f"{name} has examples of the shapes {first.shape} and {other.pop()}: map them to one")
            targets.append(np.array(own))
            yield np.stack(inputs)

    return gathered(name, parts, count, on_disk), np.concatenate(targets)


def _example(name: str, record: Any) -> tuple[np.ndarray, Any]:
    if isinstance(record, Mapping):
        record = [next((record[key] for key in keys if key in record), None) for keys in (INPUT_KEYS, TARGET_KEYS)]
    if not isinstance(record, tuple | list) or len(record) != 2 or any(part is None for part in record):
        raise InputError(f"{name} must hold pairs (x, y), or mappings with the keys image and label, or x and y")
    return as_array(record[0]), record[1]
