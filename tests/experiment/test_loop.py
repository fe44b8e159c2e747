import json

import jax
import numpy as np
import pytest

from cl_jax import Strategy
from cl_jax.experiment import compiled
from cl_jax.experiment.accuracy import evaluate
from cl_jax.experiment.batches import balanced_tail, index_batches
from cl_jax.experiment.diagnostics import overlap
from cl_jax.experiment.sequence import Plateau, Schedule
from tests.helpers import (
    ROOT,
    MemoryCheckpoints,
    Trained,
    config_of,
    digit_arrays,
    flat,
    make_job,
    python,
    set_steps_per_chunk,
    train_stacked,
    unequal_tasks,
)


def test_plateaus_divide_the_rate_until_it_is_too_small():
    schedule, state, rates = Schedule(config_of().train, True, 200, 1), Plateau(0.05), []
    while not state.exhausted:
        rates.append(state.rate)
        state = schedule.after_epoch(state, 1.0 if len(rates) != 4 else 0.5)
    assert rates == pytest.approx([0.05] * 9 + [0.05 / 3**drop for drop in range(1, 6) for _ in range(5)])


class StepCounter(Strategy):
    def init(self, learner, ctx):
        return learner.replace(state=jax.numpy.zeros((), int))

    def observe(self, learner, step, ctx):
        return learner.replace(state=learner.state + 1)


def test_a_task_returns_to_its_best_epoch_with_the_strategys_state():
    settings = {"epochs": 60, "train__learning_rate": 0.3, "train__patience": 2, "train__min_rate": 0.05}
    trained = Trained(make_job("sgd", strategies=[StepCounter()], tasks=1, **settings))
    history = trained.record["history"]
    best = np.argmin([epoch["valid_objective"] for epoch in history])
    assert best + 1 < len(history) < 60
    assert trained.learners[0].state["stepcounter"] == (best + 1) * np.ceil(len(trained.job.tasks[0].train.rows) / 32)
    assert trained.record["validation_accuracy"] == pytest.approx(history[best]["valid_accuracy"])


def test_a_seed_fixes_everything_and_another_changes_everything():
    first, again, other = (Trained(make_job("sgd", benchmark="split_digits", tasks=2, seeds=s)) for s in (0, 0, 1))
    assert first.record == again.record
    assert [task.classes for task in first.job.tasks] != [task.classes for task in other.job.tasks]
    weights = [flat(run.job.untrained().learner.shared["body"]["layer0"]["kernel"]) for run in (first, other)]
    assert (weights[0] != weights[1]).all()
    orders = [index_batches({0: first.job.tasks[0].train}, 32, 32, (seed, 0)) for seed in (0, 1)]
    assert (orders[0] != orders[1]).any()


def test_an_epoch_holds_each_example_once():
    examples = make_job("sgd", tasks=1).tasks[0].train
    batches = index_batches({0: examples}, 30, 32, shuffle=(1,))
    assert sorted(batches[batches[..., 3] == 1, 0]) == sorted(examples.rows)
    assert (batches[:-1, :, 3].sum(axis=1) == 30).all()


@pytest.mark.parametrize(
    ("count", "sizes"), [(3, [3]), (61, [30, 16, 15]), (67, [30, 19, 18]), (68, [30, 30, 8]), (60, [30, 30])]
)
def test_a_nearly_empty_last_batch_shares_with_the_one_before(count, sizes):
    examples = make_job("sgd", tasks=1, data__train_per_task=count).tasks[0].train
    batches = balanced_tail(index_batches({0: examples}, 30, 32, shuffle=(1,)), 30)
    assert batches[..., 3].sum(axis=1).tolist() == sizes
    assert sorted(map(tuple, batches[batches[..., 3] == 1, :2])) == sorted(zip(*examples, strict=True))


def test_one_example_left_over_does_not_spoil_a_task():
    def learned(balance):
        options = {"data__train_per_task": 5 * 128 + 1, "train__batch_size": 128, "train__learning_rate": 0.2}
        job = make_job("sgd", tasks=4, epochs=10, train__schedule="fixed", train__balance_tail=balance, **options)
        return min(row[task] for task, row in enumerate(Trained(job).accuracy))

    assert learned(True) > 0.8 > learned(False)


