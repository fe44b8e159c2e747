"""Users' own models, optimisers and loops."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from cl_jax.models.adapters import adapt
from cl_jax.experiment.custom import Custom
from tests.helpers import ROOT, Trained, digit_arrays, flat, make_job, python, snapshot

# Those of the first release never change. While one equals today's, it runs once.
EXAMPLES = {
    path.read_text(): path
    for home in ("docs/examples", "tests/released_examples")
    for path in ROOT.glob(f"{home}/*.py")
}
DATA = [digit_arrays([0, 1, 2], 200), digit_arrays([3, 4], 150)]


class LinenNet(nn.Module):
    rate: float = 0.1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(32)(x.reshape(len(x), -1)))
        return nn.Dropout(self.rate, deterministic=not train)(nn.relu(x))


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense, self.norm = nnx.Linear(64, 32, rngs=rngs), nnx.BatchNorm(32, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.dense(x.reshape(len(x), -1)))))


@pytest.mark.parametrize("example", sorted(EXAMPLES.values()), ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.slow
def test_example_runs_and_learns(example, capsys):
    exec(compile(example.read_text(), example, "exec"), {"__name__": "__main__"})
    assert float(capsys.readouterr().out.split()[-1]) > 0.8


def test_the_example_method_holds_the_first_task():
    source, names = (ROOT / "docs" / "examples" / "new_method.py").read_text(), {}
    exec(source.partition("\noptions =")[0], names)
    free, held = (
        Trained(make_job("sgd", custom=Custom(strategies=(names["MAS"](strength),)), tasks=3)).accuracy
        for strength in (0.0, 1e6)
    )
    assert held[2][0] > held[0][0] - 0.01 > free[2][0]


def test_importing_the_library_leaves_the_process_alone():
    state = "(dict(os.environ), dict(jax.config.values), signal.getsignal(signal.SIGINT))"
    names = "[getattr(cl_jax, name) for name in cl_jax.__all__]"
    code = f"import os, signal, jax, flax.linen, optax; a = {state}; import cl_jax; {names}; print(a == {state})"
    assert python("-c", code).stdout == "True\n"


@pytest.mark.parametrize("module", [LinenNet, NnxNet])
def test_padding_stays_out_of_batch_statistics_and_dropout_follows_the_key(module):
    model, x = adapt(module()), np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    params, stats = model.init(jax.random.key(0), x)
    apply = jax.jit(lambda x, weight, seed: model.apply(params, stats, x, weight, jax.random.key(seed), True))
    (features, padded), (_, alone) = apply(x, np.arange(8) < 5, 0), apply(x[:5], np.ones(5), 0)
    assert_allclose(flat(padded), flat(alone), atol=1e-5)
    assert (flat(padded) != flat(stats)).all()
    assert_array_equal(features, apply(x, np.arange(8) < 5, 0)[0])
    assert (features != apply(x, np.arange(8) < 5, 1)[0]).any()


@pytest.mark.parametrize(("module", "method"), [(LinenNet, "packnet"), (NnxNet, "sgd_f")])
@pytest.mark.slow
def test_with_batch_norm_a_frozen_task_keeps_its_statistics_and_predictions_ignore_the_batch(module, method):
    job = make_job(method, DATA, Custom(adapt(module()), optimizer=optax.adamw(0.01, weight_decay=0.1)))
    trained = Trained(job, interval=0)
    assert min(trained.accuracy[1]) > 0.8
    assert_array_equal(flat(trained.learners[0].stats), flat(trained.learners[1].stats))
    assert_array_equal(trained.outputs(0, after=0).logits, trained.outputs(0, after=1).logits)
    assert_allclose(trained.outputs(1, 1, rows=slice(1)).logits[0], trained.outputs(1, 1).logits[0], atol=1e-5)
    assert Trained(job, trained.checkpoints.saved[-7]).record == trained.record


def test_a_bound_linen_module_starts_from_its_variables():
    variables = LinenNet().init(jax.random.key(7), jnp.zeros((1, 64)), False)
    params, _ = adapt(LinenNet().bind(variables)).init(jax.random.key(0), jnp.zeros((1, 64)))
    assert_array_equal(flat(params), flat(variables["params"]))


@pytest.mark.slow
def test_a_run_notices_another_model_or_optimiser():
    def run(method="sgd", data=DATA[:1], model=None, rate=0.01):
        options = {"model": model or LinenNet(), "optimizer": optax.adam(rate), "epochs": 1, "reference": "none"}
        return cl_jax.run(method, data=data, out="run", **options)

    for method, message in {"xda": "calls cl_jax.activation", "hat": "needs a built-in model"}.items():
        with pytest.raises(cl_jax.InputError, match=message):
            run(method)
    first = run()
    for change, message in (
        ({"model": LinenNet(0.5)}, r"model was LinenNet\(rate=0.1\)"),
        ({"rate": 0.1}, "optimizer was"),
    ):
        with pytest.raises(cl_jax.InputError, match=message):
            run(**change)
    with pytest.raises(cl_jax.InputError, match="your own model"):
        cl_jax.load("run")
    assert run(data=[None, DATA[1]])["runs"][0]["accuracy"][0][0] == first["runs"][0]["accuracy"][0][0]


@pytest.mark.parametrize("method", ["ewc", "si"])
@pytest.mark.parametrize("module", [LinenNet, NnxNet])
@pytest.mark.slow
def test_with_batch_norm_a_huge_strength_keeps_the_first_task(module, method):
    inverted = DATA[1] | {key: 16 - DATA[1][key] for key in ("x_train", "x_test")}
    job = make_job(method, [DATA[0], inverted], Custom(adapt(module())), **{f"{method}__strength": 1e9})
    trained = Trained(job)
    assert trained.accuracy[1][0] >= trained.accuracy[0][0] - 0.02 > 0.85
    assert_array_equal(flat(trained.learners[0].stats), flat(trained.learners[1].stats))


@pytest.mark.parametrize("module", [LinenNet, NnxNet])
def test_held_statistics_normalise_as_in_testing_and_leave_dropout_on(module):
    from cl_jax.core.model import sites_running

    model, x = adapt(module()), np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    arguments = (*model.init(jax.random.key(0), x), x, np.ones(8), jax.random.key(0))
    with sites_running(jax.nn.relu, hold_statistics=True):
        held = np.asarray(model.apply(*arguments, True)[0])
    tested = np.asarray(model.apply(*arguments, False)[0])
    assert_allclose(held[held > 0], tested[held > 0] / 0.9, rtol=1e-5)
    assert np.sum(held > 0) < np.sum(tested > 0)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.Dense(16)(x.reshape(len(x), -1)))
        self.sow("activity", "hidden", h)
        return h


class Scanned(nnx.Module):
    def __init__(self, width=64):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def block(rngs):
            return nnx.Sequential(nnx.Linear(width, width, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

        self.first, self.blocks = nnx.Linear(64, width, rngs=nnx.Rngs(0)), block(nnx.Rngs(1))

    def __call__(self, x):
        h = self.first(x.reshape(len(x), -1))
        self.sow(nnx.Intermediate, "hidden", h)
        return nnx.scan(lambda h, block: nnx.relu(block(h)), out_axes=nnx.Carry)(h, self.blocks)


@pytest.mark.parametrize("module", [Sowing, Scanned])
@pytest.mark.slow
def test_modules_that_sow_or_scan_train_in_an_accelerators_loop(module, monkeypatch):
    monkeypatch.setattr(type(model := adapt(module())), "runs_in_loops", True)
    assert min(Trained(make_job("ewc", DATA, Custom(model), epochs=8)).accuracy[1]) > 0.8


class Wide(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        return nn.Sequential([nn.Dense(width) for width in self.widths])(x.reshape(len(x), -1))


def short_run(data=DATA[:1], **own):
    return cl_jax.run(data=data, out="run", epochs=2, reference="none", **own)["runs"][0]


@pytest.mark.parametrize(("narrow", "wide"), [(Wide((8, 8)), Wide((9, 8))), (Scanned(8), Scanned(9))])
def test_a_wider_model_of_the_same_class_is_refused(narrow, wide):
    short_run(model=narrow)
    stored = snapshot("run")
    with pytest.raises(cl_jax.InputError, match="the model's weights differ"):
        short_run(DATA, model=wide)
    with pytest.raises(cl_jax.InputError, match="another model"):
        cl_jax.load("run", model=wide)
    assert snapshot("run") == stored


@pytest.mark.slow
def test_another_rate_is_refused_also_where_the_first_steps_are_zero():
    short_run(optimizer=optax.MultiSteps(optax.sgd(0.1), 4))
    with pytest.raises(cl_jax.InputError, match="the optimiser's steps differ"):
        short_run(DATA, optimizer=optax.MultiSteps(optax.sgd(0.2), 4))
    assert len(short_run(DATA, optimizer=optax.MultiSteps(optax.sgd(0.1), 4))["accuracy"]) == 2


def by_name(params):
    return jax.tree.map_with_path(lambda path, _: "layer0" not in jax.tree_util.keystr(path), params)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.noisy_sgd(0.05, eta=1e-4, key=0),
        optax.chain(optax.adam(0.01), optax.contrib.reduce_on_plateau(accumulation_size=1000)),
        optax.adamw(
            0.01, mask=lambda w: by_name(w).replace(shared={"body": by_name(w.shared["body"]) | {"layer0": False}})
        ),
    ],
)
@pytest.mark.slow
def test_optimisers_with_keys_losses_and_masks_train_and_resume(optimizer):
    short_run(optimizer=optimizer, settings={"train.keep_optimizer": True})
    assert short_run(DATA, optimizer=optimizer, settings={"train.keep_optimizer": True})["accuracy"][1][1] > 0.7


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.adamw(0.01, mask={"Dense_0": True})])
def test_an_optimiser_that_cannot_step_is_refused_before_training(optimizer):
    with pytest.raises(cl_jax.InputError, match="your optimizer cannot take a step"):
        short_run(optimizer=optimizer)
    assert not Path("run").exists()
