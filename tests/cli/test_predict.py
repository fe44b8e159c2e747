"""Predicting with a finished experiment, by the command and by `cl_jax.load`."""

import csv
import io
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import cl_jax
from tests.helpers import SMALL, digit_arrays

NAMES = np.array(["=SUM(A1)", 'quote " and, comma', "é", "three", "four"])


def named(classes):
    arrays = digit_arrays(classes)
    scaled = {key: arrays[key] * np.uint8(15) for key in ("x_train", "x_test")}
    return scaled | {key: NAMES[arrays[key]] for key in ("y_train", "y_test")}


TASKS = [named([0, 1]), named([2, 3, 4])]


def train(method, out="run", **options):
    return cl_jax.run(method, data=TASKS, out=out, settings=SMALL, **options)["runs"][0]


def predictions(cli, *arguments):
    status, output, errors = cli("predict", *arguments)
    assert status == 0, errors
    return list(csv.DictReader(io.StringIO(output)))


def test_images_and_arrays_get_the_accuracy_of_the_run(cli):
    run = train("si")
    x = TASKS[0]["x_test"]
    Path("images").mkdir()
    for row, image in enumerate(x):
        Image.fromarray(image).convert("RGB").save(f"images/{row}.png")
    np.save("floats.npy", x / 255)
    np.savez("arrays.npz", **TASKS[0])
    tables = [predictions(cli, "run", source, "--task", "0") for source in ("images", "floats.npy", "arrays.npz")]
    assert list(tables[0][0]) == ["file", "class", "confidence"] and tables[1][70]["file"] == "floats.npy[70]"
    assert len({tuple((row["class"], row["confidence"]) for row in table) for table in tables}) == 1
    assert {row["class"] for row in tables[0]} == {"'=SUM(A1)", NAMES[1]}
    assert np.mean([row["class"].lstrip("'") for row in tables[0]] == TASKS[0]["y_test"]) == run["accuracy"][1][0]

    Image.fromarray(x[0]).resize((64, 48), Image.Resampling.NEAREST).save("@large.jpg")
    np.save("one.npy", x[0])
    large, single = predictions(cli, "run", "@large.jpg", "one.npy", "--task", "0")
    assert (large["file"], large["class"], single["class"]) == ("'@large.jpg", *[tables[0][0]["class"]] * 2)

    Path("bad.png").write_text("no image")
    for arguments, message in {
        "images": "give the task, from 0 to 1",
        "images --task 2": "from 0 to 1",
        "images bad.png --task 0": "bad.png",
        "images --task 0 --set si.strength=1": "cannot set si.strength",
        "images --task 0 --seed 4": "has the seeds 0",
    }.items():
        status, output, errors = cli("predict", "run", *arguments.split())
        assert (status, output) == (2, "") and message in errors


def test_the_task_is_printed_where_it_is_inferred(cli):
    readout = train("si_cos_axda")["readouts"]["per_example"]
    np.save("x.npy", TASKS[1]["x_test"])
    rows = predictions(cli, "run", "x.npy")
    assert np.mean([row["task"] == "1" for row in rows]) == readout["task_confusion"][1][1]
    assert np.mean([row["class"] for row in rows] == TASKS[1]["y_test"]) == readout["accuracy"][1][1]


def test_a_loaded_run_is_a_pure_jittable_function():
    run = train("er", scenario="class")
    predict = cl_jax.load(shutil.move("run", "moved"))
    x = TASKS[1]["x_test"]
    probabilities, task = jax.jit(predict)(x)
    names = np.array(predict.class_names())[np.argmax(probabilities, axis=1)]
    assert np.mean(names == TASKS[1]["y_test"]) == run["accuracy"][1][1] and (task == -1).all()
    np.testing.assert_allclose(jax.vmap(lambda one: predict(one[None]).probabilities[0])(x), probabilities, atol=1e-5)
    np.testing.assert_allclose(jax.jit(predict)(x[:, None] / 255).probabilities, probabilities, atol=1e-5)
    with pytest.raises(cl_jax.InputError, match=r"shape \(8, 8, 1\)"):
        predict(x[:, :4])


def test_mixing_ratios_change_after_training():
    train("imm_mode")
    train("imm_mode", out="retrained", imm={"alphas": [0.9, 0.1]})
    sources = [("run", {}), ("run", {"imm.alphas": [0.9, 0.1]}), ("retrained", {})]
    equal, changed, retrained = (
        cl_jax.load(out, settings=s)(TASKS[1]["x_test"], 1).probabilities for out, s in sources
    )
    np.testing.assert_array_equal(changed, retrained)
    assert np.abs(changed - equal).max() > 0.01
