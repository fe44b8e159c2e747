"""What sets each method apart, and the faults that similar libraries have had."""

import jax
import jax.flatten_util
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cl_jax import InputError, Learner, Strategy, ops
from cl_jax.experiment import loop as scheduler
from cl_jax.experiment.job.batches import index_batches
from cl_jax.experiment.evaluation.accuracy import deploy
from cl_jax.experiment.custom import Custom
from cl_jax.methods.regularization import si
from tests.helpers import Trained, digit_arrays, flat, make_job, unequal_tasks

ONE_STEP = {"train__batch_size": 512, "epochs": 1, "train__schedule": "fixed"}


def train(method, data=None, **settings):
    return Trained(make_job(method, data, **({} if data else {"tasks": 3}) | settings))


def examples(job, task):
    rows, labels = job.tasks[task].train
    return job.tables.normalise(job.feed.resident.inputs[rows], task), labels


def plain_logits(body, head, x):
    for layer in body.values():
        x = jax.nn.relu(x.reshape(len(x), -1) @ layer["kernel"] + layer["bias"])
    return x @ head["kernel"] + head["bias"]


def head_of(learner, task, classes):
    return {"kernel": learner.heads["kernel"][task, :, :classes], "bias": learner.heads["bias"][task, :classes]}


@pytest.fixture(scope="module")
def sgd():
    return train("sgd")


@pytest.mark.parametrize("method", ["ewc", "si"])
def test_strength_zero_is_sgd_and_the_default_is_not(method, sgd):
    assert_allclose(
        flat(train(method, **{f"{method}__strength": 0}).learners[2].shared), flat(sgd.learners[2].shared), atol=1e-5
    )
    assert np.abs(flat(train(method).learners[2].shared) - flat(sgd.learners[2].shared)).max() > 0.01


@pytest.mark.parametrize("method", ["ewc", "si"])
def test_a_huge_strength_stays_finite_and_keeps_the_first_task(method, sgd):
    accuracy = train(method, **{f"{method}__strength": 1e9}).accuracy
    assert accuracy[2][0] > accuracy[0][0] - 0.01 > sgd.accuracy[2][0]


@pytest.mark.parametrize("method", ["ewc", "si", "er", "derpp", "agem", "imm_mode"])
@pytest.mark.slow
def test_keeps_more_of_the_first_task_than_sgd_in_a_shared_head(method):
    plain, protected = (train(name, scenario="domain").accuracy[2][0] for name in ("sgd", method))
    assert protected > plain + 0.03


@pytest.mark.parametrize("method", ["lfl", "lwf"])
def test_distillation_holds_the_old_heads_answers_on_new_data(method, sgd):
    def drift(trained):
        x, _ = examples(trained.job, 1)
        old, new = (plain_logits(learner.shared["body"], head_of(learner, 0, 10), x) for learner in trained.learners[:2])
        return np.abs(jax.nn.softmax(new) - jax.nn.softmax(old)).mean()

    assert drift(train(method, **{f"{method}__strength": {"lfl": 0.1, "lwf": 2}[method]})) < 0.6 * drift(sgd)


