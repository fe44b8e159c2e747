"""The epochs, batches and schedule of an experiment, seen through its results and a strategy's hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cl_jax
from cl_jax.experiment.diagnostics import overlap
from cl_jax.experiment.sequence import Plateau, Schedule
from tests.helpers import ROOT, digit_arrays, python, small_run, unequal_tasks
from tests.internals import config_of


def test_plateaus_divide_the_rate_until_it_is_too_small():
    schedule = Schedule(config_of().train, is_first_task=True, epochs=200, unit=1)
    plateau = Plateau(0.05)
    rates = []
    while not plateau.exhausted:
        rates.append(plateau.rate)
        plateau = schedule.after_epoch(plateau, 1.0 if len(rates) != 4 else 0.5)
    assert rates == pytest.approx([0.05] * 9 + [0.05 / 3**drop for drop in range(1, 6) for _ in range(5)])


def test_overlap_by_hand():
    np.testing.assert_allclose(overlap(np.array([[1, 0.5, 0], [0, 1, 0.5]])), [[1, 0.2], [0.2, 1]])


class StepCounter(cl_jax.Reporter):
    def init(self, learner, ctx):
        return learner.replace(state=jnp.zeros((), int))

    def observe(self, learner, step, ctx):
        return learner.replace(state=learner.state + 1)

    def describe(self, learner, batch, outputs, ctx):
        return {"steps": learner.state}


def reported(figures, name):
    """Return what a strategy reported under a name, whatever prefix the run gave it."""
    (values,) = [values for key, values in figures.items() if key.endswith(name)]
    return values


def test_a_task_returns_to_its_best_epoch_with_the_strategys_state():
    settings = {"epochs": 60, "train__learning_rate": 0.3, "train__patience": 2, "train__min_rate": 0.05}
    results = small_run("sgd", strategies=[StepCounter()], tasks=1, **settings)
    history = results["history"]
    best = np.argmin([epoch["valid_objective"] for epoch in history])
    assert best + 1 < len(history) < 60
    assert reported(results["diagnostics"], "steps") == [(best + 1) * np.ceil(results["tasks"][0]["n_train"] / 32)]
    assert results["validation_accuracy"] == pytest.approx(history[best]["valid_accuracy"])


class BatchSpy(cl_jax.Reporter):
    """It notes the first weights, and the step that took each example, where example `i` is the `i`-th unit vector."""

    def init(self, learner, ctx):
        first_weights = jax.tree.leaves(learner.shared["body"])[1][0]
        counts = jnp.zeros(68)
        return learner.replace(state={"weights": first_weights, "steps": 0.0, "taken": counts, "step_of": counts})

    def observe(self, learner, step, ctx):
        state = learner.state
        taken = jnp.zeros(68).at[step.batch.inputs.argmax(axis=1)].add(step.batch.weight)
        changes = {"steps": 1, "taken": taken, "step_of": taken * state["steps"]}
        return learner.replace(state=state | {key: state[key] + change for key, change in changes.items()})

    def monitor(self, learner, ctx):
        return learner.state


def spy_on_an_epoch(count, seed=0):
    x = np.eye(68, dtype="float32")
    y = np.arange(68) % 2
    data = {"x_train": x[:count], "y_train": y[:count], "x_test": x[:4], "y_test": y[:4]}
    settings = {"epochs": 1, "train__batch_size": 30, "train__schedule": "fixed", "data__valid_share": 0}
    (epoch,) = small_run("sgd", data, strategies=[BatchSpy()], tasks=1, seeds=seed, **settings)["history"]
    return {name: np.array(reported(epoch, name)) for name in ("weights", "taken", "step_of")}


@pytest.mark.parametrize(
    ("count", "sizes"), [(3, [3]), (61, [30, 16, 15]), (67, [30, 19, 18]), (68, [30, 30, 8]), (60, [30, 30])]
)
def test_an_epoch_holds_each_example_once_and_a_nearly_empty_last_batch_shares(count, sizes):
    seen = spy_on_an_epoch(count)
    assert seen["taken"].tolist() == [1] * count + [0] * (68 - count)
    assert np.bincount(seen["step_of"][:count].astype(int)).tolist() == sizes


def test_another_seed_gives_other_weights_and_another_order():
    first, other = (spy_on_an_epoch(68, seed) for seed in (0, 1))
    assert (first["weights"] != other["weights"]).all()
    assert (first["step_of"] != other["step_of"]).any()


def test_a_seed_fixes_all_results_and_chooses_the_tasks():
    settings = {"benchmark": "split_digits", "tasks": 2}
    first = small_run("sgd", seeds=0, **settings)
    assert small_run("sgd", seeds=0, **settings) == first
    other = small_run("sgd", seeds=1, **settings)
    assert [task["classes"] for task in other["tasks"]] != [task["classes"] for task in first["tasks"]]


def test_one_example_left_over_does_not_spoil_a_task():
    def worst_task(balance):
        options = {"data__train_per_task": 5 * 128 + 1, "train__batch_size": 128, "train__learning_rate": 0.2}
        options |= {"tasks": 4, "epochs": 10, "train__schedule": "fixed", "train__balance_tail": balance}
        accuracy = small_run("sgd", **options)["accuracy"]
        return min(row[task] for task, row in enumerate(accuracy))

    assert worst_task(True) > 0.8 > worst_task(False)


def test_nothing_is_chosen_on_test_data():
    arrays = digit_arrays([0, 1, 2])
    honest = small_run("sgd", [arrays], tasks=1)
    scrambled = small_run("sgd", [arrays | {"y_test": arrays["y_test"][::-1]}], tasks=1)
    assert honest["params_sha256"] == scrambled["params_sha256"]
    assert honest["accuracy"] != scrambled["accuracy"]


def test_the_reported_accuracy_is_that_of_the_stored_model():
    tasks = unequal_tasks()
    accuracies = small_run("sgd", tasks, out="run", epochs=1)["accuracy"][-1]
    predict = cl_jax.load("run")
    for number, task in enumerate(tasks):
        names = np.array(predict.class_names(number))
        prediction = jax.jit(predict)(task["x_test"], number)
        predicted = names[np.argmax(prediction.probabilities, axis=1)]
        assert accuracies[number] == np.mean(predicted == task["y_test"].astype(str))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("si_cos_axda", {}),
        ("lwf+imm_mode", {"train__optimizer": "adam", "train__weight_decay": 0.1}),
        ("er+hat", {"benchmark": "split_digits"}),
        ("pnn", {}),
        ("derpp+ewc", {"benchmark": "split_digits", "scenario": "class", "train__weight_decay": 0.01}),
    ],
)
@pytest.mark.slow
def test_more_tasks_give_what_the_longer_run_gives(method, settings):
    small_run(method, out="continued", tasks=2, epochs=2, **settings)
    continued = small_run(method, out="continued", tasks=4, epochs=2, **settings)
    assert continued == small_run(method, out="direct", tasks=4, epochs=2, **settings)


def test_a_shared_head_grows_with_new_classes():
    tasks = [digit_arrays([0, 1]), digit_arrays([2, 3, 4])]
    small_run("er+si", tasks[:1], out="continued", scenario="class", epochs=2, tasks=1)
    continued, direct = (
        small_run("er+si", tasks, out=out, scenario="class", epochs=2) for out in ("continued", "direct")
    )
    for key in ("loss", "valid_objective"):
        assert continued["history"][-1][key] == pytest.approx(direct["history"][-1][key], abs=1e-5)
    assert continued["accuracy"] == direct["accuracy"]


@pytest.mark.slow
def test_four_devices():
    finished = python(ROOT / "tests" / "experiment" / "on_four_devices.py", devices=4)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("agrees") == 8