def test_nothing_is_chosen_on_test_data():
    arrays = digit_arrays([0, 1, 2])
    honest, scrambled = (
        Trained(make_job("sgd", [arrays | {"y_test": y}])) for y in (arrays["y_test"], arrays["y_test"][::-1])
    )
    assert honest.record["params_sha256"] == scrambled.record["params_sha256"]
    assert honest.accuracy != scrambled.accuracy


def test_evaluation_agrees_with_a_plain_forward_pass():
    trained = Trained(make_job("sgd", unequal_tasks(), epochs=1))
    job, learner = trained.job, trained.learners[3]
    for number, task in enumerate(job.tasks):
        x = (np.asarray(job.feed.resident.inputs)[task.test.rows] - job.data.mean.ravel()) / job.data.deviation.ravel()
        for layer in learner.shared["body"].values():
            x = np.maximum(x @ layer["kernel"] + layer["bias"], 0)
        logits = (x @ learner.heads["kernel"][number] + learner.heads["bias"][number])[:, : len(task.classes)]
        assert trained.accuracy[3][number] == np.mean(logits.argmax(1) == task.test.labels)
    assert evaluate(job, job.method, trained.states[3], 3, [2])["accuracy"] == trained.accuracy[3][2:3]


def test_overlap_by_hand():
    np.testing.assert_allclose(overlap(np.array([[1, 0.5, 0], [0, 1, 0.5]])), [[1, 0.2], [0.2, 1]])


def test_an_epoch_is_one_dispatch_that_donates_its_state():
    calls = []

    def fit(trainer, state, stage, chunk, rate):
        calls.append((state, chunk))
        return jax.block_until_ready(compiled.fit(trainer, state, stage, chunk, rate))

    Trained(make_job("si", tasks=1, epochs=1), fit=fit)
    ((state, chunk),) = calls
    assert chunk.length > 40
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((state.learner.shared, state.learner.state)))
    assert not chunk.pool.inputs.is_deleted() and chunk.pool.inputs.dtype == np.uint8


def test_steps_a_dispatch_do_not_change_the_weights(monkeypatch):
    job = make_job("sgd", tasks=2, model__dropout=0.2)
    many = Trained(job)
    set_steps_per_chunk(monkeypatch, 7)
    assert Trained(job).record["params_sha256"] == many.record["params_sha256"]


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
    short, longer = (make_job(method, tasks=tasks, epochs=2, **settings) for tasks in (2, 4))
    assert Trained(longer, Trained(short).checkpoints.saved[-1]).record == Trained(longer).record


def test_a_shared_head_grows_with_new_classes():
    tasks = [digit_arrays([0, 1]), digit_arrays([2, 3, 4])]
    short, longer = (make_job("er+si", tasks[:count], scenario="class", epochs=2) for count in (1, 2))
    continued, direct = Trained(longer, Trained(short).checkpoints.saved[-1]), Trained(longer)
    np.testing.assert_allclose(flat(continued.learners[-1].shared), flat(direct.learners[-1].shared), atol=1e-5)


def test_jobs_under_vmap_match_those_alone_and_resume_exactly():
    """One stops early, so the other goes on beside an idle lane."""
    settings = [{"seeds": 0, "si__strength": 0.1, "epochs": 2}, {"seeds": 1, "si__strength": 1.0, "epochs": 3}]
    jobs = [make_job("si", tasks=2, **own) for own in settings]

    def together(starts):
        stores = [MemoryCheckpoints(start) for start in starts]
        sessions = train_stacked(jobs, stores, interval=0)
        return [flat(session.state.learner) for session in sessions], stores

    learners, stores = together([None, None])
    for job, learner in zip(jobs, learners, strict=True):
        np.testing.assert_allclose(learner, flat(Trained(job).learners[-1]), rtol=1e-2, atol=1e-3)
    assert json.loads(stores[1].saved[1].record)["cursor"]["epoch"] == 2
    resumed, _ = together([stores[0].saved[-1], stores[1].saved[1]])
    np.testing.assert_array_equal(resumed, learners)


@pytest.mark.slow
def test_four_devices():
    finished = python(ROOT / "tests" / "experiment" / "on_four_devices.py", devices=4)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("agrees") == 8
