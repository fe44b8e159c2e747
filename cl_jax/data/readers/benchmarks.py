"""MNIST, Fashion-MNIST and CIFAR, from the files that their publishers or torchvision give."""

import gzip
import io
import logging
import math
import pickle
import tarfile
import zlib
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.errors import InputError
from cl_jax.runtime.progress_bar import ProgressBar


class Remote(NamedTuple):
    """A file to download."""

    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def download(remotes: list[Remote], folder: Path) -> None:
    """Download the files. Each appears only when it is complete and its checksum is right."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        for remote in remotes:
            with ProgressBar(remote.name, in_bytes=True) as bar:
                downloader = pooch.HTTPDownloader(progressbar=bar, timeout=20)
                pooch.retrieve(remote.url, f"sha256:{remote.sha256}", remote.name, folder, downloader=downloader)
    except (OSError, ValueError) as error:
        for path in created:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        addresses = "".join(f"\n  {remote.url}" for remote in remotes)
        raise InputError(
            f"could not download {remote.name} ({_cause(error)}). Put these files into {folder}, "
            f"or point --data-dir at a folder that has them:{addresses}"
        ) from error


def http_status(error: BaseException | None) -> int | None:
    """Return the status with which a server refused, if that caused the error."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or http_status(error.__cause__)


def _cause(error: Exception) -> str:
    if status := http_status(error):
        return f"the server answers {status}"
    if "SHA256" in str(error):
        return "its checksum is wrong"
    return getattr(error, "strerror", None) or type(error).__name__


class Dataset(NamedTuple):
    """A benchmark as its publisher splits it."""

    classes: tuple[str, ...]  # They are in the publisher's order, and the labels are indices into them.
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


# MNIST and Fashion-MNIST.

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
HOMES = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist",
    "fashion_mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
}
CHECKSUMS = {
    "mnist": (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "fashion_mnist": (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
}
FOLDERS = {"mnist": "MNIST/raw", "fashion_mnist": "FashionMNIST/raw"}
CLASSES = {
    "mnist": tuple("0123456789"),
    "fashion_mnist": (
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
}
# The two sets share their file names, so only their first labels tell them apart.
FIRST_LABELS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2]}


def read_digits() -> tuple[np.ndarray, np.ndarray]:
    """Read the file behind scikit-learn's `load_digits`, since importing that takes longer than importing JAX."""
    file = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), np.uint8, delimiter=",")
    return table[:, :-1].reshape(-1, 8, 8, 1), table[:, -1].astype(int)


def read_mnist(name: str, data_dir: Path) -> Dataset:
    """Read `mnist` or `fashion_mnist` from the folder, into which it is downloaded if it is not there."""
    paths = _find_mnist(name, data_dir)
    if paths is None:
        urls = [f"{HOMES[name]}/{file}.gz" for file in FILES]
        remotes = [Remote(url, checksum) for url, checksum in zip(urls, CHECKSUMS[name], strict=True)]
        download(remotes, data_dir / FOLDERS[name])
        paths = [data_dir / FOLDERS[name] / remote.name for remote in remotes]
    x_train, y_train, x_test, y_test = map(_read_idx, paths)
    _check_mnist_split(x_train, y_train, paths[1])
    _check_mnist_split(x_test, y_test, paths[3])
    for other, labels in FIRST_LABELS.items():
        if other != name and y_train[:8].tolist() == labels:
            raise InputError(f"{paths[1]} belongs to {other}, not {name}: put {name} in {data_dir / FOLDERS[name]}")
    return Dataset(CLASSES[name], x_train[..., None], y_train, x_test[..., None], y_test)


def _check_mnist_split(x: np.ndarray, y: np.ndarray, labels_path: Path) -> None:
    if x.shape != (len(y), 28, 28) or y.ndim != 1 or y.max(initial=0) > 9:
        raise InputError(f"{labels_path} does not hold one label from 0 to 9 for each 28x28 image")


def _find_mnist(name: str, data_dir: Path) -> list[Path] | None:
    """Return the paths of the four `FILES`, or None if they are to be downloaded."""
    for folder in (data_dir / FOLDERS[name], data_dir / name, data_dir / "raw", data_dir):
        # Some unpackers write "images.idx3" for "images-idx3".
        files = [path for path in sorted(folder.glob("*")) if path.is_file()]
        found = {path.name.lower().removesuffix(".gz").replace(".", "-"): path for path in files}
        missing = [file for file in FILES if file not in found]
        if not missing:
            return [found[file] for file in FILES]
        # In that folder, a download can complete the set.
        if len(missing) < len(FILES) and folder != data_dir / FOLDERS[name]:
            raise InputError(f"{folder} lacks {', '.join(f'{file}.gz' for file in missing)}")
    return None