@pytest.mark.parametrize("online", [False, True])
def test_ewc_sums_each_tasks_own_fisher_without_padding(online):
    trained = train("ewc", unequal_tasks(), ewc__labels="exact", ewc__online=online, ewc__decay=0.5)
    fishers = []
    for task, classes in enumerate((3, 2)):
        learner = trained.learners[task]
        head, (x, _) = head_of(learner, task, classes), examples(trained.job, task)
        fishers.append(
            flat(ops.fisher_diagonal(lambda b, x, head=head: plain_logits(b, head, x), learner.shared["body"], x))
        )
    state, (first, second) = (
        trained.learners[1].state["ewc"],
        (flat(learner.shared) for learner in trained.learners[:2]),
    )
    assert_allclose(flat(state.fisher), (0.5 if online else 1) * fishers[0] + fishers[1], rtol=1e-3, atol=1e-8)
    pull = flat(state.fisher) * second if online else fishers[0] * first + fishers[1] * second
    assert_allclose(flat(state.fisher) * flat(state.anchor), pull, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_si_follows_its_equations_in_the_third_task(optimizer):
    """Two full-batch steps by hand: the penalty acts with the second task's values, and omega never sees it."""
    settings = ONE_STEP | {"epochs": 2, "si__strength": 5, "train__optimizer": optimizer, "train__learning_rate": 0.01}
    trained = train("si", unequal_tasks(), **settings)
    before, (x, labels) = trained.learners[1], examples(trained.job, 2)
    shared, unravel = jax.flatten_util.ravel_pytree((before.shared["body"], head_of(before, 2, 3)))
    body = slice(flat(before.shared).size)
    gradient = jax.jit(
        jax.grad(lambda w: -jax.nn.log_softmax(plain_logits(*unravel(w), x))[np.arange(len(x)), labels].mean())
    )
    theta, anchor, stiffness = np.array(shared), np.array(shared), np.zeros(shared.size)
    stiffness[body] = 2 * 5 * flat(before.state["si"].importance)
    omega = first = second = 0
    for step in (1, 2):
        g = np.asarray(gradient(theta))
        if optimizer == "sgd":
            new = (theta - 0.01 * g + 0.01 * stiffness * anchor) / (1 + 0.01 * stiffness)
        else:
            total = g + stiffness * (theta - anchor)
            first, second = 0.9 * first + 0.1 * total, 0.999 * second + 0.001 * total**2
            new = theta - 0.01 * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        omega, theta = omega - g * (new - theta), new
    gained = (np.maximum(omega, 0) / ((theta - anchor) ** 2 + 1e-3))[body]
    assert_allclose(flat(trained.learners[2].shared), theta[body], atol=2e-5)
    assert_allclose(
        flat(trained.learners[2].state["si"].importance), flat(before.state["si"].importance) + gained, atol=2e-4
    )


def test_xda_starts_at_the_first_batchs_means_layer_after_layer():
    trained = train("xda", unequal_tasks(), **ONE_STEP)
    x, state = np.asarray(examples(trained.job, 1)[0]).reshape(-1, 64), trained.learners[1].state["xda"]
    for site, layer in enumerate(trained.learners[0].shared["body"].values()):
        z = x @ layer["kernel"] + layer["bias"]
        h = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-5)
        assert_allclose([state.phi[site][1], state.mu[site][1]], [h.mean(0)] * 2, atol=1e-4)
        x = np.where(h >= h.mean(0), h, 0)


def test_xda_moves_only_the_current_context_and_only_by_its_penalty():
    free, still = (train("xda", xda__strength=strength).learners for strength in (10, 0))
    first, last = free[0].state["xda"], free[2].state["xda"]
    assert_array_equal(
        flat(jax.tree.map(lambda stack: stack[0], first)), flat(jax.tree.map(lambda stack: stack[0], last))
    )
    distance, distance_without = (np.abs(s.phi[0][0] - s.mu[0][0]).mean() for s in (first, still[0].state["xda"]))
    assert distance > distance_without + 0.02
    unmoved = train("xda", xda__strength=0, xda__momentum=1).learners[0].state["xda"]
    assert_array_equal(unmoved.phi[0], unmoved.mu[0])
    assert_array_equal(unmoved.phi[0], still[0].state["xda"].phi[0])


@pytest.mark.slow
def test_self_prediction_trains_like_xda_and_reports_both_figures():
    given, inferred = train("si_xda"), train("si_cos_axda", axda__compare=True)
    readouts = inferred.record["readouts"]
    assert inferred.record["params_sha256"] == given.record["params_sha256"]
    assert readouts["task_given"]["accuracy"] == given.accuracy
    assert set(readouts) == {"per_example", "task_given", "abs", "mse", "abs_per_example", "mse_per_example"}
    confusion = np.array(readouts["per_example"]["task_confusion"])
    assert_allclose(confusion.sum(axis=1), 1)
    assert 0.8 < readouts["per_example"]["task_identification"][-1] == pytest.approx(confusion.trace() / 3)
    assert np.shape(readouts["per_example"]["layer_identification"]) == (3, 2)


