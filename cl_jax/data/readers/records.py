"""Sources with a length and an index, such as Grain's and the data sources of TFDS. Each is read once a run."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cl_jax.data.readers.images import as_array
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.storage.disk import CHUNK_VALUES, gathered

INPUT_KEYS, TARGET_KEYS = ("x", "image", "inputs", "input", "features"), ("y", "label", "labels", "targets", "target")


def is_records(value: Any) -> bool:
    indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return indexed and not isinstance(value, str | bytes | Mapping | list | tuple) and not hasattr(value, "shape")


def as_arrays(name: str, given: Mapping[str, Any], limits: Limits) -> Mapping[str, Any]:
    """The entries `train` and `test`, if they are such sources, become `x_train`, `y_train`, `x_test` and `y_test`."""
    arrays = dict(given)
    for key, records in given.items():
        if (split := key.lower()) in ("train", "test"):
            arrays[f"x_{split}"], arrays[f"y_{split}"] = _read(f"{name}: {split}", records, limits)
    return arrays


def _read(name: str, records: Any, limits: Limits) -> tuple[Any, np.ndarray]:
    if not (count := len(records)):
        raise InputError(f"{name} is empty")
    first, targets = _example(name, records[0])[0], list[Any]()
    on_disk, step = limits.stays_on_disk(name, count, count * first.nbytes), CHUNK_VALUES // first.size + 1

    def parts() -> Iterator[np.ndarray]:
        targets.clear()
        for start in range(0, count, step):
            inputs, own = zip(
                *(_example(name, records[row]) for row in range(start, min(start + step, count))), strict=True
            )
            if other := {x.shape for x in inputs} - {first.shape}:
                raise InputError(f"{name} has examples of the shapes {first.shape} and {other.pop()}: map them to one")
            targets.append(np.array(own))
            yield np.stack(inputs)

    return gathered(name, parts, count, on_disk), np.concatenate(targets)


def _example(name: str, record: Any) -> tuple[np.ndarray, Any]:
    if isinstance(record, Mapping):
        record = [next((record[key] for key in keys if key in record), None) for keys in (INPUT_KEYS, TARGET_KEYS)]
    if not isinstance(record, tuple | list) or len(record) != 2 or any(part is None for part in record):
        raise InputError(f"{name} must hold pairs (x, y), or mappings with the keys image and label, or x and y")
    return as_array(record[0]), record[1]
