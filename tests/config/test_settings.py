from pathlib import Path

import pytest

from cl_jax import InputError
from cl_jax.config.parsing import parse_assignments
from cl_jax.experiment import defaults as resolve
from cl_jax.experiment.defaults import method_choices, shared_config
from cl_jax.experiment.making import make_request
from cl_jax.experiment.settings_file import settings_toml

CLEAN = 'method = "ewc"\nseeds = [0, 1]\ndata = "größe"\n\n[ewc]\nstrength = 30\n\n[train]\nlearning_rate = 0.01\n'


def from_file(content, **flags):
    Path("settings.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return make_request(flags, Path("settings.toml"))


def resolved(request, shape=(8, 8, 1)):
    return {method: method_choices(request, method, shared_config(request), shape) for method in request.methods}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("learning_rate", "Learning-Rate").replace("[ewc]", "[EWC]").replace('"ewc"', '["EWC "]'),
        CLEAN.replace("= 30", '= "3e1"  # quoted').rstrip(),
    ],
)
def test_a_file_reads_the_same_as_people_really_save_it(content):
    assert resolved(from_file(content)) == resolved(from_file(CLEAN))
    assert resolved(from_file(content))["ewc"]["ewc.strength"] == [30.0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "save it as UTF-8"),
        (r'data = "C:\Users\learner"', "single quotes"),
        (r'data = "C:\temp\new"', "read as an escape"),
        ("[ewc]\nonline = True", "line 2"),
        ("[ewc]\nstrenght = 1", "settings.toml: unknown setting 'ewc.strenght'"),
        ("epochs = 1\nEpochs = 2", "set twice"),
        ("format = 2", "upgrade cl_jax"),
    ],
)
def test_a_file_that_cannot_be_read_safely_names_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        from_file(content)


def test_flags_win_over_the_file():
    choices = resolved(from_file(CLEAN, benchmark="split_digits", **{"ewc.strength": 5}))["ewc"]
    assert (choices["ewc.strength"], choices["train.learning_rate"], choices["tasks"]) == ([5.0], [0.01], [5])


def test_written_settings_read_back_with_sweeps_and_differences_between_methods():
    sweeps = parse_assignments(["model.widths=[8,8],[16]", "ewc.labels=exact,sampled", "imm.alphas=[]"])
    choices = resolved(make_request(sweeps | {"method": ["ewc", "er+ewc", "imm_mean"], "data": [r"C:\a b", "é"]}))
    choices["er+ewc"]["ewc.strength"] = [7.0]
    assert choices["ewc"]["model.widths"] == [(8, 8), (16,)]
    assert resolved(from_file(settings_toml(choices))) == choices


def test_defaults_follow_the_input_the_model_and_the_optimiser():
    def defaults(shape, **given):
        return {key: values[0] for key, values in resolved(make_request(given), shape)["ewc_xda"].items()}

    assert defaults((32, 32, 3), data="x")["model.widths"] == (64, 128, 256, 2048, 2048)
    assert defaults((8, 8, 1), data="x")["model.kind"] == defaults((500,), data="x")["model.kind"] == "mlp"
    assert defaults((32, 32, 1), benchmark="split_mnist", model={"kind": "alexnet"})["xda.scales"][-1] == 1 / 32
    assert defaults((8, 8, 1), train={"optimizer": "adam"})["train.learning_rate"] == 1e-3


def test_tuned_settings_fall_back_to_the_task_scenario_and_to_the_parts(monkeypatch):
    task = {"ewc": {"ewc.strength": 1}, "ewc+xda": {"ewc.strength": 2}, "er": {"er.strength": 3}}
    monkeypatch.setattr(resolve, "_tuned", lambda: {"b": {"task": task, "class": {"ewc": {"ewc.strength": 4}}}})
    assert resolve.tuned_settings("b", "task", ("ewc", "mse_axda")) == {"ewc.strength": 2}
    assert resolve.tuned_settings("b", "class", ("er", "ewc")) == {"er.strength": 3, "ewc.strength": 4}
    assert resolve.tuned_settings("other", "task", ("ewc",)) == {}
