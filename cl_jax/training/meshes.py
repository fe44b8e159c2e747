"""Running on a mesh with explicit axes, such as those of `jax.make_mesh`, where every sum must name its sharding."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from cl_jax.training.state import is_known


def with_automatic_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it sees the same devices with automatic axes. Its results are replicated."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, options), lambda node: isinstance(node, Iterator))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        explicit = {place: x for place, x in arrays.items() if jax.typeof(x).sharding.mesh.explicit_axes}
        if not explicit:
            return function(*arguments, **options)

        def with_arrays(arrays: dict[int, jax.Array]) -> Any:
            arguments, options = jax.tree.unflatten(structure, [arrays.get(*entry) for entry in enumerate(leaves)])
            return function(*arguments, **options)

        some: Any = next(iter(explicit.values()))
        if not all(map(is_known, arrays.values())):
            with jax.sharding.use_abstract_mesh(jax.typeof(some).sharding.mesh):
                return jax.sharding.auto_axes(with_arrays, out_sharding=jax.P())(arrays)
        mesh = some.sharding.mesh
        automatic = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
        moved = jax.tree.map(lambda x: jax.device_put(x, x.sharding.update(mesh=automatic)), explicit)
        with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(automatic):
            result = with_arrays(moved)
        return jax.device_put(result, jax.NamedSharding(mesh, jax.P()))

    return call