def test_per_example_prediction_never_reads_the_task():
    trained = train("si_cos_axda", unequal_tasks(), scenario="class")
    job = trained.job
    ctx = job.network.context(job.method, jax.device_put(trained.learners[3]), job.clock(3), "predict")
    batch = job.tables.batch(job.feed.resident, index_batches({0: job.tasks[0].test}, 8, 8)[0], False)
    assert_array_equal(ctx.forward(batch).logits, ctx.forward(batch.replace(task=np.int32(2))).logits)


@pytest.mark.parametrize("method", ["sgd_f", "pnn", "pathnet", "packnet"])
@pytest.mark.slow
def test_old_logits_stay_bit_identical_under_adam_and_weight_decay(method):
    extra = {"pathnet__generations": 2} if method == "pathnet" else {}
    trained = train(method, train__optimizer="adam", train__weight_decay=0.1, train__keep_optimizer=True, **extra)
    for task in (0, 1):
        assert_array_equal(trained.outputs(task, after=task).logits, trained.outputs(task, after=2).logits)
    assert trained.accuracy[2][:2] == [trained.accuracy[0][0], trained.accuracy[1][1]]


def test_packnet_hands_on_its_share_of_each_layer():
    owners = train("packnet", packnet__prune=0.5).learners[2].state["packnet"]["body"]["layer1"]
    assert_array_equal(np.bincount(owners["kernel"].ravel()) / 48**2, [1 / 2, 1 / 4, 1 / 8, 1 / 8])
    assert not owners["bias"].any()


def test_hat_forgets_little_and_its_stress_tests_act():
    stresses = [{}, {"hat__exhaust": 0.9}, {"hat__protect_last": 1}]
    plain, exhausted, released = runs = [train("hat", epochs=10, **stress) for stress in stresses]
    capacities = [np.array(run.record["diagnostics"]["hat.capacity"]) for run in runs]
    assert abs(plain.accuracy[2][0] - plain.accuracy[0][0]) < 0.005
    assert (np.diff(capacities[0], axis=0) >= 0).all()
    assert capacities[0][0].max() < 0.89 < capacities[1][0].min()
    assert exhausted.accuracy[2][2] < plain.accuracy[2][2]
    assert (capacities[2][2] < capacities[0][2]).all()
    assert released.accuracy[2][0] < plain.accuracy[2][0]


@pytest.mark.parametrize("keep_tasks", [True, False])
def test_imm_predicts_with_the_merge_and_trains_on_from_the_unmerged_weights(keep_tasks, sgd):
    trained, kept = (train("imm_mode", imm__keep_tasks=keep, imm__alphas=[1, 1, 2]) for keep in (keep_tasks, True))
    assert_allclose(flat(trained.learners[2].shared), flat(sgd.learners[2].shared), atol=1e-5)
    job, fishers = trained.job, kept.learners[2].state["imm"]["moments"].fishers
    precisions = [
        alpha * (flat(jax.tree.map(lambda f, k=k: f[k], fishers)) + 1e-8) for k, alpha in enumerate([1, 1, 2])
    ]
    merged = np.average([flat(learner.shared) for learner in sgd.learners], axis=0, weights=precisions)
    deployed = deploy(job.network, job.method, job.tables, trained.learners[2], job.clock(2))
    assert_allclose(flat(deployed.shared), merged, atol=1e-4)
    assert_array_equal(flat(deployed.heads), flat(trained.learners[2].heads))


def test_imm_transfers_change_how_far_the_weights_move():
    def moved(**transfers):
        learners = train("imm_mean", tasks=2, **transfers).learners
        return np.linalg.norm(flat(learners[1].shared) - flat(learners[0].shared))

    assert moved(imm__l2_transfer=True, imm__l2_strength=0.1) < 0.7 * moved() < moved(imm__weight_transfer=False) / 2


