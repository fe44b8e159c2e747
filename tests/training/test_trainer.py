"""The public step, in a user's own loop."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from tests.helpers import CLOSED_FORMS, METHODS, flat, learned_by, resumed_run, small_run, spied_batches, unequal_tasks
from tests.loops import TASKS, X, Y, accuracy, learn, make

SEVERAL_STAGES = ("joint", "lwf", "packnet", "pathnet", "gdumb", *CLOSED_FORMS)


@pytest.mark.parametrize("method", ["ewc_xda", *(pytest.param(m, marks=pytest.mark.slow) for m in ("si", "er", "hat"))])
@pytest.mark.slow
def test_a_short_loop_gives_the_parameters_of_run(method):
    settings = {"ewc_xda": {"ewc.labels": "sampled"}}.get(method, {})
    fixed = {"train__schedule": "fixed", "train__balance_tail": False, "model__dropout": 0.1}
    options = {"epochs": 2, "seeds": 7, **fixed}
    run, steps = spied_batches("sgd", unequal_tasks()[:3], **options)  # All methods see the same batches.
    small_run(method, unequal_tasks()[:3], out="run", **options, **settings)

    model = cl_jax.models.mlp([48, 48], dropout=0.1)
    trainer = cl_jax.trainer(method, model, optax.sgd(0.05), outputs=3, sgd_rate=0.05, settings=settings)
    state = trainer.init(jax.random.key(7), steps[0][1][0])
    for number, task in enumerate(run["tasks"]):
        batches = [batch for of_task, batch in steps if of_task == number]
        first_epoch = batches[: len(batches) // 2]
        state = trainer.begin_task(state, batches[0], classes=task["outputs"], steps_per_epoch=len(first_epoch))
        for batch in batches:
            state, _ = jax.jit(trainer.step)(state, batch)
        state = trainer.end_task(state, first_epoch)

    expected = learned_by(cl_jax.load("run"))
    assert_allclose(flat(state.learner.shared), flat(expected.shared), atol=1e-6)
    assert_allclose(state.learner.heads["kernel"][:3], expected.heads["kernel"], atol=1e-6)


@pytest.mark.parametrize("method", ["sgd_f", "derpp+xdg", "agem+lfl", "imm_mode+ln", "si_cos_axda", "pnn", "ewc_1xda"])
@pytest.mark.slow
def test_a_method_learns_as_its_state_grows_and_predicts_within_a_task(method):
    trainer = make(method, settings={"xdg.share": 0.3} if "xdg" in method else {})
    state = learn(trainer, TASKS[:1], epochs=3)
    assert len(state.learner.heads["bias"]) == 1 and accuracy(trainer, state, 0) > 0.7
    state = trainer.begin_task(state, TASKS[1][0])
    for batch in TASKS[1] * 4:
        state, metrics = jax.jit(trainer.step)(state, batch)
    assert accuracy(trainer, state, 1) > 0.6 and metrics["accuracy"] > 0.6 and metrics["loss"] < 1.5
    state = trainer.end_task(state, iter(TASKS[1]))
    assert min(accuracy(trainer, state, task, given="axda" not in method) for task in (0, 1)) > 0.5


@pytest.mark.parametrize("method", [name for name in METHODS if name not in SEVERAL_STAGES])
def test_every_method_of_one_stage_keeps_its_shapes_in_a_step(method):
    trainer = make(method, tasks=2)

    def one_task(key):
        begun = trainer.begin_task(trainer.init(key, X[:1]), TASKS[0][0])
        return begun, trainer.end_task(trainer.step(begun, TASKS[0][0])[0], TASKS[0][:1])

    before, after = jax.eval_shape(one_task, jax.random.key(0))
    assert before == after


@pytest.mark.parametrize("method", CLOSED_FORMS)
def test_a_method_without_steps_is_refused_by_name(method):
    with pytest.raises(cl_jax.InputError, match=rf"^{method} learns without steps.*cl_jax.run"):
        make(method)


def test_growing_changes_no_result_and_pays_only_for_the_tasks_reached():
    settings = {"train.keep_optimizer": True, "lwf.warm_up": 0}
    few = [batches[:2] for batches in TASKS[:3]]
    grown, fixed = (
        learn(make("lwf+xdg", None, optax.sgd(0.1, 0.9), settings=settings, tasks=n), few) for n in (None, 50)
    )
    assert_allclose(flat(grown.learner.shared), flat(fixed.learner.shared), atol=1e-5)
    assert [len(state.learner.state["xdg"][0]) for state in (grown, fixed)] == [4, 50]


class Counting(cl_jax.Strategy):
    def init(self, learner, ctx):
        return learner.replace(state=jnp.zeros(ctx.problem.tasks))

    def observe(self, learner, step, ctx):
        return learner.replace(state=learner.state.at[ctx.task].add(1))


def test_a_users_strategy_grows_with_no_hook_or_gets_a_fixed_count():
    few = [batches[:2] for batches in TASKS[:3]]
    assert learn(make("sgd", strategies=[Counting()]), few).learner.state["counting"].tolist() == [2, 2, 2, 0]
    assert learn(make("sgd", strategies=[Counting()], tasks=3), few).learner.state["counting"].tolist() == [2, 2, 2]
    with pytest.raises(cl_jax.InputError, match="a capacity of 2 tasks"):
        learn(make("sgd", strategies=[Counting()], tasks=2), few)


@pytest.mark.slow
def test_a_long_run_grows_and_resumes_like_one_with_its_whole_capacity(monkeypatch):
    monkeypatch.setattr("cl_jax.experiment.job.FIRST_CAPACITY", 2)
    options = {"strategies": [Counting()], "tasks": 3, "epochs": 1}
    grown = small_run("si_cos_axda", **options)
    assert resumed_run(lambda cursor: True, "si_cos_axda", **options) == grown
    monkeypatch.setattr("cl_jax.experiment.job.FIRST_CAPACITY", 16)
    assert small_run("si_cos_axda", **options) == grown


def test_scan_and_vmap_agree_with_a_loop_and_the_state_can_be_donated():
    trainer = make("sgd_f+si_xda", tasks=2)
    stacked = [jax.tree.map(lambda *parts: np.stack(parts), *batches[:3]) for batches in TASKS[:2]]

    def sequence(key):
        state = trainer.init(key, X[:1])
        for batches, stack in zip(TASKS, stacked, strict=False):
            state = jax.lax.scan(trainer.step, trainer.begin_task(state, batches[2]), stack)[0]
            state = trainer.end_task(state, batches[:3])
        return state.learner

    mapped = jax.jit(jax.vmap(sequence))(jax.vmap(jax.random.key)(jnp.array([1, 0])))
    looped = learn(trainer, [batches[:3] for batches in TASKS[:2]])
    assert_allclose(flat(jax.tree.map(lambda leaf: leaf[1], mapped)), flat(looped.learner), atol=1e-4)
    assert np.isfinite(jax.jit(trainer.step, donate_argnums=0)(looped, TASKS[1][0])[1]["loss"])


def test_the_step_compiles_once_for_each_size_of_the_state():
    traces = []

    def metric(logits, labels):
        traces.append(logits.shape)
        return logits.argmax(-1) == labels

    objective = cl_jax.Objective(optax.softmax_cross_entropy_with_integer_labels, metric=metric)
    learn(make("si", objective=objective), [batches[:2] for batches in TASKS[:4]])
    assert len(traces) == 3


@pytest.mark.slow
def test_the_state_goes_through_orbax_and_training_goes_on_exactly():
    trainer = make("er+ewc+xda", None, optax.adam(0.01))
    few = [batches[:2] for batches in TASKS]
    state = learn(trainer, few[:3])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("state").absolute(), state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(Path("state").absolute(), trainer.init(jax.random.key(5), X[:1], tasks=3))
    assert_array_equal(flat(learn(trainer, few[3:4], restored)), flat(learn(trainer, few[3:4], state)))


def test_classes_are_predicted_only_once_a_task_has_brought_them():
    trainer = make("er", scenario="class")
    state = trainer.init(jax.random.key(0), X[:1])
    for classes in ([0, 1], [2, 3]):
        batch = X[np.isin(Y, classes)][:64], Y[np.isin(Y, classes)][:64]
        state = trainer.begin_task(state, batch, classes=classes)
        for _ in range(30):
            state, _ = jax.jit(trainer.step)(state, batch)
        state = trainer.end_task(state, [batch])
        predicted = np.asarray(trainer.predict(state, X).argmax(-1))
        assert set(predicted) == set(range(classes[1] + 1))
    assert np.mean(predicted[Y < 4] == Y[Y < 4]) > 0.8


class Normed(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(64, 32, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(32, momentum=0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return cl_jax.activation(self.norm(self.dense(x)))


def test_an_nnx_model_keeps_its_statistics_under_a_penalty_and_takes_its_weights_back():
    trainer = make("ewc", model := Normed())
    first = learn(trainer, TASKS[:1])
    second = learn(trainer, TASKS[1:2], first)
    assert_array_equal(flat(first.learner.stats), flat(second.learner.stats))
    nnx.update(model, second.learner.shared["body"], second.learner.stats)
    model.eval()
    logits = second.learner.all_logits(model(X[:5]))
    assert_allclose(
        trainer.predict(second, X[:5], np.array([0, 1, 0, 1, 1])), logits[[0, 1, 0, 1, 1], np.arange(5)], atol=1e-5
    )


class TwoInputs(nn.Module):
    @nn.compact
    def __call__(self, x):
        return cl_jax.activation(nn.Dense(32)(x["pixels"]) + nn.Embed(3, 32)(x["kind"]))


@pytest.mark.slow
def test_a_users_objective_takes_any_pytree_also_through_the_buffer_and_the_fisher():
    def log_likelihood(outputs, batch):
        return -batch["worth"] * optax.softmax_cross_entropy_with_integer_labels(outputs, batch["digit"])

    objective = cl_jax.Objective(
        lambda outputs, batch: -log_likelihood(outputs, batch).mean(),
        likelihood=log_likelihood,
        metric=lambda outputs, batch: outputs.argmax(-1) == batch["digit"],
        inputs=lambda batch: batch["x"],
    )
    tasks = [[{"x": {"pixels": x, "kind": y * 0}, "digit": y, "worth": np.ones(32)} for x, y in own] for own in TASKS]
    trainer = make("er+ewc", TwoInputs(), objective=objective, settings={"ewc.strength": 1})
    state = learn(trainer, tasks[:2], trainer.init(jax.random.key(0), tasks[0][0]["x"]), epochs=2)
    assert trainer.step(state, tasks[1][0])[1]["metric"] > 0.7
    assert np.mean(trainer.predict(state, tasks[0][0]["x"], 0).argmax(-1) == tasks[0][0]["digit"]) > 0.7
    assert flat(state.learner.state["ewc"].fisher).max() > 0


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("xda", {"scenario": "class"}, "needs the task at test time"),
        ("hat", {"steps_per_epoch": None}, "hat anneals .* steps_per_epoch"),
        ("sgd", {"epochs": 0}, "epochs must be a whole number of 1 or more"),
        ("hat", {"model": TwoInputs()}, "needs a built-in model"),
        ("ewc", {"objective": cl_jax.Objective(optax.l2_loss)}, "needs a likelihood"),
        ("ewc", {"objective": "regresion"}, "the nearest is 'regression'"),
        ("ewc", {"settings": {"si.strength": 1}}, "has no effect"),
        ("ewc", {"settings": {"ewc.strength": -1}}, "must be a number"),
        ("ewc", {"optimizer": optax.sgd(0.2, momentum=0.9), "sgd_rate": 0.2}, "sgd_rate is only for"),
        ("sgd", {"objective": "regression"}, r"targets must be numbers of shape \(32, 10\)"),
    ],
)
def test_what_cannot_work_is_refused(method, options, message):
    with pytest.raises(cl_jax.InputError, match=message):
        learn(make(method, **options), TASKS[:1])


def test_calls_out_of_order_do_not_pass_silently():
    trainer = make("ewc_xda")
    batch = TASKS[0][0]
    fresh = trainer.init(jax.random.key(0), X[:1])
    assert np.isnan(flat(trainer.step(fresh, batch)[0].learner.shared)).all()
    begun = trainer.begin_task(fresh, batch)
    for call, message in (
        (lambda: trainer.end_task(fresh, [batch]), "call begin_task first"),
        (lambda: trainer.begin_task(begun, batch), "call end_task first"),
        (lambda: trainer.end_task(begun, batch), "a batch is"),
        (lambda: jax.jit(trainer.begin_task)(fresh, batch), "outside jit"),
        (lambda: trainer.predict(begun, X, 1), "has tasks 0 to 0"),
        (lambda: trainer.begin_task(fresh, batch, classes=[10]), "from 0 to 9"),
    ):
        with pytest.raises(cl_jax.InputError, match=message):
            call()
