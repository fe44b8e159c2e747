"""A run with a user's own model or optimiser."""

from pathlib import Path

import jax
import optax
import pytest
from flax import linen as nn

import cl_jax
from tests.helpers import digit_arrays, edit_manifest, snapshot
from tests.own_modules import LinenNet, Scanned

DATA = [digit_arrays([0, 1, 2], 200), digit_arrays([3, 4], 150)]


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
        ({"rate": 0.1}, "the optimizer changed"),
    ):
        with pytest.raises(cl_jax.InputError, match=message):
            run(**change)
    with pytest.raises(cl_jax.InputError, match="your own model"):
        cl_jax.load("run")
    assert run(data=[None, DATA[1]])["runs"][0]["accuracy"][0][0] == first["runs"][0]["accuracy"][0][0]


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
def test_another_kind_of_optimiser_is_refused_also_where_the_first_steps_are_zero():
    short_run(optimizer=optax.MultiSteps(optax.sgd(0.1), 4))
    with pytest.raises(cl_jax.InputError, match="the optimiser's states differ"):
        short_run(DATA, optimizer=optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 4))
    assert len(short_run(DATA, optimizer=optax.MultiSteps(optax.sgd(0.1), 4))["accuracy"]) == 2


@pytest.mark.slow
def test_a_run_of_a_release_without_fingerprints_still_knows_its_optimiser():
    short_run(optimizer=optax.sgd(0.1))
    edit_manifest("run", code={}, custom={"optimizer": "first steps -0.05 0.2 -3"})
    with pytest.raises(cl_jax.InputError, match=r"optimizer was first steps -0\.05 0\.2 -3, now first steps -0\.1 "):
        short_run(optimizer=optax.sgd(0.2))
    short_run(optimizer=optax.sgd(0.1))
    with pytest.raises(cl_jax.InputError, match="the optimizer changed"):
        short_run(optimizer=optax.sgd(0.2))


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
