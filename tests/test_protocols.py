"""Today's papers' splits, schedules, metrics, network and methods."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose
from scipy import ndimage

import cl_jax
from cl_jax import ops
from cl_jax.data.tasks.curriculum import _rotation
from cl_jax.experiment.request.request import make_request
from tests.helpers import ROOT, SMALL, Trained, digit_arrays, flat, make_job, python, results_in, unequal_tasks

slow = pytest.mark.slow


def classes(**settings):
    return [
        "".join(task.classes) for task in make_job("sgd", benchmark="split_digits", scenario="class", **settings).tasks
    ]


def test_classes_come_in_the_order_and_the_groups_that_are_asked_for():
    assert classes(class_order="icarl") == ["42", "76", "03", "58", "91"]
    assert classes(class_order="9, 8,7,6,5,4,3,2,1,0", task_sizes=[4, 3]) == ["9876", "543", "210"]
    assert classes(class_order="natural", task_sizes=[3, 2]) == ["012", "34", "56", "78", "9"]
    assert classes(class_order="natural", task_sizes=[3, 2], tasks=2) == ["012", "34"]
    assert [*map(len, classes(task_sizes=[6, 2], seeds=[3]))] == [6, 2, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_order": "0,1,2"}, "has '3' 0 times"),
        ({"class_order": "0,ten"}, "unknown class 'ten'"),
        ({"task_sizes": [8, 4]}, "adds up to 12"),
        ({"train__schedule": "step"}, "need each other"),
        ({"data__valid_share": 0, "train__schedule": "plateau"}, "needs validation data"),
        ({"data__valid_share": 0, "train__learning_rate": [0.1, 0.2]}, "a sweep chooses on validation"),
        ({"augment": ["blur"]}, "unknown augmentation"),
        ({"augment": ["jax.numpy:add"]}, "fails on a key and one example"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(cl_jax.InputError, match=message):
        classes(**settings)


def test_a_rotation_matches_scipys():
    image = np.pad(np.random.default_rng(0).integers(1, 256, (20, 20)), 4)
    turned = ndimage.rotate(image, 37, reshape=False, order=0)
    assert np.mean(image.ravel()[_rotation(28, 37)] == turned.ravel()) > 0.99


def test_schedules_the_first_tasks_own_and_no_validation_split():
    def rates(**settings):
        job = make_job("sgd", unequal_tasks()[:2], data__valid_share=0, train__learning_rate=0.1, **settings)
        assert len(job.tasks[0].train.rows) == len(unequal_tasks()[0]["y_train"])
        return [entry["rate"] for entry in Trained(job).record["history"]]

    step = {"train__schedule": "step", "train__milestones": [1, 3], "train__rate_divisor": 10}
    first = {"train__first_epochs": 3, "train__first_learning_rate": 0.2, "train__first_milestones": [2]}
    assert_allclose(rates(**step, **first), [0.2, 0.2, 0.02, 0.1, 0.01, 0.01, 0.001])
    assert_allclose(rates(train__schedule="cosine"), [0.1, 0.0853553, 0.05, 0.0146447] * 2, rtol=1e-5)


def test_the_three_means_differ_on_uneven_tasks(cli):
    assert_allclose(ops.pooled_accuracy([[0.9, np.nan], [0.5, 1.0]], [30, 10]), [0.9, 0.625])
    job = [
        "--method",
        "sgd",
        "--benchmark",
        "split_digits",
        "--scenario",
        "class",
        "--task-sizes",
        6,
        2,
        "--out",
        "run",
    ]
    job += ["--epochs", 1, "--reference", "none", "--set", "model.widths=[48,48]"]
    output, (run,) = cli(*job)[1], results_in("run")["runs"]
    counts = [task["n_test"] for task in run["tasks"]]
    pooled = [np.dot(row[: t + 1], counts[: t + 1]) / sum(counts[: t + 1]) for t, row in enumerate(run["accuracy"])]
    assert (run["pooled_accuracy"], run["average_incremental_accuracy"]) == pytest.approx((pooled[-1], np.mean(pooled)))
    assert abs(run["pooled_accuracy"] - run["average_accuracy"]) > 0.02
    assert "average incremental: the mean of the pooled" in output and cli(*job)[1] == output


def test_the_resnet_matches_flaxs_layers_and_ignores_padding():
    model, x = cl_jax.models.resnet18([4, 6]), jax.random.normal(jax.random.key(0), (5, 9, 9, 3))
    params, stats = model.init(jax.random.key(1), x)

    def unit(name, x, stride=1):
        side, _, _, width = (own := params[name])["kernel"].shape
        z = nn.Conv(width, (side, side), stride, side // 2, use_bias=False).apply(
            {"params": {"kernel": own["kernel"]}}, x
        )
        return (z - z.mean((0, 1, 2))) / jnp.sqrt(z.var((0, 1, 2)) + 1e-5), z

    @jax.jit
    def obvious(x):
        h = nn.relu(unit("stem", x)[0])
        for index, stride in enumerate([1, 1, 2, 1]):
            shortcut = unit(f"block{index}shortcut", h, stride)[0] if stride > 1 else h
            h = nn.relu(shortcut + unit(f"block{index}b", nn.relu(unit(f"block{index}a", h, stride)[0]))[0])
        return h.mean((1, 2)), unit("stem", x)[1]

    features, new = jax.jit(model.apply, static_argnums=5)(params, stats, x, jnp.array([1.0, 1, 1, 1, 0]), None, True)
    expected, z = obvious(x[:4])
    assert_allclose(features[:4], expected, atol=1e-4)
    assert_allclose(new["stem"]["variance"], 0.9 + 0.1 * z.var((0, 1, 2), ddof=1), rtol=1e-5)
    shapes = jax.eval_shape(cl_jax.models.resnet18().init, jax.random.key(0), x)[0]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 11_173_962 - 5130  # the usual count, less the head


@slow
@pytest.mark.parametrize(("method", "scenario"), [("si_xda", "task"), ("er", "class"), ("icarl", "class")])
def test_a_resnet_learns_with_augmentation_and_resumes_exactly(method, scenario):
    pytest.importorskip("dm_pix")
    own = {"model__kind": "resnet18", "model__widths": [8, 16], "augment": ["crop"], "train__learning_rate": 0.1}
    job = make_job(method, unequal_tasks()[:2], scenario=scenario, epochs=8, **own)
    whole = Trained(job, interval=0)
    assert min(row[-1] for row in whole.accuracy) > 0.75 and (scenario == "task" or whole.accuracy[1][0] > 0.75)
    assert Trained(job, whole.checkpoints.saved[-6]).record == whole.record


def test_augmentation_is_fresh_for_replayed_examples_and_never_stored_or_evaluated():
    seen = []

    def marked(key, x):
        jax.debug.callback(lambda x, mark: seen.append((float(x[0]), float(mark))), x, mark := jax.random.uniform(key))
        return x + mark

    trainer = cl_jax.trainer(
        "er", cl_jax.models.mlp([4]), optax.sgd(0.1), outputs=2, augment=marked, settings={"er.capacity": 2}
    )
    old, new = ((jnp.full((2, 3), value), jnp.arange(2)) for value in (5.0, 7.0))
    state = trainer.begin_task(trainer.init(jax.random.key(0), old[0]), old)
    state = trainer.begin_task(trainer.end_task(jax.jit(trainer.step)(state, old)[0], [old]), new)
    jax.effects_barrier()
    seen.clear()
    for _ in range(2):
        state, _ = jax.jit(trainer.step)(state, new)
    jax.block_until_ready(trainer.predict(state, new[0], task=1))
    jax.effects_barrier()
    assert sorted(value for value, _ in seen) == [5] * 4 + [7] * 4 and len({mark for _, mark in seen}) == 8


def test_a_balanced_buffer_keeps_each_classs_lowest_lots():
    random, slots = np.random.default_rng(0), jax.jit(ops.balanced_slots)
    labels, lots = random.permutation([0] * 200 + [1] * 37 + [2] * 3), random.random(240).astype(np.float32)
    kept, kept_lots = np.zeros(21, int), np.full(21, 2, np.float32)
    for start in range(0, 240, 8):
        new, new_lots = np.append(labels[start : start + 8], 0), np.append(lots[start : start + 8], np.float32(2))
        places = np.asarray(slots(kept, kept_lots, new, new_lots))
        kept[places[places < 21]], kept_lots[places[places < 21]] = new[places < 21], new_lots[places < 21]
        assert np.all(kept_lots[: start + 8] <= 1) and places[-1] == 21
    for label, count in enumerate([9, 9, 3]):
        assert sorted(kept_lots[kept == label]) == sorted(lots[labels == label])[:count]


def test_herding_matches_the_papers_loop():
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(40, 5)).astype(np.float32), random.permutation([0] * 20 + [2] * 3 + [3] * 17)
    expected = np.full(40, 6)
    for label in (0, 2):
        rows, chosen = list(np.flatnonzero(labels == label)), []
        while len(chosen) < min(6, len(rows)):
            gaps = {
                r: np.linalg.norm(features[rows].mean(0) - features[[*chosen, r]].mean(0))
                for r in rows
                if r not in chosen
            }
            chosen.append(min(gaps, key=gaps.get))
        expected[chosen] = range(len(chosen))
    assert ops.herding_ranks(features, labels, 3, 6).tolist() == expected.tolist()


def test_mas_matches_each_examples_gradient():
    keys = jax.random.split(jax.random.key(0), 3)
    params, x = (
        {"w": jax.random.normal(keys[0], (3, 4)), "b": jax.random.normal(keys[1], (4,))},
        jax.random.normal(keys[2], (5, 3)),
    )
    h = np.tanh(x @ params["w"] + params["b"])
    slopes = 2 * h * (1 - h**2)
    found = ops.mas_importance(lambda p, x: jnp.tanh(x @ p["w"] + p["b"]), params, x)
    assert_allclose(
        flat(found),
        flat({"w": np.abs(x[:, :, None] * slopes[:, None]).mean(0), "b": np.abs(slopes).mean(0)}),
        rtol=1e-4,
    )


def test_er_aces_new_examples_leave_the_old_outputs_alone():
    def outputs_moved(method, **settings):
        model = cl_jax.models.mlp([8])
        trainer = cl_jax.trainer(method, model, optax.sgd(0.1), outputs=5, scenario="class", settings=settings)
        # The stored inputs are 0, and so are their features: replay cannot move the head's kernel.
        old, new = (jnp.zeros((2, 3)), jnp.array([0, 1])), (jnp.eye(3)[:2], jnp.array([2, 3]))
        state = trainer.end_task(
            trainer.begin_task(trainer.init(jax.random.key(0), old[0]), old, classes=[0, 1]), [old]
        )
        state = trainer.begin_task(state, new, classes=[2, 3, 4])
        before, after = (own.learner.shared["head"]["kernel"] for own in (state, jax.jit(trainer.step)(state, new)[0]))
        return (np.abs(after - before).max(axis=0) > 1e-7).tolist()

    assert outputs_moved("er_ace") == [False, False, True, True, True] and outputs_moved("er") == [True] * 5
    assert outputs_moved("er_ace", **{"er_ace.only_present": True}) == [False, False, True, True, False]


def test_icarl_shares_its_room_and_predicts_by_the_nearest_mean_of_exemplars():
    trained = Trained(make_job("icarl", unequal_tasks(), scenario="class", icarl__capacity=60, icarl__candidates=400))
    first, last = (learner.state["icarl"] for learner in (trained.learners[0], trained.learners[-1]))
    assert (
        np.bincount(first.examples["labels"]).tolist() == [20] * 3
        and np.bincount(last.examples["labels"]).tolist() == [6] * 10
    )
    assert np.array_equal(
        last.examples["inputs"][last.examples["labels"] == 0],
        first.examples["inputs"][first.examples["labels"] == 0][:6],
    )
    h = last.examples["inputs"].reshape(60, -1)
    for layer in trained.learners[-1].shared["body"].values():
        h = np.maximum(h @ layer["kernel"] + layer["bias"], 0)
    means = ops.unit_length(np.array([ops.unit_length(h[last.examples["labels"] == c]).mean(0) for c in range(10)]))
    outputs = trained.outputs(task=0, after=3)
    nearest = np.linalg.norm(ops.unit_length(outputs.features)[:, None] - means, axis=2).argmin(1)
    assert np.array_equal(outputs.logits.argmax(1), nearest) and np.mean(trained.accuracy[-1]) > 0.75


@slow
def test_trials_in_other_processes_give_the_serial_results(cli):
    np.savez("digits.npz", **digit_arrays(range(4)))
    job = ["--method", "sgd", "si", "--data", "digits.npz", "--tasks", 2, "--seeds", 0, 1, "--epochs", 2]
    job += ["--set", "si.strength=0.1,10", f"model.widths={SMALL['model.widths']}"]
    spread = python(ROOT / "run.py", *job, "--jobs", 2, "--out", "spread")
    assert spread.returncode == 0 and "6 trials run in 2 jobs" in spread.stderr and "done: acc" not in spread.stderr
    assert cli(*job, "--out", "serial")[0] == 0
    for method, key in itertools.product(["sgd", "si"], ["runs", "sweep"]):
        assert results_in(f"spread/{method}")[key] == results_in(f"serial/{method}")[key]


@pytest.mark.parametrize(
    "path", sorted((ROOT / "experiments" / "protocols").glob("*.toml")), ids=lambda path: path.stem
)
def test_each_protocol_file_is_a_valid_request(path):
    assert "cifar" in make_request({}, path).get("benchmark")
