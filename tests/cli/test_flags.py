"""No command ignores a flag or a setting: it honours it, or refuses it and changes nothing."""

from pathlib import Path

import numpy as np
import pytest

from cl_jax import Classifier
from tests.classifier.helpers import done, normals, saved
from tests.helpers import QUICK, digit_arrays, snapshot


@pytest.fixture(autouse=True)
def files(own_folder):
    saved(normals(40, 0, 4), "jan.csv")
    np.savez("digits.npz", **digit_arrays([0, 1], 60))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict model jan.csv --task 0", "--task has no effect"),
        ("predict model jan.csv --seed 0", "--seed has no effect"),
        ("predict model jan.csv --method er", "--method has no effect"),
        ("predict model jan.csv --text x", "--text has no effect"),
        ("predict model jan.csv --set slda.shrinkages=[0.1]", "cannot set slda.shrinkages"),
        ("predict model jan.csv --top 2 --top 3", "--top is given twice"),
        ("evaluate model jan.csv --text x", "--text has no effect"),
        ("forget model jan.csv --text x", "--text has no effect"),
        ("learn model jan.csv --head ridge", "head was ncm, now ridge"),
        ("learn new jan.csv --label x --label y", "--label is given twice"),
        ("learn new jan.csv --label y --set slda.shrinkages=[0.1]", "no effect on the head ridge"),
        ("learn new jan.csv --label y --set data.image_size=8", "data.image_size has no effect on a table"),
        ("learn new jan.csv --label y --set backbone.size=64", "backbone.size has no effect on a table"),
        ("learn new digits.npz --set data.ignore=[x]", "data.ignore has no effect on arrays"),
        ("learn new digits.npz --encoding cp1251", "--encoding has no effect"),
        ("--data jan.csv --label x --label y --out new", "--label is given twice"),
        ("--data jan.csv --label y --method slda --epochs 2 --out new", "epochs has no effect on a classifier"),
        ("--data jan.csv --label y --method slda --tensorboard --out new", "tensorboard has no effect"),
    ],
)
def test_a_flag_without_effect_is_refused(cli, command, message):
    done(cli, "learn", "model", "jan.csv", "--label", "y", "--head", "ncm")
    before = snapshot("model")
    status, output, errors = cli(*command.split())
    assert (status, output) == (2, "") and message in errors
    assert snapshot("model") == before and not Path("new").exists()


@pytest.mark.parametrize("flag", ["--task", "--seed"])
def test_a_classifier_is_exported_without_a_task_or_a_seed(cli, flag):
    pytest.importorskip("onnx")
    done(cli, "learn", "model", "jan.csv", "--label", "y", "--head", "ncm")
    assert f"{flag} has no effect" in cli("export", "model", "model.onnx", flag, 0)[2]
    assert not Path("model.onnx").exists()


def test_a_class_weight_is_kept_even_if_no_example_is_new(cli):
    done(cli, "learn", "model", "jan.csv", "--label", "y", "--head", "ncm")
    done(cli, "learn", "model", "jan.csv", "--class-weight", "balanced")
    assert Classifier.load("model").class_weight == "balanced"


def test_a_later_value_that_replaces_an_earlier_one_says_so(cli):
    status, _, notes = cli("--tasks", 3, "--tasks", 2, "--epochs", 2, "--set", "epochs=3", "--dry-run")
    assert status == 0 and "--tasks 2 replaces the earlier --tasks 3" in notes
    assert "--epochs replaces the epochs of --set" in notes


def test_an_experiment_honours_or_refuses_the_flags_of_learn_and_predict(cli):
    done(cli, "--method", "sgd", *QUICK, "--data", "digits.npz", "--out", "run")
    np.savez("more.npz", **digit_arrays([2, 3], 60))
    before = snapshot("run")
    for command, message in {
        "learn run more.npz --head ncm": "--head has no effect",
        "learn run more.npz --class-weight none": "--class-weight has no effect",
        "learn run more.npz --set train.batch_size=8": "settings cannot change",
        "predict run more.npz --text body": "--text has no effect",
        "predict run more.npz --encoding cp1251": "--encoding has no effect",
        "predict run more.npz --model mine:Net": "not trained with a model of your own",
    }.items():
        status, _, errors = cli(*command.split())
        assert status == 2 and message in errors
    assert "more.npz" in done(cli, "learn", "run", "more.npz", "--dry-run")
    assert snapshot("run") == before
