"""Data parallelism: each batch is sharded over the devices, and everything else is replicated."""

import dataclasses
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cl_jax.errors import InputError
from cl_jax.storage.stored_arrays import is_key


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: Mesh | None = None  # Without a mesh, the default device works alone.

    @classmethod
    def first(cls, count: int) -> "Devices":
        """Take the first `count` devices, or all of them if it is 0."""
        available = jax.devices()
        if count > len(available) or (count and jax.process_count() > 1 and count != len(available)):
            raise InputError(f"--devices is {count}, but there are {len(available)} {available[0].platform} device(s)")
        chosen = available[: count or None]
        return cls(Mesh(np.array(chosen), "batch") if len(chosen) > 1 else None)

    def padded(self, batch_size: int) -> int:
        """Return the next size that divides evenly among the devices."""
        return batch_size + -batch_size % (self.mesh.size if self.mesh else 1)

    def memory(self) -> int:
        """Return the memory of one device, in bytes."""
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total

    def put(self, tree: Any) -> Any:
        """Every process must hold the same values."""
        if self.mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self.mesh, PartitionSpec())

        def spread(leaf: Any) -> jax.Array:
            if is_key(leaf):
                return jax.random.wrap_key_data(spread(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
            return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

        return jax.tree.map(spread, tree)

    def shard(self, tree: Any, axis: int = 0) -> Any:
        """Split an axis of each array over the devices. Call it inside `jit`."""
        return self._constrain(tree, PartitionSpec(*[None] * axis, "batch"))

    def replicate(self, tree: Any) -> Any:
        """Keep each array whole on every device. Call it inside `jit`."""
        return self._constrain(tree, PartitionSpec())

    def _constrain(self, tree: Any, spec: PartitionSpec) -> Any:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, spec)) if self.mesh else tree
