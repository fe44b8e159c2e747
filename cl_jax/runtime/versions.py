"""The versions of the software that made a result."""

from functools import cache
from importlib import metadata
from platform import python_version

from cl_jax import __version__

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in LIBRARIES}
    return {"cl_jax": __version__, "python": python_version(), **libraries}
