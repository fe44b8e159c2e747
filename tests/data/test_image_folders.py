"""Image files and folders as cameras, unzipping and people leave them."""

import os
import shutil
import struct
import sys
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.data.helpers import kept, tiny_run
from tests.helpers import COMMAND, QUICK, ROOT, python, results_in

PICTURE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
HEIC = ROOT / "tests" / "fixtures" / "red-over-blue.heic"


def write_classes(root, names=("cat", "dog"), count=5):
    for name in names:
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(np.roll(PICTURE, index)).save(Path(root, name, f"{index}.png"))


def as_trained(cli, *files):
    """Each file's pixels, from the test examples that a run keeps."""
    write_classes("photos/train")
    Path("photos/test/cat").mkdir(parents=True)
    for index, file in enumerate(files):
        shutil.copy(file, f"photos/test/cat/{index}{Path(file).suffix}")
    status, _, errors = cli("--method", "sgd", "--data", "photos", *QUICK, "data.image_size=8", "--out", "run")
    assert status == 0, errors
    return np.load("run/kept/source-0.npz")["x_test"].astype(int)


def write_deep_colour(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = {b"IHDR": struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT": zlib.compress(rows), b"IEND": b""}
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*item) for item in chunks.items()))


@pytest.mark.parametrize("white", [255, 4095])
def test_dim_deep_files_show_their_picture_and_darker_ones_stay_darker(cli, white):
    values = (PICTURE * (white / 255)).round().astype(np.uint16)
    Image.fromarray(values[..., 0]).save("grey.png")
    Image.fromarray(values[..., 0] // 32).save("darker.png")
    Image.fromarray(PICTURE[..., 0].astype(np.int32)).save("wide.tiff")
    write_deep_colour("colour.png", values)
    grey, darker, wide, colour = as_trained(cli, "grey.png", "darker.png", "wide.tiff", "colour.png")
    assert_array_equal([grey[..., 0], wide[..., 0]], [PICTURE[..., 0]] * 2)
    assert_array_equal(colour, PICTURE)
    assert_allclose(darker, grey / 32, atol=1)


def adobe_rgb_profile():
    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    tags = {b"wtpt": xyz(0.9642, 1, 0.8249), b"rXYZ": xyz(0.60974, 0.31111, 0.01947)}
    tags |= {b"gXYZ": xyz(0.20528, 0.62567, 0.06087), b"bXYZ": xyz(0.14919, 0.06322, 0.74457)}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), b"curv\0\0\0\0" + struct.pack(">IHH", 1, 563, 0))
    offsets = np.cumsum([132 + 12 * len(tags), *map(len, tags.values())])
    table = b"".join(struct.pack(">4sII", name, offsets[i], len(tag)) for i, (name, tag) in enumerate(tags.items()))
    header = struct.pack(">I4xI4s4s4s12x4s28x", offsets[-1], 0x02100000, b"mntr", b"RGB ", b"XYZ ", b"acsp")
    return (
        (header + tags[b"wtpt"][8:]).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + b"".join(tags.values())
    )


def test_colour_profiles_are_applied_and_damaged_metadata_is_ignored(cli):
    colour = Image.new("RGB", (8, 8), (120, 160, 70))
    colour.save("adobe.jpg", icc_profile=adobe_rgb_profile(), quality=100)
    colour.save("bad-profile.jpg", icc_profile=b"no profile", quality=100)
    # Turned upright, with text where the resolution's number belongs.
    entries = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc\0", 0)
    colour.save("bad-exif.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries, quality=100)
    adobe, *plain = as_trained(cli, "adobe.jpg", "bad-profile.jpg", "bad-exif.jpg")[:, 0, 0]
    red, green, blue = (np.array([120, 160, 70]) / 255) ** (563 / 256)
    linear = np.array([1.39836 * red - 0.39836 * green, green, 1.04293 * blue - 0.04293 * green])
    assert_allclose(adobe, 255 * (1.055 * linear ** (1 / 2.4) - 0.055), atol=3)
    assert_allclose(plain, [[120, 160, 70]] * 2, atol=2)


@pytest.mark.skipif(not find_spec("pillow_heif"), reason="needs the heic extra")
def test_a_phones_heic_is_read(cli):
    assert_allclose(as_trained(cli, HEIC)[0, [0, -1], 0], [[200, 40, 40], [40, 40, 200]], atol=3)


def test_without_the_extra_heic_files_name_it():
    write_classes("photos")
    shutil.copy(HEIC, "photos/cat/IMG_1.HEIC")
    hidden = (
        f"import runpy, sys; sys.modules['pillow_heif'] = None; runpy.run_path({COMMAND[1]!r}, run_name='__main__')"
    )
    output = python("-c", hidden, "--data", "photos", "--dry-run").stdout
    assert ".[heic]" in output and "cat/IMG_1.HEIC" in output


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/Data/train", "archive/Data/test"),
        ("training_data/TrainImages", "training_data/val2017"),
    ],
)
def test_splits_are_recognised_under_other_names_and_in_wrappers(cli, train, test):
    write_classes(f"photos/{train}")
    write_classes(f"photos/{test}", count=2)
    Path("photos/README.txt").write_text("stray")
    assert "2 classes (training and validation+test): cat (5+2), dog (5+2)" in cli("--data", "photos", "--dry-run")[1]


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown"])
def test_val_stands_in_for_an_unlabelled_test_folder(cli, unlabelled):
    write_classes("photos/train")
    write_classes("photos/val", ("Cat", "dog"), count=2)
    write_classes("photos", [unlabelled])
    output = cli("--data", "photos", "--dry-run")[1]
    assert all(
        fact in output for fact in ("cat (5+2)", "testing on val/", "ignoring test/, which has no class folders")
    )