def test_drop_transfer_trains_with_each_unit_at_its_old_weights_or_beyond_its_new_ones():
    trained = train("imm_mean", tasks=2, imm__drop_transfer=True, imm__drop_rate=0.25)
    job, old, new = trained.job, *jax.device_put(trained.learners)
    learner = new.replace(state=old.state)
    old, new = (learner.shared["body"]["layer1"]["kernel"] for learner in (old, new))
    training, testing = (
        job.method.view(learner, None, job.network.context(job.method, learner, job.clock(1), mode)).shared
        for mode in ("train", "predict")
    )
    used = training["body"]["layer1"]["kernel"]
    dropped = (used == old).all(axis=1) & (new != old).any(axis=1)
    assert 0.1 < dropped.mean() < 0.45
    assert_allclose(used[~dropped], (old + (new - old) / 0.75)[~dropped], atol=1e-6)
    assert_array_equal(testing["body"]["layer1"]["kernel"], new)


def test_lwf_distils_each_old_head_under_its_own_thresholds():
    trained = train("lwf+xda", unequal_tasks()[:3], epochs=2)
    job, old, new = trained.job, *jax.device_put(trained.learners[1:])
    batch = job.tables.batch(job.feed.resident, index_batches({2: job.tasks[2].train}, 8, 8)[0], False)
    learner = new.replace(state=new.state | {"lwf": old.state["lwf"]})

    def softened(learner, task, classes):
        h = batch.inputs.reshape(8, -1)
        for layer, phi in zip(learner.shared["body"].values(), new.state["xda"].phi, strict=True):
            h = ops.xda(ops.layer_norm(h @ layer["kernel"] + layer["bias"]), phi[task])
        return jax.nn.log_softmax(plain_logits({}, head_of(learner, task, classes), h) / 2)

    by_hand = sum(
        -(np.exp(softened(old, *head)) * softened(new, *head)).sum(axis=1).mean() for head in ((0, 3), (1, 2))
    )
    ctx = job.network.context(job.method, learner, job.clock(2), "train")
    assert_allclose(job.method.loss(learner, batch, ctx.forward(batch), ctx), by_hand, rtol=1e-4)


@pytest.mark.parametrize("own", [False, True])
def test_weight_decay_leaves_the_thresholds_alone(own):
    decay = {"custom": Custom(optimizer=optax.adamw(0.01, weight_decay=1.0))} if own else {"train__weight_decay": 0.1}
    state = train("xda", tasks=1, xda__strength=0, xda__momentum=1, **decay).learners[0].state["xda"]
    assert_array_equal(flat(state.phi), flat(state.mu))


@pytest.mark.parametrize("epochs", [1, 4, 9])
def test_pathnet_keeps_to_its_epochs(epochs):
    history = train("pathnet", tasks=1, epochs=epochs, data__train_per_task=64).record["history"]
    assert epochs - 1 <= len(history) <= epochs and history


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_lwf_distils_only_the_old_classes(scenario):
    trained = train("lwf", [digit_arrays([0, 1]), digit_arrays([2, 3, 4])], scenario=scenario)
    job, learner = trained.job, jax.device_put(trained.learners[0])
    batch = job.tables.batch(job.feed.resident, index_batches({1: job.tasks[1].train}, 8, 8)[0], False)

    def distillation(weights):
        learner = learner.replace(**weights)
        ctx = job.network.context(job.method, learner, job.clock(1), "train")
        return job.method.loss(learner, batch, ctx.forward(batch), ctx)

    grads = jax.jit(jax.grad(distillation))(
        jax.tree.map(lambda w: 2 * w, {"shared": learner.shared, "heads": learner.heads})
    )
    biases = (grads["heads"] or grads["shared"]["head"])["bias"]
    assert np.flatnonzero(biases).tolist() == [0, 1]


