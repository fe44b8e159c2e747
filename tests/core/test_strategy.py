"""The base class of methods, and its extensions."""

import jax
import pytest

import cl_jax


def test_strategies_with_equal_settings_never_share_compiled_code():
    class One(cl_jax.Strategy):
        strength: float = 1.0

    class Other(cl_jax.Strategy):
        strength: float = 1.0

    assert jax.tree.structure(One()) != jax.tree.structure(Other())
    assert jax.tree.structure(One()) == jax.tree.structure(One(strength=2.0))


@pytest.mark.parametrize(
    ("hook", "extension"),
    [
        ("infer", cl_jax.TaskFinder),
        ("open_units", cl_jax.SparseGate),
        ("novelty_scores", cl_jax.ScoringHead),
        ("monitor", cl_jax.Reporter),
        ("charts", cl_jax.Reporter),
    ],
)
def test_an_extensions_hook_needs_that_base_class(hook, extension):
    with pytest.raises(TypeError, match=rf"Mine\.{hook} would never be used.*cl_jax\.{extension.__name__}"):
        type("Mine", (cl_jax.Strategy,), {hook: getattr(extension, hook)})
    assert type("Mine", (extension,), {hook: getattr(extension, hook)})().name == "mine"


def test_a_fit_with_its_own_steps_needs_a_function_to_draw_batches():
    with pytest.raises(TypeError, match="needs a function to draw"):
        cl_jax.Fit(steps=5)
