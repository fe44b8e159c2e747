"""Bringing rows to the device: all at once, or a dispatch's worth at a time, read ahead from disk."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.errors import InputError
from cl_jax.experiment.job.batches import ROW, Pool, filled
from cl_jax.experiment.job.devices import Devices
from cl_jax.storage.disk import Joined

PART_BYTES = 2**25


class Part(NamedTuple):
    pool: Pool
    batches: np.ndarray  # They point into that pool, and all parts of a pass have as many.
    real: int  # The batches after so many are padding.


class Feed:
    def __init__(self, inputs: np.ndarray | Joined, targets: np.ndarray | None, devices: Devices) -> None:
        self._inputs, self._targets, self._devices = inputs, targets, devices
        self.resident: Pool | None = None
        if isinstance(inputs, np.ndarray):
            if inputs.nbytes > devices.memory():
                raise InputError(
                    f"the data needs {inputs.nbytes / 1e9:.3g} GB, more than the device has: lower data.resident_gb"
                )
            self.resident = devices.put(Pool(inputs.reshape(len(inputs), -1), targets))  # type: ignore[arg-type]

    def parts(self, batches: np.ndarray, most: int) -> Iterator[Part]:
        """Yield the batches of `index_batches`, up to `most` at a time."""
        if self.resident is None:
            most = int(np.clip(PART_BYTES // (batches.shape[1] * self._inputs[0].nbytes), 1, most))
        runs = (batches[start : start + most] for start in range(0, len(batches), most))
        if self.resident is not None:
            yield from (Part(self.resident, filled(run, most), len(run)) for run in runs)
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = [reader.submit(self._fetch, run, most) for run in [next(runs, None)] if run is not None]
            while ahead:
                part = ahead.pop().result()
                ahead = [reader.submit(self._fetch, run, most) for run in [next(runs, None)] if run is not None]
                yield part._replace(pool=self._devices.put(part.pool))

    def settled(self, result: Any) -> Any:
        """Wait for what a part gave, if parts would otherwise pile up in memory ahead of the device."""
        return jax.block_until_ready(result) if self.resident is None else result

    def _fetch(self, run: np.ndarray, size: int) -> Part:
        assert isinstance(self._inputs, Joined)
        batches = filled(run, size)
        rows = batches[..., ROW].ravel().copy()
        inputs = self._inputs.read(rows[: run[..., ROW].size], capacity=len(rows))
        targets = None if self._targets is None else self._targets[rows]
        batches[..., ROW] = np.arange(len(rows)).reshape(size, -1) % run[..., ROW].size
        return Part(Pool(inputs.reshape(len(rows), -1), targets), batches, len(run))  # type: ignore[arg-type]
