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
INPUT_KEYS = ("x", "image", "inputs", "input", "features")  # A record may have its input under any of these.
TARGET_KEYS = ("y", "label", "labels", "targets", "target")
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
DAMAGE = (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)


class _Header(NamedTuple):
    """What the beginning of an archive's member says of its array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    size: int  # This counts bytes.
    start: int | None  # The values begin here in the member. It is None unless they are row-major and uncompressed.


def read_npz(path: Path, limits: Limits, wanted: tuple[str, ...] = KEYS) -> dict[str, Rows]:
    """Return the wanted arrays, under lower-case names. Large inputs that are not compressed stay on disk."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_members(path, archive, _members(path, archive, wanted), limits)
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
    if "x_train" not in files:
        return {}
    return {key: open_npy(path) for key, path in files.items()}


def is_records(value: Any) -> bool:
    """Return whether the value has a length and an index, but is no array, text or plain container."""
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    is_plain = isinstance(value, str | bytes | Mapping | list | tuple) or hasattr(value, "shape")
    return is_indexed and not is_plain


def as_arrays(name: str, given: Mapping[str, Any], limits: Limits) -> Mapping[str, Any]:
    """Read the records under `train` and `test`, if there are any, into `x_train`, `y_train`, `x_test` and `y_test`."""
    arrays = dict(given)
    for key, records in given.items():
        split = key.lower()
        if split in ("train", "test"):
            arrays[f"x_{split}"], arrays[f"y_{split}"] = _read_records(f"{name}: {split}", records, limits)
    return arrays


def _members(path: Path, archive: zipfile.ZipFile, wanted: tuple[str, ...]) -> dict[str, str]:
    """Return the archive's name for each wanted array that it has."""
    names = archive.namelist()
    keys = [name.removesuffix(".npy").lower() for name in names]
    members = {key: name for key, name in zip(keys, names, strict=True) if key in wanted}
    if not members and not any(name.endswith(".npy") for name in names):
        raise InputError(f"{path} is an archive: unpack it, and give the folder")
    if not members and {"format", "shape", "data"} <= set(keys):
        raise InputError(f"{path} holds a SciPy sparse matrix: save its .toarray() as {wanted[0]} with np.savez")
    has_duplicates = len(members) < sum(key in wanted for key in keys)
    if not members or has_duplicates:
        found = ", ".join(name.removesuffix(".npy") for name in names[:8])
        raise InputError(f"{path} holds {found or 'nothing'}; expected {', '.join(wanted)}")
    return members


def _read_members(path: Path, archive: zipfile.ZipFile, members: dict[str, str], limits: Limits) -> dict[str, Rows]:
    """Check all the headers, and only then read the arrays."""
    headers = {key: _header(archive, member) for key, member in members.items()}
    for key, header in headers.items():
        if header.dtype.hasobject:
            raise InputError(
                f"{path}: {key} holds pickled objects, which are never loaded because they can run code. "
                "Save numbers or text instead: labels with .astype(str), a sparse matrix with .toarray()"
            )
    is_large = sum(header.size for header in headers.values()) > limits.resident_gb * 1e9
    on_disk = {key for key, header in headers.items() if is_large and header.start and key.startswith("x_")}
    examples = max(math.prod(header.shape[:1]) for header in headers.values())
    limits.check(str(path), examples, sum(header.size for key, header in headers.items() if key not in on_disk))

    arrays: dict[str, Rows] = {}
    for key, member in members.items():
        if key in on_disk:
            arrays[key] = _in_place(path, archive, member, headers[key])
        else:
            arrays[key] = npy.read_array(archive.open(member), allow_pickle=False)
    return arrays


def _header(archive: zipfile.ZipFile, member: str) -> _Header:
    with archive.open(member) as file:
        read: Any = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_column_major, dtype = read(file)
        start = file.tell()
    size = math.prod(shape) * dtype.itemsize
    info = archive.getinfo(member)
    is_plain = info.compress_type == zipfile.ZIP_STORED and not is_column_major and info.file_size == start + size
    return _Header(shape, dtype, size, start if is_plain and shape and size else None)


def _in_place(path: Path, archive: zipfile.ZipFile, member: str, header: _Header) -> DiskArray:
    """Return an array that reads an uncompressed member where it lies in the archive."""
    with archive.open(member) as content:
        while content.read(2**24):  # Reading to the end verifies the checksum.
            pass
    # A zip's local header has 30 bytes. The last four give the lengths of the name and the extra field that follow.
    local_header = archive.getinfo(member).header_offset
    with path.open("rb") as file:
        file.seek(local_header + 26)
        name_length, extra_length = struct.unpack("<HH", file.read(4))
    member_start = local_header + 30 + name_length + extra_length
    return DiskArray.of(path, member_start + (header.start or 0), header.shape, header.dtype)


def _read_records(name: str, records: Any, limits: Limits) -> tuple[Rows, np.ndarray]:
    """Return the inputs and the targets of all the records."""
    count = len(records)
    if not count:
        raise InputError(f"{name} is empty")
    first, _ = _example(name, records[0])
    on_disk = limits.stays_on_disk(name, count, count * first.nbytes)
    step = CHUNK_VALUES // first.size + 1
    targets: list[np.ndarray] = []

    def parts() -> Iterator[np.ndarray]:
        targets.clear()  # The records are read again if a later one has a wider dtype.
        for start in range(0, count, step):
            examples = [_example(name, records[row]) for row in range(start, min(start + step, count))]
            for x, _ in examples:
                if x.shape != first.shape:
                    raise InputError(f"{name} has examples of the shapes {first.shape} and {x.shape}: map them to one")
            targets.append(np.array([y for _, y in examples]))
            yield np.stack([x for x, _ in examples])

    inputs = gathered(name, parts, count, on_disk)
    return inputs, np.concatenate(targets)


def _example(name: str, record: Any) -> tuple[np.ndarray, Any]:
    """Return a record's input and target."""
    if isinstance(record, Mapping):
        record = (_first_value(record, INPUT_KEYS), _first_value(record, TARGET_KEYS))
    if not isinstance(record, tuple | list) or len(record) != 2 or any(part is None for part in record):
        raise InputError(f"{name} must hold pairs (x, y), or mappings with the keys image and label, or x and y")
    return as_array(record[0]), record[1]


def _first_value(record: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if key in record), None)
