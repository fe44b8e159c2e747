"""MNIST and Fashion-MNIST, from IDX files as their publishers or torchvision lay them out."""

import gzip
import math
import zlib
from importlib import metadata
from pathlib import Path

import numpy as np

from cl_jax.data.readers.dataset import Dataset
from cl_jax.errors import InputError
from cl_jax.storage.download import Remote, download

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
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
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
    paths = _find(name, data_dir)
    if paths is None:
        sums = zip(FILES, CHECKSUMS[name], strict=True)
        remotes = [Remote(f"{HOMES[name]}/{file}.gz", checksum) for file, checksum in sums]
        download(remotes, data_dir / FOLDERS[name])
        paths = [data_dir / FOLDERS[name] / remote.name for remote in remotes]
    x_train, y_train, x_test, y_test = map(_read_idx, paths)
    for x, y, path in ((x_train, y_train, paths[1]), (x_test, y_test, paths[3])):
        if x.shape != (len(y), 28, 28) or y.ndim != 1 or y.max(initial=0) > 9:
            raise InputError(f"{path} does not hold one label from 0 to 9 for each 28x28 image")
    for other, labels in FIRST_LABELS.items():
        if other != name and y_train[:8].tolist() == labels:
            raise InputError(f"{paths[1]} belongs to {other}, not {name}: put {name} in {data_dir / FOLDERS[name]}")
    return Dataset(CLASSES[name], x_train[..., None], y_train, x_test[..., None], y_test)


def _find(name: str, data_dir: Path) -> list[Path] | None:
    for folder in (data_dir / FOLDERS[name], data_dir / name, data_dir / "raw", data_dir):
        # Some unpackers write "images.idx3" for "images-idx3".
        found = {
            p.name.lower().removesuffix(".gz").replace(".", "-"): p for p in sorted(folder.glob("*")) if p.is_file()
        }
        missing = [file for file in FILES if file not in found]
        if not missing:
            return [found[file] for file in FILES]
        # In that folder, a download can complete the set.
        if len(missing) < len(FILES) and folder != data_dir / FOLDERS[name]:
            raise InputError(f"{folder} lacks {', '.join(f'{file}.gz' for file in missing)}")
    return None


def _read_idx(path: Path) -> np.ndarray:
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
