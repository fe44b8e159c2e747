"""The methods that hold weights or outputs near the old ones."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cl_jax import Learner, ops
from cl_jax.methods.regularization import si
from tests.helpers import digit_arrays, flat, unequal_tasks
from tests.internals import context_in, first_batch
from tests.methods.helpers import ONE_STEP, examples, head_of, plain_logits, train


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
        old, new = (
            plain_logits(learner.shared["body"], head_of(learner, 0, 10), x) for learner in trained.learners[:2]
        )
        return np.abs(jax.nn.softmax(new) - jax.nn.softmax(old)).mean()

    assert drift(train(method, **{f"{method}__strength": {"lfl": 0.1, "lwf": 2}[method]})) < 0.6 * drift(sgd)


@pytest.mark.parametrize("online", [False, True])
def test_ewc_sums_each_tasks_own_fisher_without_padding(online):
    trained = train("ewc", unequal_tasks(), ewc__labels="exact", ewc__online=online, ewc__decay=0.5)
    fishers = []
    for task, classes in enumerate((3, 2)):
        learner = trained.learners[task]
        head = head_of(learner, task, classes)
        (x, _) = examples(trained.job, task)
        fishers.append(
            flat(ops.fisher_diagonal(lambda b, x, head=head: plain_logits(b, head, x), learner.shared["body"], x))
        )
    state = trained.learners[1].state["ewc"]
    (first, second) = (flat(learner.shared) for learner in trained.learners[:2])
    assert_allclose(flat(state.fisher), (0.5 if online else 1) * fishers[0] + fishers[1], rtol=1e-3, atol=1e-8)
    pull = flat(state.fisher) * second if online else fishers[0] * first + fishers[1] * second
    assert_allclose(flat(state.fisher) * flat(state.anchor), pull, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_si_follows_its_equations_in_the_third_task(optimizer):
    """Two full-batch steps by hand: the penalty acts with the second task's values, and omega never sees it."""
    settings = ONE_STEP | {"epochs": 2, "si__strength": 5, "train__optimizer": optimizer, "train__learning_rate": 0.01}
    trained = train("si", unequal_tasks(), **settings)
    before = trained.learners[1]
    (x, labels) = examples(trained.job, 2)
    shared, unravel = jax.flatten_util.ravel_pytree((before.shared["body"], head_of(before, 2, 3)))
    body = slice(flat(before.shared).size)
    gradient = jax.jit(
        jax.grad(lambda w: -jax.nn.log_softmax(plain_logits(*unravel(w), x))[np.arange(len(x)), labels].mean())
    )
    theta = np.array(shared)
    anchor = np.array(shared)
    stiffness = np.zeros(shared.size)
    stiffness[body] = 2 * 5 * flat(before.state["si"].importance)
    omega = first = second = 0
    for step in (1, 2):
        g = np.asarray(gradient(theta))
        if optimizer == "sgd":
            new = (theta - 0.01 * g + 0.01 * stiffness * anchor) / (1 + 0.01 * stiffness)
        else:
            total = g + stiffness * (theta - anchor)
            first = 0.9 * first + 0.1 * total
            second = 0.999 * second + 0.001 * total**2
            new = theta - 0.01 * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        omega = omega - g * (new - theta)
        theta = new
    gained = (np.maximum(omega, 0) / ((theta - anchor) ** 2 + 1e-3))[body]
    assert_allclose(flat(trained.learners[2].shared), theta[body], atol=2e-5)
    assert_allclose(
        flat(trained.learners[2].state["si"].importance), flat(before.state["si"].importance) + gained, atol=2e-4
    )


@pytest.mark.parametrize("keep_tasks", [True, False])
def test_imm_predicts_with_the_merge_and_trains_on_from_the_unmerged_weights(keep_tasks, sgd):
    trained, kept = (train("imm_mode", imm__keep_tasks=keep, imm__alphas=[1, 1, 2]) for keep in (keep_tasks, True))
    assert_allclose(flat(trained.learners[2].shared), flat(sgd.learners[2].shared), atol=1e-5)
    fishers = kept.learners[2].state["imm"]["moments"].fishers
    precisions = [
        alpha * (flat(jax.tree.map(lambda f, k=k: f[k], fishers)) + 1e-8) for k, alpha in enumerate([1, 1, 2])
    ]
    merged = np.average([flat(learner.shared) for learner in sgd.learners], axis=0, weights=precisions)
    deployed = trained.deployed(2).learner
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
        job.method.view(learner, None, context_in(job, learner, 1, mode)).shared for mode in ("train", "predict")
    )
    used = training["body"]["layer1"]["kernel"]
    dropped = (used == old).all(axis=1) & (new != old).any(axis=1)
    assert 0.1 < dropped.mean() < 0.45
    assert_allclose(used[~dropped], (old + (new - old) / 0.75)[~dropped], atol=1e-6)
    assert_array_equal(testing["body"]["layer1"]["kernel"], new)