def test_splits_that_cannot_be_told_are_refused_or_pointed_out(cli):
    for root, names in {"known": ("learn", "test"), "unknown": ("a", "b")}.items():
        for name in names:
            write_classes(f"{root}/{name}")
    assert "known/test looks like a test split" in cli("--data", "known", "--dry-run")[2]
    assert "every class has the folders cat, dog" in cli("--data", "unknown", "--dry-run")[1]


@pytest.mark.parametrize(("merge", "count"), [("true", 2), ("false", 3)])
def test_another_months_spelling_is_the_same_class(cli, merge, count):
    write_classes("jan", ("Cat", "dog "))
    write_classes("feb", ("cat", "dog"))
    job = ["--method", "sgd", "--scenario", "class", "--out", "run", *QUICK, f"data.merge_names={merge}"]
    errors = cli(*job, "--data", "jan", "feb")[2]
    assert ("'cat' is taken as 'Cat'" in errors) == (merge == "true") and "'dog ' is taken as 'dog'" in errors
    assert len({name for task in results_in("run")["runs"][0]["tasks"] for name in task["classes"]}) == count


def test_folders_that_spell_one_class_are_one_class_but_letters_keep_their_case(cli):
    write_classes("photos", ("cat", "Cat", "cat ", "\uff43\uff41\uff54", "a", "A"))
    output = cli("--data", "photos", "--dry-run")[1]
    assert "3 classes (training and validation+test): A (4+1), a (4+1), Cat (16+4)" in output


def test_float_files_share_one_range(cli):
    Image.fromarray(PICTURE[..., 0].astype(np.float32)).save("bright.tiff")
    Image.fromarray(PICTURE[..., 0].astype(np.float32) / 255).save("dark.tiff")
    bright, dark = as_trained(cli, "bright.tiff", "dark.tiff")
    assert_array_equal(bright[..., 0], PICTURE[..., 0])
    assert dark.max() == 1


def test_pillow_images_in_records_give_their_colours():
    images = [Image.fromarray(np.roll(PICTURE, index)).convert(("P", "CMYK")[index // 5]) for index in range(10)]
    records = [{"image": image, "label": index % 2} for index, image in enumerate(images)]
    tiny_run({"train": records, "test": records})
    assert_array_equal(kept()[1], [np.asarray(image.convert("RGB")) for image in images])


def test_a_link_back_to_the_root_adds_no_other_classs_images(cli):
    write_classes("photos")
    Path("photos/cat/up").symlink_to("..")
    output = cli("--data", "photos", "--dry-run")[1]
    assert "cat (4+1)" in output and "back to a folder above: cat/up" in output


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("dangling", "dangling is a link to nowhere, which leads nowhere"),
        ("loop", "loop is a link to loop"),
        ("lost-class", "lost-class/bird is a link"),
        ("lost-image", "lost-image/cat/x.png is a link"),
        ("", "--data is empty"),
        (os.fsdecode(b"caf\xe9"), "is not UTF-8"),
        ("photos.zip", "is an archive: unpack it"),
        ("sparse.npz", "holds a SciPy sparse matrix"),
    ],
)
def test_a_source_that_cannot_be_read_gets_its_true_cause(cli, source, message):
    for root in ("lost-class", "lost-image", os.fsdecode(b"caf\xe9")):
        write_classes(root)
    shutil.make_archive("photos", "zip", "lost-class")
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.eye(3))
    for link in ("dangling", "lost-class/bird", "lost-image/cat/x.png"):
        Path(link).symlink_to("nowhere")
    Path("loop").symlink_to("loop")
    status, _, errors = cli("--data", source, *QUICK)
    assert (status, len(errors.splitlines())) == (2, 1) and message in errors
    assert not Path("runs").exists()
