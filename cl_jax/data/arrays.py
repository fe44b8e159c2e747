"""Users' arrays, from an `.npz` or from Python: checked, but with their values as given."""

import math
import unicodedata
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from cl_jax.data.contract import chunks
from cl_jax.data.source import Source, check_size, labelled_source
from cl_jax.errors import InputError
from cl_jax.settings.setting import Settings

KEYS = ("x_train", "y_train", "x_test", "y_test")
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


def read_npz(path: Path, settings: Settings, wanted: tuple[str, ...] = KEYS) -> dict[str, np.ndarray]:
    """The wanted arrays, under lower-case names. Headers are checked first, so nothing too large is allocated."""
    try:
        with zipfile.ZipFile(path) as archive:
            present = [(member.removesuffix(".npy").lower(), member) for member in archive.namelist()]
            members = {key: member for key, member in present if key in wanted}
            if not members and not any(member.endswith(".npy") for _, member in present):
                raise InputError(f"{path} is an archive: unpack it, and give the folder")
            if not members and {"format", "shape", "data"} <= dict(present).keys():
                raise InputError(
                    f"{path} holds a SciPy sparse matrix: save its .toarray() as {wanted[0]} with np.savez"
                )
            if not members or len(members) < sum(key in wanted for key, _ in present):
                found = ", ".join(member.removesuffix(".npy") for _, member in present[:8])
                raise InputError(f"{path} holds {found or 'nothing'}; expected {', '.join(wanted)}")
            headers = {key: _header(archive, member) for key, member in members.items()}
            for key, (_, dtype) in headers.items():
                if dtype.hasobject:
                    raise InputError(
                        f"{path}: {key} holds pickled objects, which are never loaded because they can run code. "
                        "Save numbers or text instead: labels with .astype(str), a sparse matrix with .toarray()"
                    )
            size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values())
            check_size(str(path), max(math.prod(shape[:1]) for shape, _ in headers.values()), size, settings)
            return {key: npy.read_array(archive.open(member), allow_pickle=False) for key, member in members.items()}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if path.suffix.lower() in ARCHIVES:
            raise InputError(f"{path} is an archive: unpack it, and give the folder") from error
        if path.suffix.lower() not in (".npz", ""):
            raise InputError(
                f"{path} is a {path.suffix} file; give an .npz with {', '.join(wanted)}, or a folder"
            ) from error
        raise InputError(f"{path} is truncated, or is not an .npz file ({error})") from error


def read_npy(path: Path, settings: Settings) -> np.ndarray:
    try:
        x = npy.open_memmap(path, "r")  # it refuses pickles, and reads nothing yet
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is truncated, holds pickled objects, or is not an .npy file ({error})") from error
    check_size(str(path), math.prod(x.shape[:1]), x.nbytes, settings)
    return np.asarray(x)


def array_source(name: str, given: Mapping[str, Any], settings: Settings) -> Source:
    arrays = {
        key.lower(): dense(f"{name}: {key}", value, settings) for key, value in given.items() if key.lower() in KEYS
    }
    splits = ["train", "test"] if arrays.keys() & {"x_test", "y_test"} else ["train"]
    for split in splits:
        if missing := [key for key in (f"x_{split}", f"y_{split}") if key not in arrays]:
            raise InputError(f"{name} has no {missing[0]}; it needs x_train and y_train, and may add x_test and y_test")
        x, y = (np.atleast_1d(arrays[f"{axis}_{split}"]) for axis in "xy")
        if len(x) != len(y) or not x.size:
            raise InputError(f"{name}: x_{split} has shape {x.shape}, but y_{split} has {len(y)} labels")
    check_size(name, len(arrays["x_train"]), sum(array.nbytes for array in arrays.values()), settings)
    inputs = [checked_numbers(f"{name}: x_{split}", arrays[f"x_{split}"]) for split in splits]
    labels = [_canonical_labels(f"{name}: y_{split}", arrays[f"y_{split}"], split == "train") for split in splits]
    if len({tuple(sorted(side for side in x.shape[1:] if side > 1)) for x in inputs}) > 1:
        raise InputError(f"{name}: x_train has examples of shape {inputs[0].shape[1:]}, x_test {inputs[-1].shape[1:]}")
    test = (inputs[1], labels[1]) if len(splits) == 2 else None
    return labelled_source(name, (inputs[0], labels[0]), test, settings)


def dense(name: str, value: Any, settings: Settings) -> np.ndarray:
    """An array, nested lists, or a SciPy sparse matrix."""
    if hasattr(value, "toarray"):
        check_size(name, value.shape[0], math.prod(value.shape) * value.dtype.itemsize, settings)
        return value.toarray()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name}: the examples differ in shape ({error})") from error


def checked_numbers(name: str, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {x.dtype}")
    if not -1e30 < float(x.min()) <= float(x.max()) < 1e30:
        sound = [np.all(np.abs(part.reshape(len(part), -1).astype(float)) < 1e30, axis=1) for part in chunks(x)]
        row = np.concatenate(sound).argmin()
        raise InputError(f"{name} holds NaN, infinity or a value beyond 1e30, first in example {row}")
    return x


def _header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(member) as file:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    return shape, dtype


def _canonical_labels(name: str, y: np.ndarray, training: bool) -> np.ndarray:
    """Whole numbers or names, one per example."""
    y = y.reshape(len(y), -1)
    if y.shape[1] != 1:
        if y.dtype.kind not in "biuf" or not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise InputError(f"{name} has {y.shape[1]} columns, but is not one-hot: give one class per example")
        if training and not y.any(axis=0).all():
            raise InputError(f"{name}: class {y.any(axis=0).argmin()} is empty; its one-hot column is all 0")
        return y.argmax(axis=1)
    y = y[:, 0]
    if y.dtype.kind in "biuf":
        if (bad := np.flatnonzero(~np.isfinite(y) | (y.dtype.kind == "f" and y != np.floor(y)))).size:
            raise InputError(f"{name}: example {bad[0]} has the label {y[bad[0]]}; labels are whole numbers or names")
        return y.astype(np.int64)
    if y.dtype.kind == "O" and not all(isinstance(label, str | int) for label in y):
        raise InputError(f"{name} has a label that is missing, or neither a name nor a whole number")
    text = np.char.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y.astype(str)
    names, indices = np.unique(text, return_inverse=True)
    cleaned = np.array([unicodedata.normalize("NFC", label.strip()) for label in names])[indices]
    if (blank := np.flatnonzero(cleaned == "")).size:
        raise InputError(f"{name}: example {blank[0]} has an empty label")
    return cleaned
