"""What must hold for every registered method, on tasks of unequal size and class count."""

import json
from functools import cache
from itertools import starmap

import jax
import numpy as np
import pytest

from cl_jax import Fit
from cl_jax.training.step import train_step
from tests.helpers import CLOSED_FORMS, METHODS, set_steps_per_chunk, small_run, unequal_tasks
from tests.internals import Trained, make_job

QUICK = ("sgd", "ewc", "si", "xda", "hat", "er", "lwf", "imm_mode", "packnet", "slda")
COMBINATIONS = ["er+ewc+xda", "si+er+hat", "cbp+gpm+si+xda"]
WITHOUT_TASK = [("er+ewc", "class"), ("derpp", "class"), ("si_cos_axda", "class"), ("lwf", "class"), ("agem", "domain")]
SETTINGS = {
    "pathnet": {"pathnet__generations": 2},
    "packnet": {"packnet__prune": 0.6},
    "xdg": {"xdg__share": 0.5},
    "gdumb": {"gdumb__capacity": 200, "gdumb__epochs": 20},
    "redo": {"redo__interval": 10},
    "cbp": {"cbp__rate": 0.002, "cbp__maturity": 10},
    "ranpac": {"ranpac__width": 200},
}


@pytest.fixture
def traces(monkeypatch):
    """Every trace of a training step, and every program lowered for compiling."""
    events = []

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append("program")

    def counted(*arguments, step=train_step):
        events.append("step")
        return step(*arguments)

    monkeypatch.setattr("cl_jax.training.trainer.train_step", counted)
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def settings_of(method):
    return {key: value for part, own in SETTINGS.items() if part in method for key, value in own.items()}


def case(method, scenario="task"):
    return pytest.param(method, scenario, marks=() if method in QUICK else pytest.mark.slow)


@pytest.mark.parametrize(("method", "scenario"), [*map(case, (*METHODS, *COMBINATIONS)), *starmap(case, WITHOUT_TASK)])
def test_learns_without_recompiling_and_resumes_inside_every_stage(method, scenario, traces, monkeypatch):
    set_steps_per_chunk(monkeypatch, 3)
    job = make_job(
        method, unequal_tasks(), scenario=scenario, epochs=6, train__learning_rate=0.1, **settings_of(method)
    )
    whole = Trained(job, interval=0, after_task=lambda: (traces.count("step"), traces.count("program")))

    # In a shared head, what protects old classes also holds new ones back.
    assert min(row[-1] for row in whole.accuracy) > (0.7 if scenario == "task" else 0.5), whole.accuracy

    # Stages that begin with the second task compile there. The last task adds only the diagnostics.
    steps, programs = zip(*whole.observations, strict=True)
    assert steps[0] == (
        2 if method == "packnet" else int(any(isinstance(stage.definition, Fit) for stage in job.stages(0)))
    )
    assert steps[1] == steps[3] <= 2
    assert 0 < programs[1] == programs[2]

    inside_each_stage = {}
    for checkpoint in whole.checkpoints.saved:
        cursor = json.loads(checkpoint.record)["cursor"]
        if (
            cursor["task"] == 2
            and cursor["epoch"] < 3
            and (cursor["batch"] or cursor["stage"] not in inside_each_stage)
        ):
            inside_each_stage[cursor["stage"]] = checkpoint
    on_the_host = int(method in CLOSED_FORMS)  # A closed-form head learns after its stages.
    assert len(inside_each_stage) == len(job.stages(2)) + on_the_host
    for checkpoint in inside_each_stage.values():
        resumed = Trained(job, checkpoint)
        assert resumed.record == whole.record
        jax.tree.map(np.testing.assert_array_equal, resumed.session.state, whole.session.state)

    if scenario == "task":
        outputs = whole.outputs(task=1, after=3)
        assert np.all(jax.nn.softmax(outputs.logits)[:, 2] == 0), "the third output pads a task of two classes"


# In each setting the network is narrow and the rate high, so that later tasks overwrite what nothing protects.
FORGETFUL = {
    "new pixels": {"benchmark": "permuted_digits", "epochs": 5, "train__learning_rate": 0.2},
    "new classes": {"benchmark": "split_digits", "scenario": "class", "epochs": 5, "train__learning_rate": 0.2},
    "like inputs": {"benchmark": "split_digits", "epochs": 10, "train__learning_rate": 0.3, "model__widths": [16, 16]},
}
MADE_FOR = dict.fromkeys(("er", "derpp", "er_ace", "icarl", "gdumb", *CLOSED_FORMS), "new classes")
MADE_FOR |= dict.fromkeys(("lwf", "lfl"), "like inputs")  # They distil on new inputs, which must resemble the old.
# These gates leave all weights open to every task, and need ewc or si beside them. Those pairs are tested.
PROTECT_NOTHING = ("sgd", "ln", "xda", "1xda", "axda", "cos_axda", "mse_axda")
PROTECT_NOTHING += ("l2_init", "shrink_perturb", "redo", "cbp")  # These are for learning, and not for remembering.


@cache
def first_task_at_the_end(method, setting):
    run = small_run(method, tasks=5, train__schedule="fixed", **FORGETFUL[setting] | settings_of(method))
    return run["accuracy"][-1][0]


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=() if name in ("ewc", "si_xda", "er", "lwf") else pytest.mark.slow)
        for name in METHODS
        if name not in PROTECT_NOTHING
    ],
)
def test_keeps_an_old_task_better_than_sgd(method):
    kept, left_by_sgd = (first_task_at_the_end(name, MADE_FOR.get(method, "new pixels")) for name in (method, "sgd"))
    assert kept > left_by_sgd + 0.05
