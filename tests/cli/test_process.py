"""What the command changes in its own process."""

from tests.helpers import python


def test_other_warnings_are_printed_once_and_those_of_the_compilation_cache_never():
    code = """
import warnings
from cl_jax.runtime.process import tune_process
tune_process()
tune_process()
warnings.warn("Error reading persistent compilation cache entry for 'jit_absent': cut short")
warnings.warn("mind 100% of this")
"""
    finished = python("-c", code)
    assert finished.returncode == 0 and "compilation cache" not in finished.stderr
    assert finished.stderr.count("UserWarning: mind 100% of this\n") == 1
