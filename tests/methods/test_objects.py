"""A built-in method means the same as an object and as a name."""

import dataclasses
from pathlib import Path

import numpy as np
import optax
import pytest

import cl_jax
from cl_jax.methods import ER, EWC, IMM, SI, XdA
from tests.helpers import CLOSED_FORMS, SMALL, digit_arrays
from tests.loops import make

KINDS = [kind for kind in vars(cl_jax.methods).values() if isinstance(kind, type)]
DATA = digit_arrays(range(4), 300)


class Idle(cl_jax.Strategy):
    pass


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if not kind.variants and kind.name not in CLOSED_FORMS], ids=lambda kind: kind.name
)
def test_an_object_with_no_fields_is_its_name(kind):
    assert make(kind()).method == make(kind.name).method


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in KINDS for name in kind.variants])
def test_an_object_with_a_variants_fields_is_that_variant(kind, name):
    assert make(kind(**kind.variants[name].fields)).method == make(name).method


@pytest.mark.parametrize("method", [[EWC(strength=7), XdA()], (XdA(), EWC(strength=7)), ["xda", EWC(strength=7)]])
def test_objects_and_names_mix_in_any_order(method):
    assert make(method).method == make("ewc_xda", settings={"ewc.strength": 7}).method != make("ewc_xda").method


def test_a_field_that_is_not_given_takes_the_default_for_the_model_or_the_settings_value():
    def scales(method, model):
        return make(method, model).method.parts[0].scales

    alexnet = cl_jax.models.alexnet()
    assert scales(XdA(), alexnet) == scales("xda", alexnet) != scales(XdA(), cl_jax.models.mlp([8]))
    (ewc,) = make(EWC(strength=7), settings={"ewc.online": True}).method.parts
    assert (ewc.strength, ewc.online) == (7, True)


def test_a_copy_of_an_object_keeps_its_fields():
    (si,) = make(dataclasses.replace(SI(strength=3), damping=0.5)).method.parts
    assert (si.strength, si.damping) == (3, 0.5)


def test_a_users_methods_come_last_however_they_are_given():
    parts = make([Idle(), SI(), ER()]).method.parts
    assert [part.name for part in parts] == ["er", "si", "idle"]
    assert parts == make("er+si", strategies=[Idle()]).method.parts


def test_a_run_of_objects_is_that_of_their_names_and_either_continues_the_other():
    def run(method, out, **settings):
        return cl_jax.run(method, data=DATA, tasks=2, out=out, settings=SMALL | settings)

    by_object = run([SI(strength=3), ER()], "object")
    by_name = run("si+er", "name", **{"si.strength": 3})
    assert (by_object["runs"], by_object["config"]) == (by_name["runs"], by_name["config"])
    assert run("er+si", "object", **{"si.strength": 3}) == by_object
    with pytest.raises(cl_jax.InputError, match=r"si\.strength was 3, now 4"):
        run([SI(strength=4), ER()], "name")
    x = DATA["x_test"]
    np.testing.assert_array_equal(*(cl_jax.load(out)(x, 1).probabilities for out in ("object", "name")))


def test_in_a_run_a_field_that_is_not_given_takes_the_tuned_default():
    options = {"tasks": 1, "settings": SMALL | {"epochs": 1}}
    by_object = cl_jax.run(EWC(), out="object", **options)
    by_name = cl_jax.run("ewc", out="name", **options)
    assert by_object["config"] == by_name["config"] and by_object["config"]["ewc.labels"] != EWC().labels


@pytest.mark.parametrize("key", ["ewc.strength", "EWC.Strength"])
def test_a_field_that_is_set_twice_is_refused(key):
    with pytest.raises(cl_jax.InputError, match=r"ewc\.strength is set twice"):
        make(EWC(strength=1), settings={key: 2})
    with pytest.raises(cl_jax.InputError, match=r"ewc\.strength is set twice"):
        cl_jax.run(EWC(strength=1), settings={key: 2}, out="run")
    assert not Path("run").exists()


def test_a_field_that_is_also_a_keyword_of_run_is_refused():
    with pytest.raises(cl_jax.InputError, match=r"ewc\.strength is set twice"):
        cl_jax.run(EWC(strength=1), out="run", dry_run=True, **{"ewc.strength": 2})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(EWC), r"write EWC\(\)"),
        (lambda: make(optax.sgd(0.1)), "a method is a name"),
        (lambda: make([EWC(), EWC(strength=1)]), "applied twice"),
        (lambda: make([IMM(), cl_jax.methods.HAT()]), "cannot be combined"),
        (lambda: EWC(strength=-1), r"ewc\.strength must be a number"),
        (lambda: EWC(labels="exakt"), "the nearest is 'exact'"),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    with pytest.raises(cl_jax.InputError, match=message):
        call()
