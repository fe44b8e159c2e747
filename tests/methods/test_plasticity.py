"""The methods that keep a network able to learn, and what a run measures of that."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from cl_jax import ops
from cl_jax.methods import CBP, HAT, FrozenBody, L2Init, ReDo, ShrinkPerturb, SXdA, XdG
from cl_jax.methods.plasticity.unit_reset import Usage
from tests.helpers import digits, flat
from tests.internals import Trained, batches_of_run, first_batch, make_job

X = digits()[0][:64].reshape(64, -1) / np.float32(16)
Y = digits()[1][:64]
EAGER = [CBP(rate=0.3, maturity=0), ReDo(threshold=0.9, interval=1), ShrinkPerturb(shrink=0.1, perturb=0.1)]


def begun(method, optimizer, model=None, x=X, **options):
    trainer = cl_jax.trainer(method, model or cl_jax.models.mlp([12, 8]), optimizer, outputs=10, **options)
    return trainer, trainer.begin_task(trainer.init(jax.random.key(0), x), (x, Y))


def after(steps, trainer, state, x=X):
    for _ in range(steps):
        state, _ = jax.jit(trainer.step)(state, (x, Y))
    return state


def with_dead_unit(state, unit):
    shared = jax.tree.map(np.array, state.learner.shared)
    shared["body"]["layer0"]["bias"][unit] = -100
    return state._replace(learner=state.learner.replace(shared=shared))


def test_l2_init_adds_the_distance_from_the_first_weights_to_the_gradient():
    def step_from_further_off(method):
        trainer, state = begun(method, optax.sgd(0.1))
        learner = state.learner.replace(shared=jax.tree.map(lambda w: w + 0.1, state.learner.shared))
        return after(1, trainer, state._replace(learner=learner))

    expected, found = map(step_from_further_off, ("sgd", L2Init(strength=2.0)))
    assert_allclose(flat(found.learner.shared), flat(expected.learner.shared) - 0.1 * 2.0 * 0.1, atol=1e-6)


@pytest.mark.parametrize("interval", [3, 0])
def test_shrink_and_perturb_acts_only_when_it_is_due(interval):
    trainer, start = begun(ShrinkPerturb(shrink=0.4, perturb=0.5, interval=interval), optax.sgd(0.0))
    state = after(2, trainer, start)
    assert_array_equal(flat(state.learner.shared), flat(start.learner.shared))
    state = after(2, trainer, trainer.begin_task(trainer.end_task(state, [(X, Y)]), (X, Y)))
    before, now = (own.learner.shared["body"]["layer0"]["kernel"].ravel() for own in (start, state))
    assert np.polyfit(before, now, 1)[0] == pytest.approx(0.6, abs=0.05)
    assert np.std(now - 0.6 * before) == pytest.approx(0.5 * float(before.std()), rel=0.05)


@pytest.mark.parametrize("method", [ReDo(threshold=0.0, interval=3), CBP(rate=0.09, maturity=2)], ids=type)
def test_a_dead_unit_starts_anew_with_no_effect_and_no_moments(method):
    trainer, state = begun(method, optax.adam(0.001))
    # Adam has moments for the unit from before it died.
    state = after(2, trainer, with_dead_unit(state._replace(optimizer=jax.tree.map(jnp.ones_like, state.optimizer)), 5))
    assert state.learner.shared["body"]["layer0"]["bias"][5] < -99
    before = state
    state = after(1, trainer, state)
    first, second = state.learner.shared["body"].values()
    assert first["bias"][5] == 0 and not second["kernel"][5].any() and second["kernel"][4].any()
    assert abs(first["kernel"][:, 5] - before.learner.shared["body"]["layer0"]["kernel"][:, 5]).mean() > 0.05
    for name in ("mu", "nu"):
        first, second = optax.tree.get(state.optimizer, name).shared["body"].values()
        assert not (first["kernel"][:, 5].any() or first["bias"][5] or second["kernel"][5].any())
        assert first["kernel"][:, 4].all()


def test_cbp_resets_its_share_of_the_mature_units_by_least_utility():
    method = CBP(rate=0.11, decay=0.8, maturity=3)
    random = np.random.default_rng(0)
    record = method.blank(12)
    seen = [[] for _ in range(12)]
    owed = 0.0
    resets = 0
    for _ in range(25):
        activity, outgoing = random.random((2, 12))
        record, chosen = jax.jit(method.choose)(record, Usage(activity, outgoing, np.ones(12, bool), activity))
        seen = [[*own, value] for own, value in zip(seen, activity * outgoing, strict=True)]
        mature = [unit for unit in range(12) if len(seen[unit]) > 3]
        count, owed = divmod(owed + 0.11 * len(mature), 1)
        mature.sort(key=lambda unit: np.average(seen[unit], weights=0.8 ** -np.arange(len(seen[unit]))))
        assert np.flatnonzero(chosen).tolist() == sorted(mature[: int(count)])
        seen = [[] if chosen[unit] else own for unit, own in enumerate(seen)]
        resets = resets + count
    assert resets > 15


def test_redo_judges_a_unit_by_all_steps_since_the_last_check():
    method = ReDo(threshold=0.1, interval=2)
    chosen = []
    record = method.blank(3)
    for activity in ([3, 1, 0.1], [3, 0, 0.1], [3, 0, 3], [3, 0, 3]):
        record, now = method.choose(
            record, Usage(np.float32(activity), np.ones(3), np.ones(3, bool), np.float32(activity))
        )
        chosen.append(np.flatnonzero(now).tolist())
    assert chosen == [[], [2], [], [1]]


@pytest.mark.parametrize("method", EAGER, ids=type)
@pytest.mark.parametrize("partner", [FrozenBody(), pytest.param(HAT(), marks=pytest.mark.slow)], ids=type)
def test_what_another_method_freezes_stays(method, partner):
    trainer, state = begun([method, partner], optax.sgd(0.05), steps_per_epoch=3, tasks=2)
    state = trainer.end_task(after(3, trainer, state), [(X, Y)])
    later = after(3, trainer, trainer.begin_task(state, (X, Y)))
    assert_allclose(trainer.predict(later, X, 0), trainer.predict(state, X, 0), atol=1e-3)


@pytest.mark.parametrize("method", EAGER[:2], ids=type)
@pytest.mark.parametrize("gate", [XdG(share=0.5), pytest.param(SXdA(shares=(0.5,)), marks=pytest.mark.slow)], ids=type)
def test_units_that_a_gate_has_closed_are_not_taken_for_useless(method, gate):
    trainer, start = begun([method, gate], optax.sgd(0.0))
    state = after(20, trainer, start)
    kernels = [own.learner.shared["body"]["layer0"]["kernel"] for own in (start, state)]
    own = state.learner.state[gate.name]
    opened = np.flatnonzero(own[0][0]) if gate.name == "xdg" else own.contexts.units[0][0]
    assert set() < set(np.flatnonzero(np.not_equal(*kernels).any(axis=0))) <= set(opened.tolist())


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = cl_jax.activation(nn.Conv(4, (3, 3), bias_init=lambda *_: jnp.array([0.0, 0, -100, 0]))(x))
        return nn.avg_pool(h, (2, 2), (2, 2))


def test_resetting_a_dead_channel_of_your_own_model_changes_no_output():
    images = X.reshape(-1, 8, 8, 1)
    trainer, start = begun(ReDo(threshold=0.0, interval=1), optax.sgd(0.0), Convolutional(), images)
    state = after(1, trainer, start, images)
    changed = np.not_equal(*(own.learner.shared["body"]["Conv_0"]["kernel"] for own in (start, state)))
    assert changed.any(axis=(0, 1, 2)).tolist() == [False, False, True, False]
    assert_array_equal(state.learner.heads["kernel"][0].any(axis=1), np.arange(64) % 4 != 2)
    assert_allclose(trainer.predict(state, images, 0), trainer.predict(start, images, 0), atol=1e-6)


def test_bad_requests_name_their_cause():
    with pytest.raises(cl_jax.InputError, match=r"cbp found no unit to reset: the model must call cl_jax\.activation"):
        begun("cbp", optax.sgd(0.1), nn.Sequential([nn.Dense(4), nn.relu]))
    with pytest.raises(cl_jax.InputError, match="a stream never announces"):
        make_job("shrink_perturb", stream="sharp", epochs=1, shrink_perturb__interval=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["er+l2_init+redo", "er+shrink_perturb+cbp"])
def test_a_stream_is_learned(method):
    settings = {"redo__interval": 10} if "redo" in method else {"cbp__rate": 0.002, "cbp__maturity": 10}
    job = make_job(
        method, benchmark="split_digits", scenario="class", stream="sharp", epochs=1, train__batch_size=5, **settings
    )
    record = Trained(job).record
    assert np.mean(record["accuracy"][-1]) > 0.75 and len(record["online_accuracy"]) == 5


HARSH = {"scenario": "domain", "tasks": 30, "epochs": 2, "data__test_every": 30, "train__schedule": "fixed"}
HARSH |= {
    "train__optimizer": "adam",
    "train__learning_rate": 0.02,
    "train__keep_optimizer": True,
    "model__widths": [24, 24],
}


@pytest.fixture(scope="module")
def worn_out():
    return Trained(make_job("sgd", **HARSH)).record


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("l2_init", {}),
        ("shrink_perturb", {"shrink_perturb__shrink": 0.005, "shrink_perturb__perturb": 0.1}),
        ("redo", {"redo__interval": 50}),
        ("cbp", {"cbp__rate": 0.005, "cbp__maturity": 20}),
    ],
)
def test_the_network_keeps_learning_where_plain_adam_wears_out(method, settings, worn_out):
    plain = worn_out["online_accuracy"]
    kept = Trained(make_job(method, **HARSH, **settings)).record
    assert np.mean(plain[-5:]) < np.mean(plain[:5]) - 0.05
    assert np.mean(kept["online_accuracy"][-5:]) > np.mean(plain[-5:]) + 0.05


def test_a_run_records_the_measures_that_your_own_loop_would_find():
    job = make_job("sgd", tasks=2, epochs=2, scenario="domain", train__schedule="fixed", train__balance_tail=False)
    record = Trained(job).record
    trainer = cl_jax.trainer("sgd", cl_jax.models.mlp([48, 48]), optax.sgd(0.05), outputs=10, scenario="domain")
    state = trainer.init(jax.random.key(0), np.zeros((1, *job.problem.input_shape)))
    for task in range(2):
        batches = [batch for epoch in range(2) for batch in batches_of_run(job, task, epoch)]
        hits = []
        state = trainer.begin_task(state, batches[0], classes=range(10))
        for batch in batches:
            right = trainer.predict(state, batch.inputs).argmax(axis=1) == batch.labels
            hits.append(np.average(right, weights=batch.weight))
            state, _ = jax.jit(trainer.step)(state, batch)
        assert record["online_accuracy"][task] == pytest.approx(np.mean(hits), abs=1e-3)

    layers = [np.asarray(first_batch(job, 1, "test", 256).inputs).reshape(256, -1)]
    for layer in state.learner.shared["body"].values():
        layers.append(np.maximum(layers[-1] @ layer["kernel"] + layer["bias"], 0))
    expected = ops.dormant_share(layers[1:]), ops.effective_rank(layers[-1]), abs(flat(state.learner.shared)).mean()
    assert_allclose([record[key][1] for key in ("dormant_share", "effective_rank", "weight_size")], expected, 2e-3)
