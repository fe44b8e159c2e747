"""Data parallelism: each batch is sharded over the devices, and everything else is replicated."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cl_jax.errors import InputError
from cl_jax.storage.stored_arrays import is_key


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that share each batch."""

    mesh: Mesh | None = None  # Without a mesh, the default device works alone.

    @classmethod
    def first(cls, count: int) -> "Devices":
        """Take the first `count` devices, or all of them if it is 0."""
        available = jax.devices()
        leaves_hosts_idle = jax.process_count() > 1 and 0 < count < len(available)
        if count > len(available) or leaves_hosts_idle:
            raise InputError(f"--devices is {count}, but there are {len(available)} {available[0].platform} device(s)")
        chosen = available[: count or None]
        return cls(Mesh(np.array(chosen), "batch") if len(chosen) > 1 else None)

    def padded(self, batch_size: int) -> int:
        """Return the next size that divides evenly among the devices."""
        count = self.mesh.size if self.mesh else 1
        return math.ceil(batch_size / count) * count

    def memory(self) -> int:
        """Return the memory of one device, in bytes."""
        statistics = jax.local_devices()[0].memory_stats() or {}  # A CPU has none.
        return statistics.get("bytes_limit") or psutil.virtual_memory().total

    def put(self, tree: Any) -> Any:
        """Copy each array whole to every device. Every process must hold the same values."""
        if self.mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self.mesh, PartitionSpec())

        def spread(leaf: Any) -> jax.Array:
            if is_key(leaf):
                return jax.random.wrap_key_data(spread(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
            values = np.asarray(leaf)
            return jax.make_array_from_callback(leaf.shape, sharding, lambda index: values[index])

        return jax.tree.map(spread, tree)

    def shard(self, tree: Any, axis: int = 0) -> Any:
        """Split an axis of each array over the devices. Call it inside `jit`."""
        whole_axes = [None] * axis
        return self._constrain(tree, PartitionSpec(*whole_axes, "batch"))

    def replicate(self, tree: Any) -> Any:
        """Keep each array whole on every device. Call it inside `jit`."""
        return self._constrain(tree, PartitionSpec())

    def _constrain(self, tree: Any, spec: PartitionSpec) -> Any:
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, spec))
