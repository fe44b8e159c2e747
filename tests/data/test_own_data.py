"""Users' arrays and image folders, as they really save them."""

import io
import shutil
import unicodedata
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy
from numpy.testing import assert_array_equal
from PIL import Image

from cl_jax import InputError
from tests.data.helpers import assert_same_examples, description, kept, tiny_run
from tests.helpers import QUICK, digit_arrays, results_in, snapshot

X = np.random.default_rng(0).integers(256, size=(60, 6, 7, 3), dtype=np.uint8)
Y = np.arange(60) % 4


def save(x=X, y=Y, name="data.npz", **others):
    np.savez(name, **{"x_train": x[:40], "y_train": y[:40], "x_test": x[40:], "y_test": y[40:]} | others)
    return name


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
def test_any_dtype_layout_or_channel_axis_is_the_same_data(cli, x):
    assert_same_examples(cli, save(x, name="other.npz"), save())


@pytest.mark.slow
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
    (other,) = tiny_run(save(y=y), "other", tasks=2)["runs"]
    (plain,) = tiny_run(save(), tasks=2)["runs"]
    assert other["params_sha256"] == plain["params_sha256"] and other["accuracy"] == plain["accuracy"]


def test_grey_images_vectors_and_upper_case_keys(cli):
    assert_same_examples(cli, save(X[..., 0], name="flat.npz"), save(X[..., :1]))
    np.savez_compressed("vectors.npz", X_train=X[:, 0, :, 0] * [0, 1, 1, 1, 1, 1, 1e3] - 0.5, Y_train=Y, notes=[None])
    assert "features of shape 7, standardised for each feature (1 never varied)" in description("vectors.npz")


def test_a_missing_test_split_is_made_seeded_and_stratified():
    np.savez("data.npz", x_train=X, y_train=np.repeat([0, 1, 2, 3], [5, 10, 20, 25]))
    described = description("data.npz")
    assert "0 (4+1), 1 (8+2), 2 (16+4), 3 (20+5)" in described
    assert "data.npz has no test split: holding out a stratified 20%" in described
    first = tiny_run("data.npz", "first")["sources"]
    assert first == tiny_run("data.npz", "again")["sources"]
    assert first != tiny_run("data.npz", "other", **{"data.split_seed": 1})["sources"]


@pytest.mark.parametrize("resident_gb", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_equal_examples_stay_on_one_side_of_both_splits(resident_gb):
    np.savez("data.npz", x_train=np.tile(X, (3, 1, 1, 1)), y_train=np.tile(Y, 3))
    tiny_run("data.npz", **{"data.resident_gb": resident_gb})
    for split, distinct in zip(kept(), (4, 12), strict=True):
        assert Counter(Counter(map(bytes, split)).values()) == {3: distinct}, "each comes with all three copies"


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
        description(save(**arrays))


def test_truncated_and_oversized_files_are_refused_from_their_headers():
    Path("cut.npz").write_bytes(Path(save()).read_bytes()[:-200])
    with pytest.raises(InputError, match=r"cut\.npz is truncated"):
        description("cut.npz")
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(InputError, match="the limit is 8 GB"):
        description("huge.npz")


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
        old = Path(f"real/train/{index}.png")
        Image.open(old).save(old.with_suffix(f".{suffix}"))
        old.unlink()
    Path("real/.ipynb_checkpoints").mkdir()
    Path("real/__MACOSX").mkdir()
    for stray in (".DS_Store", "README.txt", "train/Thumbs.db", "train/._0.png", "train/notes.txt"):
        Path("real", stray).write_text("stray")
    assert tiny_run("real", "real-run")["sources"] == tiny_run("clean")["sources"]


def test_split_folders_in_any_case_and_mixed_sizes():
    write_folder("photos/Train")
    write_folder("photos/TEST", count=2)
    Image.new("RGB", (300, 200), "red").save("photos/Train/dog/large.JPG")
    described = description("photos")
    assert "images of shape 32×32×3" in described and "cat (5+2), dog (6+2)" in described


def test_every_image_mode_and_size_gives_the_same_pixels():
    write_folder("photos/train")
    folder = Path("photos/test/cat")
    folder.mkdir(parents=True)
    grey = X[0, :6, :6, 0]
    upright = Image.fromarray(grey)
    for number, mode in enumerate(("L", "P", "LA", "RGBA")):
        upright.convert(mode).save(folder / f"{number}.png")
    Image.fromarray(grey * np.uint16(257)).save(folder / "4.png")
    rotation = Image.Exif()
    rotation[0x0112] = 6
    upright.rotate(90, expand=True).save(folder / "5.png", exif=rotation)
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(folder / "6.png")
    Image.new("RGB", (300, 200), "red").save(folder / "7.JPG")

    tiny_run("photos", **{"data.image_size": 6})
    *greys, clear, large = kept()[1]
    assert_array_equal(greys, [np.stack([grey] * 3, axis=-1)] * 6)
    assert (clear == 255).all()
    np.testing.assert_allclose(large[3, 3], [255, 0, 0], atol=2)


def test_broken_folders_name_the_cause():
    write_folder("photos")
    with pytest.raises(InputError, match=r"the limit is 1e-09 GB"):
        description("photos", **{"data.max_gb": 1e-9})
    Path("photos/bird").mkdir()
    with pytest.raises(InputError, match="photos/bird is empty"):
        description("photos")
    Path("photos/bird/cut.png").write_bytes(Path("photos/cat/0.png").read_bytes()[:90])
    with pytest.raises(InputError, match=r"cannot read the image photos/bird/cut\.png"):
        description("photos")
    with pytest.raises(InputError, match="one subfolder of images per class"):
        description("photos/cat")


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "outputs"), [("task", (0, 1, 2)), ("domain", (0, 1, 2)), ("class", (2, 1, 3))])
def test_a_returning_class_keeps_its_output(scenario, outputs):
    write_folder("jan", ("cat", "dog"))
    write_folder("feb", ("ant", "dog", "eel"))
    (run,) = tiny_run(["jan", "feb"], scenario=scenario, class_order="natural")["runs"]
    assert tuple(run["tasks"][1]["outputs"]) == outputs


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