def test_lwf_as_replay_counts_each_old_task_and_gives_new_classes_no_probability():
    tasks = [digit_arrays([0, 1]), digit_arrays([2, 3]), digit_arrays([4, 5])]
    trained = train("lwf", tasks, scenario="class", epochs=1, lwf__as_replay=True, lwf__strength=3)
    job, old, new = trained.job, *jax.device_put(trained.learners[1:])
    batch = job.tables.batch(job.feed.resident, index_batches({2: job.tasks[2].train}, 8, 8)[0], False)
    learner = new.replace(state=old.state)
    ctx = job.network.context(job.method, learner, job.clock(2), "train")
    before, after = (plain_logits(one.shared["body"], one.shared["head"], batch.inputs) / 2 for one in (old, new))
    by_hand = -(jax.nn.softmax(before[:, :4]) * jax.nn.log_softmax(after)[:, :4]).sum(axis=1).mean()
    assert_allclose(job.method.loss(learner, batch, ctx.forward(batch), ctx), 3 * 2 * by_hand, rtol=1e-4)


def test_one_new_class_a_task_needs_rehearsal_and_never_predicts_unseen_classes():
    settings = {"benchmark": "split_digits", "scenario": "class", "data__classes_per_task": 1, "tasks": 4, "epochs": 8}
    plain, rehearsed = train("sgd", **settings), train("er", **settings)
    assert np.mean(plain.accuracy[3]) < 0.5 < 0.9 < np.mean(rehearsed.accuracy[3])
    probabilities = jax.nn.softmax(rehearsed.outputs(task=2, after=2).logits)
    assert (probabilities[:, :3] > 0).all() and not probabilities[:, 3:].any()


def test_the_buffer_holds_real_examples_of_every_task():
    trained = train("er", unequal_tasks(), er__capacity=200)
    buffer, sizes = trained.learners[3].state["er"], [len(task.train.rows) for task in trained.job.tasks]
    assert buffer.offered == sum(sizes)
    assert len(np.unique(buffer.examples["inputs"], axis=0)) == 200
    assert_allclose(np.bincount(buffer.examples["task"]) / 200, np.divide(sizes, sum(sizes)), atol=0.07)


@pytest.mark.parametrize("method", ["er+ewc+xda", "derpp+si"])
def test_padding_reaches_no_statistic(method, monkeypatch):
    job = make_job(method, unequal_tasks()[:2], epochs=2)
    clean = Trained(job)

    def other_padding(*arguments):
        batches = index_batches(*arguments)
        batches[batches[..., 3] == 0, :2] = (5, 1)
        return batches

    monkeypatch.setattr(scheduler, "index_batches", other_padding)
    assert_array_equal(flat(Trained(job).learners[1]), flat(clean.learners[1]))


@pytest.mark.parametrize("scenario", ["domain", "class"])
@pytest.mark.parametrize("method", ["pnn", "pathnet", "packnet", "hat", "xdg", "xda", "er+si_xdg"])
def test_methods_that_need_the_task_name_one_that_fits(method, scenario):
    with pytest.raises(InputError, match="needs the task at test time") as refusal:
        make_job(method, scenario=scenario)
    suggested = str(refusal.value).split("Use ")[1].split(",")[0]
    make_job(suggested, scenario=scenario)


@pytest.mark.parametrize(
    "method", ["xda+ln", "er+agem", "pnn+ewc", "joint+si", "hat+imm_mean", "ewc+ewc_xda", "hat+ln", "hat+xda"]
)
def test_combinations_that_cannot_work_are_refused_with_the_reason(method):
    with pytest.raises(InputError, match=r"cannot be combined with \w+: .+\. Use \w+"):
        make_job(method)


def test_compound_names_are_compositions():
    assert make_job("ewc_xda").method == make_job("xda+ewc").method


def test_a_part_that_does_nothing_changes_nothing(sgd):
    class Idle(Strategy):
        pass

    assert train("sgd", custom=Custom(strategies=(Idle(),))).record == sgd.record


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 6 + 2 / 10), ({"averaged": True}, (6 + 2 / 10) / 2), ({"over_integral": True}, 6 + 2 / 5)],
)
def test_si_consolidates_by_the_equations_or_as_the_authors_code_does(options, expected):
    learner = Learner(shared=np.float32(4), state=si.State(*np.float32([2, 6, 1])))
    assert si.SI(damping=1.0, **options).consolidate(learner, None).state.importance == pytest.approx(expected)
