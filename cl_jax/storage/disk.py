"""Examples that stay on disk, and are read by row. Mapped pages would count as the process's memory, so none are."""

import dataclasses
import io
import itertools
import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from cl_jax.errors import InputError, RunError
from cl_jax.storage.files import cache_folder, replacing

CHUNK_VALUES = 2**22
ALIGNMENT = 64  # XLA takes an array that is so aligned on a CPU without copying it.

Rows = Any  # This is a NumPy array or a DiskArray.

_reading = threading.Lock()  # A seek and its read must not be parted.


class _LazyArray:
    """As much of an array's interface as the readers use, for rows that are read when they are indexed."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        return self.read(rows.ravel()).reshape(*rows.shape, *self.shape[1:])

    def read(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class _File:
    """A file that stays open while any array reads it."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        weakref.finalize(self, raw.close)


@dataclasses.dataclass(frozen=True, eq=False)
class DiskArray(_LazyArray):
    """An array whose rows lie one after another in a file, from `offset` on."""

    file: _File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    chosen: np.ndarray | None = None  # It stands for these rows of the file, or by default for all.

    @classmethod
    def of(cls, path: Any, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> "DiskArray":
        return cls(_File(io.FileIO(path)), offset, shape, dtype)

    def file_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows of the file that these rows of the array stand for."""
        return rows if self.chosen is None else self.chosen[rows]

    def read(self, rows: np.ndarray, into: np.ndarray | None = None) -> np.ndarray:
        """Read the rows, `into` an array if one is given. Each run of neighbouring rows takes one read."""
        out = np.empty((len(rows), *self.shape[1:]), self.dtype) if into is None else into
        out_bytes = out.reshape(-1).view(np.uint8).data
        row_bytes = self.itemsize * math.prod(self.shape[1:])
        rows = self.file_rows(rows)
        run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        positions = self.offset + rows[run_starts].astype(np.int64) * row_bytes
        edges = (np.append(run_starts, len(rows)) * row_bytes).tolist()
        file = self.file.raw
        with _reading:
            for position, start, end in zip(positions.tolist(), edges, edges[1:], strict=False):
                file.seek(position)
                while start < end:
                    count = file.readinto(out_bytes[start:end])
                    if not count:
                        raise RunError(f"{file.name} has become shorter while the run reads it")
                    start += count
        return out


class Joined(_LazyArray):
    """Arrays of one shape, end to end, whether they are in memory or on disk."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self._edges = np.cumsum([0, *map(len, parts)])
        self.shape = (int(self._edges[-1]), *parts[0].shape[1:])
        self.dtype = np.result_type(*(part.dtype for part in parts))

    def read(self, rows: np.ndarray, capacity: int = 0) -> np.ndarray:
        """Read the rows into an array that has at least `capacity` rows. The spare ones are left undefined."""
        out = _aligned_empty((max(capacity, len(rows)), *self.shape[1:]), self.dtype)
        part_of_row = np.searchsorted(self._edges, rows, "right") - 1
        for index in np.unique(part_of_row):
            part = self._parts[index]
            places = np.flatnonzero(part_of_row == index)
            part_rows = rows[places] - self._edges[index]
            if isinstance(part, DiskArray) and len(places) == len(rows) and part.dtype == self.dtype:
                part.read(part_rows, into=out[: len(rows)])
            else:
                out[places] = part[part_rows]
        return out


def chunks(x: Rows) -> Iterator[np.ndarray]:
    """Yield the rows in parts of about `CHUNK_VALUES` values."""
    step = max(1, CHUNK_VALUES // max(1, math.prod(x.shape[1:])))
    return (np.asarray(x[start : start + step]) for start in range(0, len(x), step))


def selected(x: Rows, rows: np.ndarray) -> Rows:
    """Return `x[rows]`, which stays on disk if `x` does."""
    if not isinstance(x, DiskArray):
        return x[rows]
    return dataclasses.replace(x, shape=(len(rows), *x.shape[1:]), chosen=x.file_rows(rows))


def mapped_file(x: Any) -> tuple[str, int] | None:
    """Return the file behind a memory-mapped array, and where its first value lies, or None for any other array.

    The path is empty if the file is gone, or may differ from the array.
    """
    root = x
    while isinstance(getattr(root, "base", None), np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap):
        return None
    is_current = root.mode != "c" and root.filename and os.access(root.filename, os.R_OK)
    path = str(root.filename) if is_current else ""
    return path, root.offset + x.ctypes.data - root.ctypes.data


def left_on_disk(name: str, x: Any) -> DiskArray:
    """Use a memory-mapped array's own file if its rows lie one after another, and otherwise make a copy."""
    path, offset = mapped_file(x) or ("", 0)
    if path and x.flags.c_contiguous:
        return DiskArray.of(path, offset, x.shape, x.dtype)
    return gathered(name, lambda: chunks(x), len(x), on_disk=True)


def gathered(name: str, parts: Callable[[], Iterable[np.ndarray]], count: int, on_disk: bool) -> Rows:
    """Join `count` rows that come in parts, in a dtype that holds them all. On disk, their file has no name."""
    if not on_disk:
        return np.concatenate(list(parts()))
    dtype = np.result_type(next(iter(parts())))
    cache_folder().mkdir(parents=True, exist_ok=True)
    file = _File(tempfile.TemporaryFile(buffering=0, dir=cache_folder()))  # noqa: SIM115
    while True:
        file.raw.seek(0)
        for part in parts():
            wider = np.result_type(dtype, part)
            if wider != dtype:  # All parts are then written again.
                dtype = wider
                break
            if not file.raw.tell():
                _check_space(name, count * part[0].size * dtype.itemsize)
            try:
                np.ascontiguousarray(part, dtype).tofile(file.raw)
            except OSError as error:
                raise RunError(f"cannot write {name} to {cache_folder()}: {error}") from error
        else:
            return DiskArray(file, 0, (count, *part.shape[1:]), dtype)


def converted(name: str, x: Rows, convert: Callable[[int, np.ndarray], np.ndarray]) -> Rows:
    """Apply `convert(number, chunk)` to each chunk, on disk if `x` is. If no value changes, nothing is copied."""
    for number, old in enumerate(chunks(x)):
        new = convert(number, old)
        if new.flags.c_contiguous and new.dtype == old.dtype and np.may_share_memory(new, old):
            break  # The conversion did not look at the values.
        if new.dtype != old.dtype or not np.array_equal(new.ravel(), old.ravel()):
            return gathered(name, lambda: itertools.starmap(convert, enumerate(chunks(x))), len(x), is_on_disk(x))
    shape = (len(x), *new.shape[1:])
    return dataclasses.replace(x, shape=shape) if is_on_disk(x) else np.ascontiguousarray(x).reshape(shape)


def write_npz(path: Path, arrays: dict[str, Rows]) -> None:
    """Write as `np.savez` does, but a part at a time."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, x in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                header = {"descr": npy.dtype_to_descr(x.dtype), "fortran_order": False, "shape": x.shape}
                npy.write_array_header_1_0(member, header)
                parts = chunks(x) if x.ndim else [x]
                for part in parts:
                    member.write(part.tobytes())


def is_on_disk(x: Rows) -> bool:
    return isinstance(x, DiskArray)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _check_space(name: str, size: int) -> None:
    free = shutil.disk_usage(cache_folder()).free
    if size > free:
        raise InputError(
            f"{name} needs {size / 1e9:,.3g} GB in {cache_folder()} while the run lasts, but {free / 1e9:,.3g} GB "
            "are free: point CL_JAX_CACHE to a larger disk"
        )
