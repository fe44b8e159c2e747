"""Loading a language model's weights, stacked over its blocks and sharded over the devices."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.backbones.weights import FLOATS
from cl_jax.errors import InputError
from cl_jax.experiment.job.devices import Devices
from cl_jax.models.language.architecture import Architecture
from cl_jax.ops.trees import Params


def read_base(files: Sequence[Path], sizes: Architecture, precision: str, devices: Devices) -> Params:
    """Only one stack is on the host at a time, so the host needs far less memory than the model."""
    from safetensors import safe_open

    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(path, "numpy")) for path in files]
        places = {_unprefixed(key): (file, key) for file in opened for key in file.keys()}  # noqa: SIM118

        def tensor(name: str, shape: tuple[int, ...], transposed: bool = False) -> np.ndarray:
            if name not in places:
                raise InputError(f"the backbone's weights lack {name}")
            file, key = places[name]
            if (dtype := file.get_slice(key).get_dtype()) not in FLOATS:
                raise InputError(f"the backbone stores {key} as {dtype}, and cl_jax does not support quantized weights")
            values = file.get_tensor(key).T if transposed else file.get_tensor(key)
            if values.shape != shape:
                raise InputError(f"the backbone's {key} does not have the shape that its config.json gives")
            return values

        def stacked(name: str, shape: tuple[int, ...]) -> np.ndarray:
            names = [_unprefixed(sizes.path(layer, name)) for layer in range(sizes.depth)]
            return np.stack([tensor(own, shape, transposed=sizes.kind == "llama") for own in names])

        def placed(values: np.ndarray, is_matrix: bool) -> jax.Array:
            values = np.ascontiguousarray(values, jnp.dtype(precision if is_matrix else "float32"))
            return jax.device_put(values, _sharding(values.shape, devices, is_matrix))

        blocks = {name: placed(stacked(name, shape), len(shape) > 1) for name, shape in sizes.block_shapes.items()}
        outer = {name: placed(tensor(name, shape), len(shape) > 1) for name, shape in sizes.outer_shapes.items()}
    return outer | {"blocks": blocks}


def _unprefixed(name: str) -> str:
    return re.sub(r"^(transformer|model)\.", "", name)


def _sharding(shape: tuple[int, ...], devices: Devices, is_matrix: bool) -> Any:
    """A matrix is cut along an axis that divides evenly. XLA gathers each block's as the scan reaches it."""
    if devices.mesh is None:
        return None
    axes = [axis for axis in range(len(shape))[:-3:-1] if is_matrix and shape[axis] % devices.mesh.size == 0]
    return jax.NamedSharding(devices.mesh, jax.P(*[None] * axes[0], "batch") if axes else jax.P())
