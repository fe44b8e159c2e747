"""Users' arrays and image folders, as they really save them."""

import io
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy
from numpy.testing import assert_array_equal
from PIL import Image

from cl_jax import InputError
from cl_jax.data.readers.images import Decoder
from cl_jax.data.tasks.curriculum import make_curriculum
from cl_jax.experiment.reading import read_corpus
from tests.helpers import (
    QUICK,
    config_of,
    digit_arrays,
    results_in,
    snapshot,
)

X = np.random.default_rng(0).integers(256, size=(60, 6, 7, 3), dtype=np.uint8)
Y = np.arange(60) % 4


def load(*paths, **given):
    settings = config_of(data=[str(path) for path in paths], **given)
    corpus = read_corpus(settings)
    return corpus, make_curriculum(corpus, settings, 0).tasks


def save(x=X, y=Y, name="data.npz", **others):
    np.savez(name, **{"x_train": x[:40], "y_train": y[:40], "x_test": x[40:], "y_test": y[40:]} | others)
    return name


def what_training_sees(path):
    corpus, tasks = load(path, tasks=2)
    splits = [[part.tolist() for split in (task.train, task.valid, task.test) for part in split] for task in tasks]
    return corpus.pool.dtype, corpus.pool.tolist(), corpus.spec.standardisation()[0].tolist(), splits


@pytest.mark.parametrize(
    "x",
    [
        *(X.astype(dtype) for dtype in ("i8", ">i2", "u2", "f2", "f4", "f8")),
        *((X / 255).astype(dtype) for dtype in ("f2", "f4", "f8")),
        X.astype("u2") * 257,
        np.asfortranarray(X),
        X.transpose(0, 3, 1, 2) / 255,
    ],
)
def test_any_dtype_layout_or_channel_axis_is_the_same_data(x):
    assert what_training_sees(save(x)) == what_training_sees(save())


@pytest.mark.parametrize(
    "y",
    [
        Y.astype("f4"),
        Y.astype("u1")[:, None],
        np.eye(4)[Y],
        np.array([-1, 5, 10, 200])[Y],
        np.array(["zèbre", "cat", "Ape", "9"])[Y],
        np.array([b"d", b"c", b"b", b"a"])[Y],
    ],
)
def test_any_label_encoding_is_the_same_data(y):
    assert what_training_sees(save(y=y)) == what_training_sees(save())


def test_grey_images_vectors_and_upper_case_keys():
    assert what_training_sees(save(X[..., 0])) == what_training_sees(save(X[..., :1]))
    np.savez_compressed("vectors.npz", X_train=X[:, 0, :, 0] * [0, 1, 1, 1, 1, 1, 1e3] - 0.5, Y_train=Y, notes=[None])
    corpus, _ = load("vectors.npz")
    assert corpus.pool.shape == (60, 7) and corpus.spec.deviation[0] == 0 < corpus.spec.deviation[6]


def test_a_missing_test_split_is_made_seeded_and_stratified(cli):
    arrays = digit_arrays([0, 1, 2])
    np.savez("data.npz", x_train=arrays["x_train"], y_train=arrays["y_train"])
    first, again, other = (load("data.npz", **{"data.split_seed": seed})[0].sources[0] for seed in (0, 0, 1))
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()
    assert_array_equal(np.bincount(first.y_test), np.round(0.2 * np.bincount(arrays["y_train"])))
    assert (
        "data.npz has no test split: holding out a stratified 20%"
        in cli("--method", "sgd", "--data", "data.npz", *QUICK)[2]
    )


@pytest.mark.parametrize("resident_gb", [1, 0])
def test_equal_examples_stay_on_one_side_of_both_splits(resident_gb):
    np.savez("data.npz", x_train=np.tile(X, (3, 1, 1, 1)), y_train=np.tile(Y, 3))
    corpus, (task,) = load("data.npz", **{"data.resident_gb": resident_gb})
    sides = [{row.tobytes() for row in corpus.pool[split.rows]} for split in (task.train, task.valid, task.test)]
    assert [*map(len, sides)] == [44, 4, 12] and len(set.union(*sides)) == 60


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x_train": np.where(np.arange(40)[:, None, None, None] == 7, np.nan, X[:40])},
            "x_train holds NaN.*example 7",
        ),
        ({"y_train": Y[:39]}, "y_train has 39 labels"),
        ({"y_test": Y[40:] + 1}, "class '4' occurs in the test data"),
        ({"y_train": np.eye(5)[Y[:40]]}, "class 4 is empty"),
        ({"y_train": Y[:40] / 2}, "label 0.5"),
        ({"y_train": np.ones((40, 3))}, "not one-hot"),
        ({"y_train": Y[:40].astype(object)}, "y_train holds pickled objects"),
        ({"x_test": X[40:, :5]}, "examples of shape"),
        ({"x_test": X[40:] / 64 - 2}, "scaled differently"),
        ({"x_train": X[:40, :3], "x_test": X[40:, :3]}, "channel axis is unclear"),
        ({"x_train": X[:40].astype(str)}, "must hold numbers"),
        ({"y_train": Y[:40] * 0, "y_test": Y[40:] * 0}, "one class"),
    ],
)
def test_broken_arrays_name_the_file_and_the_cause(arrays, message):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        load(save(**arrays))


