"""Settings files and defaults, as the command reads and writes them."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

CLEAN = 'method = "ewc"\nseeds = [0, 1]\ndata = "größe.npz"\n\n[ewc]\nstrength = 30\n\n[train]\nlearning_rate = 0.01\n'


@pytest.fixture
def settings_of(cli, monkeypatch):
    """Return a function that gives the `settings.toml` of a command, which is interrupted before it trains."""

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def written(*arguments, file=None):
        out = f"run-{len(list(Path().glob('run-*')))}"
        if file is not None:
            arguments += ("--config", saved(file))
        status, _, errors = cli(*arguments, "--out", out)
        assert status == 130, errors
        written.text = Path(out, "settings.toml").read_text("utf-8")
        return tomllib.loads(written.text)

    monkeypatch.setattr("cl_jax.experiment.running.make_trials", interrupt)
    return written


def saved(content):
    Path("settings.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "settings.toml"


def examples(name, shape=(3,)):
    np.savez(name, x_train=np.random.default_rng(0).random((40, *shape)), y_train=np.arange(40) % 2)
    return name


def test_a_file_reads_the_same_as_people_really_save_it(settings_of):
    examples("größe.npz")
    clean = settings_of(file=CLEAN)
    assert clean["ewc"]["strength"] == 30.0
    for content in (
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("learning_rate", "Learning-Rate").replace("[ewc]", "[EWC]").replace('"ewc"', '["EWC "]'),
        CLEAN.replace("= 30", '= "3e1"  # quoted').rstrip(),
    ):
        assert settings_of(file=content) == clean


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
def test_a_file_that_cannot_be_read_safely_names_the_cause(cli, content, message):
    status, _, errors = cli("--config", saved(content))
    assert status == 2 and message in errors


def test_flags_win_over_the_file(settings_of):
    settings = settings_of("--benchmark", "split_digits", "--set", "ewc.strength=5", file=CLEAN)
    assert (settings["ewc"]["strength"], settings["train"]["learning_rate"], settings["tasks"]) == (5.0, 0.01, 5)


def test_written_settings_read_back_with_sweeps_and_differences_between_methods(settings_of):
    sweeps = ["model.widths=[8,8],[16]", "ewc.labels=exact,sampled", "imm.alphas=[]"]
    command = ["--method", "ewc", "er+ewc", "imm_mean", "--data", examples("é b.npz"), "--set", *sweeps]
    settings = settings_of(*command, file='[for."er+ewc"]\n"ewc.strength" = 7')
    assert settings["model"]["widths"] == [[8, 8], [16]] and settings["for"]["er+ewc"]["ewc"]["strength"] == 7.0
    assert settings_of(file=settings_of.text) == settings


def test_defaults_follow_the_input_the_model_and_the_optimiser(settings_of):
    large = settings_of("--data", examples("large.npz", (32, 32, 3)))
    assert large["model"]["widths"] == [64, 128, 256, 2048, 2048] and large["xda"]["scales"][-1] == 1 / 32
    for shape in ((8, 8, 1), (500,)):
        small = settings_of("--data", examples("small.npz", shape), "--set", "train.optimizer=adam")
        assert small["model"]["kind"] == "mlp" and small["train"]["learning_rate"] == 1e-3


def test_tuned_settings_fall_back_to_the_task_scenario_and_to_the_parts(settings_of, monkeypatch):
    task = {"ewc": {"ewc.strength": 1}, "ewc+xda": {"ewc.strength": 2}, "er": {"er.strength": 3}}
    tuned = {"split_digits": {"task": task, "class": {"ewc": {"ewc.strength": 4}}}}
    monkeypatch.setattr("cl_jax.experiment.defaults._tuned", lambda: tuned)
    assert settings_of("--benchmark", "split_digits", "--method", "ewc+mse_axda")["ewc"]["strength"] == 2
    joined = settings_of("--benchmark", "split_digits", "--method", "er+ewc", "--scenario", "class")
    assert (joined["er"]["strength"], joined["ewc"]["strength"]) == (3, 4)
    assert settings_of("--method", "ewc", "--tasks", "1")["ewc"]["strength"] not in (1, 2, 4)
