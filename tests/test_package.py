"""What importing the package does."""

from tests.helpers import python


def test_importing_the_library_leaves_the_process_alone():
    state = "(dict(os.environ), dict(jax.config.values), signal.getsignal(signal.SIGINT))"
    names = "[getattr(cl_jax, name) for name in cl_jax.__all__]"
    code = f"import os, signal, jax, flax.linen, optax; a = {state}; import cl_jax; {names}; print(a == {state})"
    assert python("-c", code).stdout == "True\n"