def _read_idx(path: Path) -> np.ndarray:
    """Read an IDX file: three bytes that name the dtype, the number of axes, their lengths, and the values."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        if len(content) < 4 or content[:3] != b"\0\0\x08":
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if values.size != math.prod(shape):
            raise ValueError(f"it holds {values.size:,} of {math.prod(shape):,} values")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
    return values.reshape(shape)


# CIFAR-10 and CIFAR-100.

PIXELS = 3 * 32 * 32


class CifarFiles(NamedTuple):
    """The files of one of the forms in which CIFAR is published."""

    folder: str
    archive: str
    batches: tuple[str, ...]  # The last is the test batch.
    names: str  # This file lists the classes.
    label_key: str = ""  # A pickled batch has its labels under this key.
    label_bytes: int = 0  # A binary batch has this many bytes before each image, and the last is the label.


CIFAR10_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
LAYOUTS = {
    "cifar10": (
        CifarFiles(
            "cifar-10-batches-bin",
            "cifar-10-binary",
            tuple(f"{batch}.bin" for batch in CIFAR10_BATCHES),
            "batches.meta.txt",
            label_bytes=1,
        ),
        CifarFiles("cifar-10-batches-py", "cifar-10-python", CIFAR10_BATCHES, "batches.meta", label_key="label"),
    ),
    "cifar100": (
        CifarFiles(
            "cifar-100-binary", "cifar-100-binary", ("train.bin", "test.bin"), "fine_label_names.txt", label_bytes=2
        ),
        CifarFiles("cifar-100-python", "cifar-100-python", ("train", "test"), "meta", label_key="fine_label"),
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
PICKLED_NAMES = {
    "numpy.ndarray",
    "numpy.dtype",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.numeric._frombuffer",
    "_codecs.encode",
}


def read_cifar(name: str, data_dir: Path) -> Dataset:
    """Read `cifar10` or `cifar100`, unpacked or not. It is downloaded into the folder if it is not there."""
    for layout in LAYOUTS[name]:
        for folder in (data_dir / layout.folder, data_dir):
            if folder.name == layout.folder and folder.is_dir():
                return _parse_cifar(name, layout, folder, partial(_file_content, folder))
    for layout in LAYOUTS[name]:
        archive = data_dir / f"{layout.archive}.tar.gz"
        if archive.is_file():
            return _parse_cifar(name, layout, archive, _unpack(archive, layout).__getitem__)
    download([REMOTES[name]], data_dir)
    return read_cifar(name, data_dir)


def _file_content(folder: Path, file: str) -> bytes:
    return (folder / file).read_bytes()


def _unpack(archive: Path, layout: CifarFiles) -> dict[str, bytes]:
    """Unpack the archive into memory, so that no path in it reaches the disk."""
    wanted = {f"{layout.folder}/{file}": file for file in (*layout.batches, layout.names)}
    try:
        with tarfile.open(archive) as tar:
            files = ((member.name, tar.extractfile(member)) for member in tar if member.name in wanted)
            return {wanted[name]: file.read() for name, file in files if file}
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise InputError(f"{archive} is truncated or damaged: {error}") from error


def _parse_cifar(name: str, layout: CifarFiles, home: Path, content: Callable[[str], bytes]) -> Dataset:
    """Parse the files that `content` gives by name. Messages place them in `home`."""

    def parse(file: str, parser: Callable[[bytes, CifarFiles], Any]) -> Any:
        try:
            return parser(content(file), layout)
        except FileNotFoundError as error:
            raise InputError(f"{home / file} is missing") from error
        except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, pickle.PickleError) as error:
            raise InputError(f"{home / file} is truncated or damaged: {error}") from error

    classes = parse(layout.names, _class_names)
    if len(classes) != int(name.removeprefix("cifar")):
        raise InputError(f"{home / layout.names} is truncated or damaged: it names {len(classes)} classes")
    batches = [parse(file, _batch) for file in layout.batches]
    *train, test = batches
    full_size = max(len(labels) for _, labels in train)
    for file, (_, labels) in zip(layout.batches, batches, strict=True):
        is_short = file != layout.batches[-1] and len(labels) < full_size
        if is_short or not len(labels) or not 0 <= labels.min() <= labels.max() < len(classes):
            raise InputError(f"{home / file} is truncated or damaged: it lacks images, or has unknown labels")
    x_train = np.concatenate([images for images, _ in train])
    y_train = np.concatenate([labels for _, labels in train])
    return Dataset(classes, x_train, y_train, *test)


def _class_names(content: bytes, layout: CifarFiles) -> tuple[str, ...]:
    if layout.label_key:
        return tuple(_text(name) for name in _unpickle(content)[f"{layout.label_key}_names"])
    return tuple(content.decode("utf-8-sig").split())


def _batch(content: bytes, layout: CifarFiles) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch's images, with their channels last, and its labels."""
    if layout.label_key:
        batch = _unpickle(content)
        planes = np.asarray(batch["data"], np.uint8)
        labels = np.asarray(batch[f"{layout.label_key}s"], np.int32)
    elif len(content) % (layout.label_bytes + PIXELS):
        raise ValueError("it ends inside an image")
    else:
        records = np.frombuffer(content, np.uint8).reshape(-1, layout.label_bytes + PIXELS)
        planes = records[:, layout.label_bytes :]
        labels = records[:, layout.label_bytes - 1].astype(np.int32)
    return planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler of NumPy arrays and plain containers, which refuses any other name, and so any code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in PICKLED_NAMES:
            raise pickle.UnpicklingError(f"it calls {module}.{name}, which no CIFAR batch does")
        return super().find_class(module, name)


def _unpickle(content: bytes) -> dict[str, Any]:
    batch = _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()
    return {_text(key): value for key, value in batch.items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