def test_lwf_distils_each_old_head_under_its_own_thresholds():
    trained = train("lwf+xda", unequal_tasks()[:3], epochs=2)
    job, old, new = trained.job, *jax.device_put(trained.learners[1:])
    batch = first_batch(job, 2)
    learner = new.replace(state=new.state | {"lwf": old.state["lwf"]})

    def softened(learner, task, classes):
        h = batch.inputs.reshape(8, -1)
        for layer, phi in zip(learner.shared["body"].values(), new.state["xda"].phi, strict=True):
            h = ops.xda(ops.layer_norm(h @ layer["kernel"] + layer["bias"]), phi[task])
        return jax.nn.log_softmax(plain_logits({}, head_of(learner, task, classes), h) / 2)

    by_hand = sum(
        -(np.exp(softened(old, *head)) * softened(new, *head)).sum(axis=1).mean() for head in ((0, 3), (1, 2))
    )
    ctx = context_in(job, learner, 2, "train")
    assert_allclose(job.method.loss(learner, batch, ctx.forward(batch), ctx), by_hand, rtol=1e-4)


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_lwf_distils_only_the_old_classes(scenario):
    trained = train("lwf", [digit_arrays([0, 1]), digit_arrays([2, 3, 4])], scenario=scenario)
    job = trained.job
    learner = jax.device_put(trained.learners[0])
    batch = first_batch(job, 1)

    def distillation(weights):
        moved = learner.replace(**weights)
        ctx = context_in(job, moved, 1, "train")
        return job.method.loss(moved, batch, ctx.forward(batch), ctx)

    grads = jax.jit(jax.grad(distillation))(
        jax.tree.map(lambda w: 2 * w, {"shared": learner.shared, "heads": learner.heads})
    )
    biases = (grads["heads"] or grads["shared"]["head"])["bias"]
    assert np.flatnonzero(biases).tolist() == [0, 1]


def test_lwf_as_replay_counts_each_old_task_and_gives_new_classes_no_probability():
    tasks = [digit_arrays([0, 1]), digit_arrays([2, 3]), digit_arrays([4, 5])]
    trained = train("lwf", tasks, scenario="class", epochs=1, lwf__as_replay=True, lwf__strength=3)
    job, old, new = trained.job, *jax.device_put(trained.learners[1:])
    batch = first_batch(job, 2)
    learner = new.replace(state=old.state)
    ctx = context_in(job, learner, 2, "train")
    before, after = (plain_logits(one.shared["body"], one.shared["head"], batch.inputs) / 2 for one in (old, new))
    by_hand = -(jax.nn.softmax(before[:, :4]) * jax.nn.log_softmax(after)[:, :4]).sum(axis=1).mean()
    assert_allclose(job.method.loss(learner, batch, ctx.forward(batch), ctx), 3 * 2 * by_hand, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 6 + 2 / 10), ({"averaged": True}, (6 + 2 / 10) / 2), ({"over_integral": True}, 6 + 2 / 5)],
)
def test_si_consolidates_by_the_equations_or_as_the_authors_code_does(options, expected):
    learner = Learner(shared=np.float32(4), state=si.SIMemory(*np.float32([2, 6, 1])))
    assert si.SI(damping=1.0, **options).consolidate(learner, None).state.importance == pytest.approx(expected)


def test_mas_matches_each_examples_gradient():
    keys = jax.random.split(jax.random.key(0), 3)
    params = {"w": jax.random.normal(keys[0], (3, 4)), "b": jax.random.normal(keys[1], (4,))}
    x = jax.random.normal(keys[2], (5, 3))
    h = np.tanh(x @ params["w"] + params["b"])
    slopes = 2 * h * (1 - h**2)
    found = ops.mas_importance(lambda p, x: jnp.tanh(x @ p["w"] + p["b"]), params, x)
    assert_allclose(
        flat(found),
        flat({"w": np.abs(x[:, :, None] * slopes[:, None]).mean(0), "b": np.abs(slopes).mean(0)}),
        rtol=1e-4,
    )