def test_truncated_and_oversized_files_are_refused_from_their_headers():
    Path("cut.npz").write_bytes(Path(save()).read_bytes()[:-200])
    with pytest.raises(InputError, match=r"cut\.npz is truncated"):
        load("cut.npz")
    npy.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    )
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(InputError, match="the limit is 8 GB"):
        load("huge.npz")


def write_folder(root, names=("cat", "dog"), count=5):
    for label, name in enumerate(names):
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(X[label * count + index]).save(Path(root, name, f"{index}.png"))


def test_a_real_folder_reads_like_a_clean_one():
    write_folder("clean", ("café au lait", "train"))
    write_folder("real", (unicodedata.normalize("NFD", "café au lait"), "train"))
    Path("real/train/0.png").rename("real/train/0.PNG")
    for index, suffix in ((1, "BMP"), (2, "tiff")):
        Image.open(old := Path(f"real/train/{index}.png")).save(old.with_suffix(f".{suffix}"))
        old.unlink()
    Path("real/.ipynb_checkpoints").mkdir()
    Path("real/__MACOSX").mkdir()
    for stray in (".DS_Store", "README.txt", "train/Thumbs.db", "train/._0.png", "train/notes.txt"):
        Path("real", stray).write_text("stray")
    assert load("real")[0].fingerprints == load("clean")[0].fingerprints


def test_split_folders_in_any_case_and_mixed_sizes():
    write_folder("photos/Train")
    write_folder("photos/TEST", count=2)
    Image.new("RGB", (300, 200), "red").save("photos/Train/dog/large.JPG")
    source = load("photos")[0].sources[0]
    assert (source.x_train.shape, len(source.x_test), source.classes) == ((11, 32, 32, 3), 4, ("cat", "dog"))
    np.testing.assert_allclose(source.x_train[-1, 5, 5], [255, 0, 0], atol=2)


def test_every_image_mode_gives_the_same_pixels():
    grey = X[0, ..., 0]
    upright, rotation = Image.fromarray(grey), Image.Exif()
    rotation[0x0112] = 6
    variants = {mode: upright.convert(mode) for mode in ("L", "P", "LA", "RGBA")} | {
        "16": Image.fromarray(grey * np.uint16(257))
    }
    for name, image in variants.items():
        image.save(f"{name}.png")
    upright.rotate(90, expand=True).save("rotated.png", exif=rotation)
    for name in (*variants, "rotated"):
        assert_array_equal(Decoder().read(Path(f"{name}.png")), np.stack([grey] * 3, axis=-1), name)
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save("clear.png")
    assert (Decoder().read(Path("clear.png")) == 255).all()


def test_broken_folders_name_the_cause():
    write_folder("photos")
    with pytest.raises(InputError, match=r"the limit is 1e-09 GB"):
        load("photos", **{"data.max_gb": 1e-9})
    Path("photos/bird").mkdir()
    with pytest.raises(InputError, match="photos/bird is empty"):
        load("photos")
    Path("photos/bird/cut.png").write_bytes(Path("photos/cat/0.png").read_bytes()[:90])
    with pytest.raises(InputError, match=r"cannot read the image photos/bird/cut\.png"):
        load("photos")
    with pytest.raises(InputError, match="one subfolder of images per class"):
        load("photos/cat")


@pytest.mark.parametrize(("scenario", "outputs"), [("task", (0, 1, 2)), ("domain", (0, 1, 2)), ("class", (2, 1, 3))])
def test_a_returning_class_keeps_its_output(scenario, outputs):
    write_folder("jan", ("cat", "dog"))
    write_folder("feb", ("ant", "dog", "eel"))
    assert load("jan", "feb", scenario=scenario, class_order="natural")[1][1].outputs == outputs


@pytest.mark.slow
def test_a_task_that_arrives_later_needs_no_earlier_training_files(cli):
    def run(out, *sources, method="ewc"):
        return cli("--method", method, *QUICK, "--reference", "all", "--out", out, "--data", *sources)

    np.savez("jan.npz", **digit_arrays([0, 1]))
    np.savez("feb.npz", **digit_arrays([2, 3, 4]))
    run("later", "jan.npz")
    run("joint", "jan.npz", method="joint")
    shutil.copytree("later", "gone")
    stored = snapshot("later")

    Path("jan.npz").rename("archive.npz")
    np.savez("jan.npz", **digit_arrays([0, 5]))
    status, _, errors = run("later", "jan.npz", "feb.npz")
    assert status == 2 and "the content of jan.npz has changed" in errors and snapshot("later") == stored

    Path("jan.npz").unlink()
    assert "joint training needs the earlier training files" in run("joint", "jan.npz", "feb.npz", method="joint")[2]
    assert "forgetting ratios are left empty" in run("gone", "jan.npz", "feb.npz")[2]

    Path("archive.npz").rename("jan.npz")
    run("later", "jan.npz", "feb.npz")
    run("direct", "jan.npz", "feb.npz")
    later, direct, gone = (results_in(out)["runs"][0] for out in ("later", "direct", "gone"))
    for key in ("accuracy", "validation_accuracy", "params_sha256"):
        assert later[key] == direct[key] == gone[key]
    assert later["forgetting_ratio"] == direct["forgetting_ratio"] != gone["forgetting_ratio"]
