"""A seed's figures do not depend on what runs beside it."""

import shutil

import numpy as np
import pandas as pd
import pytest

import cl_jax
from tests.classifier.conftest import few_waves  # noqa: F401
from tests.helpers import ROOT, digits, results_in

pytestmark = pytest.mark.usefixtures("few_waves")

NETWORK = ["--epochs", "1", "--reference", "none", "--set", "model.widths=[8]"]


def table():
    """Write four classes of unequal sizes that overlap, so that the encoding and the priors change the accuracy."""
    random = np.random.RandomState(0)
    classes = random.choice(4, 400, p=[0.5, 0.25, 0.15, 0.1])
    frame = pd.DataFrame({"amount": np.exp(classes + random.randn(400)), "age": classes % 2 + random.randn(400)})
    frame["shop"] = np.array(["north", "south", "east"])[(classes + random.randint(2, size=400)) % 3]
    frame.assign(y=np.array(list("abcd"))[classes]).to_csv("table.csv", index=False)
    return ["--data", "table.csv", "--label", "y"]


def arrays():
    images, labels = digits()
    np.savez("digits.npz", x_train=images[:400].reshape(400, -1)[:, 20:30].astype(float), y_train=labels[:400])
    return ["--data", "digits.npz"]


def texts():
    pytest.importorskip("tokenizers")
    fixtures = ROOT / "tests" / "fixtures" / "format-2"
    shutil.copytree(fixtures / "bert", "bert")
    frame = pd.concat([pd.read_csv(fixtures / name) for name in ("texts.csv", "more-texts.csv")])
    frame.to_csv("texts.csv", index=False)
    return ["--data", "texts.csv", "--label", frame.columns[-1], "--text", "body", "--backbone", "bert"]


def run(cli, *arguments):
    status, _, errors = cli(*arguments)
    assert status == 0, errors
    return errors


@pytest.mark.parametrize(
    ("write", "head"),
    [
        (table, "slda"),
        pytest.param(table, "ridge", marks=pytest.mark.slow),
        pytest.param(arrays, "fecam", marks=pytest.mark.slow),
        pytest.param(texts, "slda", marks=pytest.mark.slow),
    ],
)
def test_a_seed_gives_the_same_alone_with_other_seeds_and_beside_another_head(cli, write, head):
    data = [*write(), "--tasks", "2"]
    run(cli, *data, "--method", head, "--out", "alone")
    run(cli, *data, "--method", head, "--seeds", "1", "0", "--out", "seeds")
    run(cli, *data, "--method", "ncm", head, "--out", "beside")
    (alone,) = results_in("alone")["runs"]
    assert [run["seed"] for run in results_in("seeds")["runs"]] == [1, 0]
    assert results_in("seeds")["runs"][1] == alone
    assert results_in(f"beside/{head}")["runs"] == [alone]


@pytest.mark.slow
def test_beside_a_network_it_has_the_same_figures_and_tasks_and_one_report_compares_them(cli):
    data = [*table(), "--tasks", "2", "--scenario", "class"]
    run(cli, *data, "--method", "slda", "--out", "alone")
    comparison = [*data, "--method", "slda", "er", *NETWORK, "--set", "er.capacity=8,16", "--out", "both"]
    for command in (comparison, ["--config", "both/settings.toml", "--out", "both"]):
        run(cli, *command)
        (head,) = results_in("both/slda")["runs"]
        assert head["accuracy"] == results_in("alone")["runs"][0]["accuracy"]

    (network,) = results_in("both/er")["runs"]
    for key in ("classes", "n_test"):
        assert [task[key] for task in head["tasks"]] == [task[key] for task in network["tasks"]]
    assert "reported apart" not in run(cli, "report", "both")
    assert cli("predict", "both/slda", "table.csv")[1] == cli("predict", "alone", "table.csv")[1]


@pytest.mark.slow
def test_it_says_so_if_only_the_network_beside_it_is_given_the_task(cli):
    errors = run(cli, *arrays(), "--tasks", "2", "--method", "sgd", "ncm", *NETWORK, "--out", "both")
    assert "ncm will be tested without the task" in errors
    scenarios = [results_in(f"both/{name}")["config"]["scenario"] for name in ("sgd", "ncm")]
    assert scenarios == ["task", "class"]


def test_ridge_is_a_method_that_leaves_the_default_classifier():
    table()
    frame = pd.read_csv("table.csv")
    results = cl_jax.run(cl_jax.methods.Ridge(), data=frame, label="y", out="run")
    assert results["method"] == "ridge"
    expected = cl_jax.Classifier().fit(frame.drop(columns="y"), frame["y"]).predict_proba(frame)
    np.testing.assert_allclose(cl_jax.load("run")(frame).probabilities, expected, atol=1e-3)
