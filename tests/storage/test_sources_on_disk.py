"""A source that stays on disk gives what it gives in memory."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cl_jax
from tests.data.helpers import description, tiny_run
from tests.helpers import SMALL, digit_arrays, results_in, resumed_run, small_run

ARRAYS = digit_arrays([0, 1, 2, 3], 300)
ON_DISK = {"data__resident_gb": 0}


def mapped(arrays, folder="arrays"):
    Path(folder).mkdir()
    for key, value in arrays.items():
        np.save(f"{folder}/{key}.npy", value)
    return {key: np.load(f"{folder}/{key}.npy", mmap_mode="r") for key in arrays}


def as_npz():
    np.savez("data.npz", **ARRAYS)
    return "data.npz"


def as_images():
    for number, (image, label) in enumerate(zip(ARRAYS["x_train"], ARRAYS["y_train"], strict=True)):
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image * 15).save(f"images/{label}/{number}.png")
    return "images"


def as_grain():
    grain = pytest.importorskip("grain")
    pairs = {split: list(zip(ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"], strict=True)) for split in ("train", "test")}
    return {
        split: grain.MapDataset.source(own).map(lambda e: {"image": e[0], "label": e[1]})
        for split, own in pairs.items()
    }


def with_late_fractions():
    x = ARRAYS["x_train"].reshape(-1, 64).astype(np.float64)
    x[-1, 5] = 0.5
    return mapped({"x_train": x, "y_train": ARRAYS["y_train"]})


SOURCES = {
    "memory map": lambda: mapped(ARRAYS),
    "a part of one": lambda: {key: x[7:] for key, x in mapped(ARRAYS).items()},
    "every other row": lambda: {key: x[::2] for key, x in mapped(ARRAYS).items()},
    "channels first, 0 to 1": lambda: mapped(
        ARRAYS | {k: np.stack([ARRAYS[k] / 255] * 3, 1) for k in ("x_train", "x_test")}
    ),
    "a dtype that widens": with_late_fractions,
    "folder of arrays": lambda: mapped(ARRAYS) and "arrays",
    "npz": as_npz,
    "images": as_images,
    "grain": as_grain,
}


QUICK_KINDS = ("a part of one", "every other row", "npz")


@pytest.mark.parametrize(
    "kind", [kind if kind in QUICK_KINDS else pytest.param(kind, marks=pytest.mark.slow) for kind in SOURCES]
)
def test_every_kind_of_source_holds_the_same_rows_on_disk(kind, monkeypatch):
    monkeypatch.setattr("cl_jax.storage.disk.CHUNK_VALUES", 64 * 50)
    source = SOURCES[kind]()
    assert "read from disk" in description([source], **{"data.resident_gb": 0})
    held = tiny_run([source], "held")
    left = tiny_run([source], "left", **{"data.resident_gb": 0})
    assert left["sources"] == held["sources"] and left["preprocessing"] == held["preprocessing"]
    assert left["runs"][0]["params_sha256"] == held["runs"][0]["params_sha256"]


@pytest.mark.slow
def test_training_from_disk_gives_the_same_weights_and_resumes_exactly(monkeypatch):
    monkeypatch.setattr("cl_jax.experiment.batches.PART_BYTES", 3 * 32 * 64)
    data = [mapped(ARRAYS), digit_arrays([4, 5], 200)]
    held = small_run("er+ewc+xda", data, epochs=2)
    left = small_run("er+ewc+xda", data, epochs=2, **ON_DISK)
    assert (left["params_sha256"], left["accuracy"]) == (held["params_sha256"], held["accuracy"])
    # Only a source on disk is read in parts so small that a run stops within an epoch.
    for is_killed in (lambda cursor: cursor["batch"], lambda cursor: cursor["task"] == 1 and cursor["batch"]):
        resumed = resumed_run(is_killed, "er+ewc+xda", data, epochs=2, **ON_DISK)
        assert resumed == left


@pytest.mark.slow
def test_a_large_source_is_never_held_and_the_run_goes_on_without_it():
    x = np.lib.format.open_memmap("x.npy", "w+", np.uint8, (100_000, 64, 64))
    y = np.arange(len(x)) % 2
    x[1::2, :8] = 200
    options = {"out": "run", "settings": SMALL | {"epochs": 1, "model.kind": "mlp", "data.resident_gb": 0.1}}
    options["settings"] |= {"data.train_per_task": 2000, "data.test_per_task": 500}
    tracemalloc.start()
    cl_jax.run(data=[{"x_train": x, "y_train": y}], **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * x.nbytes
    Path("x.npy").unlink()
    cl_jax.run(data=[None, {"x_train": np.array(x[:200]), "y_train": 1 - y[:200]}], **options)
    assert results_in("run")["runs"][0]["accuracy"][0][0] == 1
    shutil.rmtree("run")


def test_damage_and_a_lack_of_space_are_named(monkeypatch):
    content = bytearray(Path(as_npz()).read_bytes())
    content[1000] ^= 1
    Path("data.npz").write_bytes(content)
    with pytest.raises(cl_jax.InputError, match="CRC"):
        description("data.npz", **{"data.resident_gb": 0})
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=100))
    with pytest.raises(cl_jax.InputError, match="point CL_JAX_CACHE to a larger disk"):
        description(as_images(), **{"data.resident_gb": 0})
