"""The base class of methods, and its extensions."""

import jax

import cl_jax


def test_strategies_with_equal_settings_never_share_compiled_code():
    class One(cl_jax.Strategy):
        strength: float = 1.0

    class Other(cl_jax.Strategy):
        strength: float = 1.0

    assert jax.tree.structure(One()) != jax.tree.structure(Other())
    assert jax.tree.structure(One()) == jax.tree.structure(One(strength=2.0))
