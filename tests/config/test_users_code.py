"""A user's method, model and metric on the command line."""

import sys
from pathlib import Path

import numpy as np
import pytest

import cl_jax
from tests.helpers import digit_arrays, learned_by, results_in

CODE = '''
import jax, jax.numpy as jnp, pathlib
from flax import linen as nn, nnx
import cl_jax

pathlib.Path("imported").touch()

class Stay(cl_jax.Strategy):
    """Holds the weights where they were."""
    strength: float
    Kinds: tuple[int, ...] = (1, 2)
    label: str = cl_jax.setting("a", "does nothing", ("a", "b"))

    def init(self, learner, ctx):
        return learner.replace(state=learner.shared)

    def plan(self, task, problem):
        return cl_jax.Plan(after=[cl_jax.Apply(self.init)])

    def quadratics(self, learner, ctx):
        stiffness = jax.tree.map(lambda w: jnp.full_like(w, self.strength * ctx.task), learner.state)
        return [cl_jax.Quadratic(stiffness, learner.state)]

class Twice(cl_jax.Replay):
    def loss(self, learner, batch, outputs, ctx):
        return 2 * self.replayed_loss(learner, ctx.key, ctx)

class Net(nn.Module):
    width: int = 16

    @nn.compact
    def __call__(self, x):
        return cl_jax.activation(nn.Dense(self.width)(x.reshape(len(x), -1)))

class Small(nnx.Module):
    def __init__(self, width=8, *, rngs):
        self.dense = nnx.Linear(64, width, rngs=rngs)

    def __call__(self, x):
        return nnx.relu(self.dense(x.reshape(len(x), -1)))

def top_two(logits, labels):
    return (logits.argsort(-1)[:, -2:] == labels[:, None]).any(-1)
'''


JOB = ["--data", "digits.npz", "--tasks", "2", "--epochs", "3", "--reference", "none", "--out", "run"]


@pytest.fixture(autouse=True)
def package(own_folder, monkeypatch):
    Path("mine.py").write_text(CODE)
    np.savez("digits.npz", **digit_arrays(range(6), 600))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget()


def forget():
    sys.modules.pop("mine", None)
    Path("imported").unlink(missing_ok=True)


def test_a_method_is_named_combined_swept_resumed_and_used_but_never_imported_by_a_folder(cli):
    method = ["--method", "mine:Stay+ER"]
    job = [*JOB, *method, "--metric", "mine:top_two", "--set", "stay.strength=0.1,1e6", "stay.kinds=[3]"]
    status, output, errors = cli(*job)
    assert status == 0 and "top_two" in output, errors
    results = results_in("run")
    assert (results["config"]["stay.strength"], results["config"]["stay.Kinds"]) == (0.1, [3])
    assert results["runs"][0]["metrics"]["top_two"][1][0] > results["runs"][0]["accuracy"][1][0] - 1e-9 > 0.8
    assert cli("--config", "run/settings.toml", "--out", "run", *method)[0] == 0
    assert "stay.label was a, now b" in cli(*job, "stay.label=b")[2]

    forget()
    assert cli("report", "run")[0] == 0
    for command in (["predict", "run", "digits.npz", "--task", "0"], ["--config", "run/settings.toml"], JOB):
        status, _, errors = cli(*command)
        assert status == 2 and "mine:Stay" in errors
    with pytest.raises(cl_jax.InputError, match="pass --method mine:Stay"):
        cl_jax.load("run")
    assert not Path("imported").exists()
    assert cli("predict", "run", "digits.npz", "--task", "0", *method)[1].count("\n") == 151


@pytest.mark.parametrize("name", ["Net", "Small"])
@pytest.mark.slow
def test_a_model_is_named_swept_and_used(cli, name):
    key = f"{name.lower()}.width"
    model = ["--model", f"mine:{name}"]
    status, _, errors = cli(*JOB, *model, "--method", "mine:Twice", "--set", f"{key}=1,24", "twice.capacity=50")
    assert status == 0, errors
    results = results_in("run")
    assert results["config"][key] == 24 and results["runs"][0]["parameters"] == 65 * 24 + 25 * 6
    forget()
    predict = ["predict", "run", "digits.npz", "--task", "1", "--method", "mine:Twice"]
    assert f"pass --model mine:{name}" in cli(*predict)[2] and not Path("imported").exists()
    assert cli(*predict, *model)[0] == 0


def test_each_seed_gives_an_nnx_model_other_weights(monkeypatch):
    monkeypatch.syspath_prepend(".")
    options = {"model": "mine:Small", "tasks": 1, "epochs": 1, "reference": "none", "train.learning_rate": 1e-12}
    cl_jax.run("sgd", seeds=[0, 1], out="run", **options)
    bodies = [learned_by(cl_jax.load("run", model="mine:Small", seed=seed)).shared["body"] for seed in (0, 1)]
    assert np.abs(bodies[0]["dense"]["kernel"] - bodies[1]["dense"]["kernel"]).mean() > 0.01


def test_the_list_shows_a_users_code(cli):
    output = " ".join(cli("list", "--method", "mine:Stay", "--model", "mine:Net")[1].split())
    for line in (
        "mine:Stay Holds the weights",
        "stay.strength (required)",
        "stay.label a does nothing (a, b)",
        "net.width 16",
    ):
        assert line in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "mine:Stay"], "stay.strength has no default"),
        (["--method", "mine:Stay", "--set", "stay.strenght=1"], "the nearest is 'stay.strength'"),
        (["--method", "mine:Stay", "--set", "stay.strength=much"], "must be a number"),
        (["--method", "mine:Twice+er"], "both decide what is replayed"),
        (["--method", "mine:Net"], "not a subclass of cl_jax.Strategy"),
        (["--method", "yours:Stay"], "No module named 'yours'"),
        (["--method", "mine.py:"], "must be written module:Name"),
        (["--model", "mine:Net", "--set", "model.widths=[4]"], "no effect on your own model"),
    ],
)
def test_mistakes_get_one_message(cli, arguments, message):
    status, _, errors = cli(*JOB, *arguments)
    assert status == 2 and message in errors and not Path("run").exists()
