"""The parsers of the benchmarks' files, in each layout that users have; their download; and the drawing of splits."""

import gzip
import hashlib
import http.server
import os
import pickle
import struct
import tarfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from cl_jax import InputError
from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.data.readers import benchmarks as readers
from cl_jax.data.readers.benchmarks import Remote, read_digits
from cl_jax.data.tasks.curriculum import _rotation, make_curriculum
from cl_jax.experiment.reading import read_corpus
from tests.data.helpers import description
from tests.helpers import digits
from tests.internals import config_of

IMAGES = np.random.default_rng(0).integers(256, size=(300, 32, 32, 3), dtype=np.uint8)
DIGITS = IMAGES[:60, :28, :28, 0]
LABELS = np.arange(300)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def write_mnist(folder, suffix=".gz", labels=LABELS[:60] % 10):
    for name, array in zip(readers.FILES, [DIGITS, labels.astype(np.uint8)] * 2, strict=True):
        content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        write(f"{folder}/{name}{suffix}", gzip.compress(content) if suffix else content)


def write_cifar(folder, pickled=False):
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(300, -1)
    for name, count in {"cifar10": 10, "cifar100": 100}.items():
        layout = readers.LAYOUTS[name][pickled]
        names = [f"{name}_{i}" for i in range(count)]
        home = f"{folder}/{layout.folder}"
        key = layout.label_key
        write(
            f"{home}/{layout.names}", pickle.dumps({f"{key}_names": names}) if pickled else "\r\n".join(names).encode()
        )
        for batch in layout.batches:
            labels = (LABELS % count).astype(np.uint8)
            records = np.column_stack([labels * 0, labels, planes][count == 10 :]).tobytes()
            write(
                f"{home}/{batch}",
                pickle.dumps({b"data": planes, f"{key}s".encode(): labels.tolist()}, 2) if pickled else records,
            )


def curriculum(seed=0, **given):
    settings = config_of(**given)
    return make_curriculum(read_corpus(settings, data_dir="data"), settings, seed)


@pytest.fixture
def server(monkeypatch):
    """Serves the folder `remote` on loopback. Any other address is out of reach of these tests."""
    Path("remote").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=os.fspath(Path("remote").absolute()))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setattr(readers, "HOMES", dict.fromkeys(readers.HOMES, address))
        monkeypatch.setattr(
            readers, "REMOTES", {name: Remote(f"{address}/{r.name}", r.sha256) for name, r in readers.REMOTES.items()}
        )
        yield running
        running.shutdown()


pytestmark = pytest.mark.usefixtures("server")


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@pytest.mark.parametrize(("folder", "suffix"), [("data", ".gz"), ("data/MNIST/raw", "")])
def test_mnist_in_the_official_and_torchvision_layouts(folder, suffix):
    write_mnist(folder, suffix)
    source = readers.read_mnist("mnist", Path("data"))
    assert_array_equal(source.x_train[..., 0], DIGITS)
    assert_array_equal(source.y_test, LABELS[:60] % 10)


def test_mnist_is_not_taken_for_fashion_mnist():
    write_mnist("data", labels=np.resize([5, 0, 4, 1, 9, 2, 1, 3], 60))
    with pytest.raises(InputError, match="belongs to mnist, not fashion_mnist"):
        readers.read_mnist("fashion_mnist", Path("data"))


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_in_the_official_and_torchvision_layouts(classes, pickled):
    write_cifar("data", pickled)
    source = readers.read_cifar(f"cifar{classes}", Path("data"))
    assert_array_equal(source.x_train[-300:], IMAGES)
    assert_array_equal(source.y_test, LABELS % classes)
    assert source.classes[-1] == f"cifar{classes}_{classes - 1}"


def test_a_pickle_cannot_run_code():
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write_cifar("data", pickled=True)
    write("data/cifar-10-batches-py/data_batch_2", pickle.dumps({b"data": MakesFolder()}))
    with pytest.raises(InputError, match=r"data_batch_2 .* calls \w+.mkdir"):
        readers.read_cifar("cifar10", Path("data"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("keep", [None, 0, 3073 * 2, 40])
@pytest.mark.parametrize(
    ("benchmark", "file"),
    [("split_mnist", "t10k-images-idx3-ubyte.gz"), ("cifar", "cifar-10-batches-bin/data_batch_3.bin")],
)
def test_a_missing_or_truncated_file_is_named(benchmark, file, keep):
    write_mnist("data")
    write_cifar("data")
    path = Path("data", file)
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=path.name):
        description(None, benchmark=benchmark, data_dir="data")


def test_downloads_are_checked_and_leave_no_half_file(monkeypatch, capsys):
    monkeypatch.setattr("cl_jax.runtime.progress_bar.SECONDS_BEFORE_SHOWN", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    write_mnist("remote")
    with pytest.raises(InputError, match="checksum is wrong"):
        readers.read_mnist("mnist", Path("data"))
    assert not Path("data").exists()
    monkeypatch.setitem(readers.CHECKSUMS, "mnist", [sha256(f"remote/{file}.gz") for file in readers.FILES])
    assert_array_equal(readers.read_mnist("mnist", Path("data")).x_test[..., 0], DIGITS)
    assert "━" in capsys.readouterr().err, "a terminal shows a bar"
    assert sorted(path.name for path in Path("data/MNIST/raw").iterdir()) == sorted(
        f"{file}.gz" for file in readers.FILES
    )


def test_cifar_is_downloaded_once_and_read_from_its_archive(monkeypatch):
    write_cifar("packed")
    with tarfile.open(archive := "remote/cifar-100-binary.tar.gz", "w:gz", compresslevel=1) as tar:
        tar.add("packed/cifar-100-binary", "cifar-100-binary")
    monkeypatch.setitem(readers.REMOTES, "cifar100", readers.REMOTES["cifar100"]._replace(sha256=sha256(archive)))
    for _ in range(2):
        assert_array_equal(readers.read_cifar("cifar100", Path("data")).x_train, IMAGES)
        Path(archive).unlink(missing_ok=True)


def test_without_a_network_the_message_says_which_files_go_where(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match=r"(?s)Put these files into data/MNIST/raw.*train-images.*t10k-labels"):
        readers.read_mnist("mnist", Path("data"))


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_every_benchmark_keeps_its_splits_apart(benchmark):
    write_mnist("data")
    write_cifar("data")
    tasks = curriculum(benchmark=benchmark).tasks
    train, valid, test = (
        {row for task in tasks for row in getattr(task, split).rows} for split in ("train", "valid", "test")
    )
    assert len(tasks) in (5, 10, 20) and valid
    assert len(train | valid | test) == len(train) + len(valid) + len(test)


def test_the_digits_are_those_that_scikit_learn_loads():
    images, labels = read_digits()
    assert np.array_equal(images[..., 0], digits()[0]) and np.array_equal(labels, digits()[1])


def test_a_rotation_matches_scipys():
    image = np.pad(np.random.default_rng(0).integers(1, 256, (20, 20)), 4)
    turned = ndimage.rotate(image, 37, reshape=False, order=0)
    assert np.mean(image.ravel()[_rotation(28, 37)] == turned.ravel()) > 0.99
