"""CIFAR-10 and CIFAR-100, from the official binary or pickled batches, unpacked or in their archive."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.readers.dataset import Dataset
from cl_jax.errors import InputError
from cl_jax.storage.download import Remote, download

PIXELS = 3 * 32 * 32


class Layout(NamedTuple):
    folder: str
    archive: str
    batches: tuple[str, ...]  # The last is the test batch.
    names: str
    label_key: str = ""  # A pickled batch has its labels under this key.
    label_bytes: int = 0  # A binary batch has this many bytes before each image, and the last is the label.


_BATCHES = (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch")
LAYOUTS = {
    "cifar10": (
        Layout(
            "cifar-10-batches-bin", "cifar-10-binary", tuple(f"{b}.bin" for b in _BATCHES), "batches.meta.txt", "", 1
        ),
        Layout("cifar-10-batches-py", "cifar-10-python", _BATCHES, "batches.meta", "label"),
    ),
    "cifar100": (
        Layout("cifar-100-binary", "cifar-100-binary", ("train.bin", "test.bin"), "fine_label_names.txt", "", 2),
        Layout("cifar-100-python", "cifar-100-python", ("train", "test"), "meta", "fine_label"),
    ),
}
REMOTES = {
    "cifar10": Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
}


def read_cifar(name: str, data_dir: Path) -> Dataset:
    for layout in LAYOUTS[name]:
        for folder in (data_dir / layout.folder, data_dir):
            if folder.name == layout.folder and folder.is_dir():
                return _read(name, layout, folder, lambda file, folder=folder: (folder / file).read_bytes())  # type: ignore[misc]
    for layout in LAYOUTS[name]:
        if (archive := data_dir / f"{layout.archive}.tar.gz").is_file():
            return _read(name, layout, archive, _unpack(archive, layout).__getitem__)
    download([REMOTES[name]], data_dir)
    return read_cifar(name, data_dir)


def _unpack(archive: Path, layout: Layout) -> dict[str, bytes]:
    """Unpack the archive into memory, so that no path in it reaches the disk."""
    wanted = {f"{layout.folder}/{file}": file for file in (*layout.batches, layout.names)}
    try:
        with tarfile.open(archive) as tar:
            files = ((member.name, tar.extractfile(member)) for member in tar if member.name in wanted)
            return {wanted[name]: file.read() for name, file in files if file}
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise InputError(f"{archive} is truncated or damaged: {error}") from error


def _read(name: str, layout: Layout, home: Path, content: Callable[[str], bytes]) -> Dataset:
    def parse(file: str, parser: Callable[[bytes, Layout], Any]) -> Any:
        try:
            return parser(content(file), layout)
        except FileNotFoundError as error:
            raise InputError(f"{home / file} is missing") from error
        except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, pickle.PickleError) as error:
            raise InputError(f"{home / file} is truncated or damaged: {error}") from error

    classes = parse(layout.names, _class_names)
    if len(classes) != int(name.removeprefix("cifar")):
        raise InputError(f"{home / layout.names} is truncated or damaged: it names {len(classes)} classes")
    *train, test = batches = [parse(file, _batch) for file in layout.batches]
    for file, (_, labels) in zip(layout.batches, batches, strict=True):
        short = file != layout.batches[-1] and len(labels) < max(len(y) for _, y in train)
        if short or not len(labels) or not 0 <= labels.min() <= labels.max() < len(classes):
            raise InputError(f"{home / file} is truncated or damaged: it lacks images, or has unknown labels")
    return Dataset(classes, np.concatenate([x for x, _ in train]), np.concatenate([y for _, y in train]), *test)


def _class_names(content: bytes, layout: Layout) -> tuple[str, ...]:
    if layout.label_key:
        return tuple(_text(name) for name in _unpickle(content)[f"{layout.label_key}_names"])
    return tuple(content.decode("utf-8-sig").split())


def _batch(content: bytes, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    if layout.label_key:
        batch = _unpickle(content)
        planes, labels = np.asarray(batch["data"], np.uint8), np.asarray(batch[f"{layout.label_key}s"], np.int32)
    elif len(content) % (layout.label_bytes + PIXELS):
        raise ValueError("it ends inside an image")
    else:
        records = np.frombuffer(content, np.uint8).reshape(-1, layout.label_bytes + PIXELS)
        planes, labels = records[:, layout.label_bytes :], records[:, layout.label_bytes - 1].astype(np.int32)
    return planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels


class _ArrayUnpickler(pickle.Unpickler):
    """It builds NumPy arrays and plain containers. Any other name, and so any code, is refused."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"numpy.ndarray", "numpy.dtype", "numpy._core.multiarray._reconstruct", "_codecs.encode"}
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in allowed | {"numpy._core.numeric._frombuffer"}:
            raise pickle.UnpicklingError(f"it calls {module}.{name}, which no CIFAR batch does")
        return super().find_class(module, name)


def _unpickle(content: bytes) -> dict[str, Any]:
    return {_text(key): value for key, value in _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load().items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
