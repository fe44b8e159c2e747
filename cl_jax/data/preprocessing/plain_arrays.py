"""The preprocessor of plain features, and of images or series that are classified by their raw values."""

import dataclasses
import math
from functools import cache
from typing import Any

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing import fitting
from cl_jax.data.preprocessing.base import CheckedInputs, Preprocessor
from cl_jax.data.preprocessing.checks import checked_numbers, dense
from cl_jax.data.preprocessing.input_spec import InputSpec, as_size
from cl_jax.data.preprocessing.scales import coarse_centre, coarse_scale
from cl_jax.data.readers.images import Decoder, image_source, is_image, working_size
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import Table
from cl_jax.errors import InputError
from cl_jax.storage.digests import digest_of

LARGE = 1e6  # Values beyond it that hardly vary, such as Unix times, lose their mean.
ROWS_JUDGED = 10_000  # So many of the first rows tell which features are that large.


@dataclasses.dataclass(frozen=True)
class ArrayPreprocessor(Preprocessor):
    """Arrays or image files, whose features are their flattened values in the units and the shape of the `spec`."""

    kind = "arrays"

    spec: InputSpec

    @classmethod
    def of(cls, name: str, x: Any, config: Config) -> "ArrayPreprocessor":
        """Decide what a model's first examples are."""
        if are_images(x):
            return cls(_spec_of_files(x, config.data.image_size))
        x = checked_numbers(name, dense(name, x, Limits.of(config)))
        if x.ndim > 2:
            return cls(fitting.infer_spec(name, x, config, None, decoded=False))
        return cls(_spec_of_features(x[:ROWS_JUDGED]))

    @property
    def names(self) -> list[str]:
        return [str(place) for place in range(math.prod(self.spec.shape))]

    @property
    def are_unique(self) -> bool:
        return self.spec.kind == "images"

    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> CheckedInputs:
        spec = self.spec
        if isinstance(x, Table):
            raise InputError(f"{name} is a table, but this model did not learn from one")
        if are_images(x):
            files = [image_source(image) for image in x]
            decoder = spec.decoder.for_source(files)
            images = [spec.read(str(file), decoder.read(file)[None], notes, decoded=True) for file in files]
            return checked_rows(np.concatenate(images))

        x = checked_numbers(name, dense(name, x, Limits()))
        if len(spec.shape) == 1:  # Plain features are not rounded to float32, so only their shape is checked.
            spec.arrange(name, x[:1])
            return checked_rows(x, spec.offset)
        x = spec.read(name, x, notes)
        spec.check_scale(name, x)
        return checked_rows(x)

    def describe(self) -> list[str]:
        line = f"{self.spec.kind} of shape {as_size(self.spec.shape)}"
        if self.spec.pixel_range:
            line += f", with pixels from 0 to {self.spec.pixel_range}"
        return [line]

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return self.spec.to_stored(), {}


def are_images(x: Any) -> bool:
    """Return whether these are paths, image files or Pillow images."""
    is_list = isinstance(x, list | tuple) or (getattr(x, "ndim", 0) == 1 and x.dtype.kind in "OU")
    return is_list and is_image(next(iter(x), None))


def checked_rows(values: Any, offset: tuple[float, ...] = (0.0,)) -> CheckedInputs:
    """Return examples whose features are their flattened `values`, less the `offset`."""

    def features(rows: np.ndarray) -> np.ndarray:
        return values[rows].reshape(len(rows), -1) - np.array(offset)

    @cache
    def digests() -> np.ndarray:
        rows = (np.asarray(values[row], "<f8") + 0.0 for row in range(len(values)))  # Adding turns -0.0 into 0.0.
        return np.array([digest_of(row.tobytes()) for row in rows], np.uint64)

    return CheckedInputs(len(values), digests, features)


def _spec_of_files(images: Any, side: int) -> InputSpec:
    files = [image_source(image) for image in images]
    decoder = Decoder().for_source(files)
    size = working_size((decoder.read(file).shape[:2] for file in files), side, keep_large=False)
    return dataclasses.replace(fitting.byte_image_spec((*size, 3)), decoder=decoder)


def _spec_of_features(x: np.ndarray) -> InputSpec:
    """Return a spec with an offset for the features that are large and hardly vary."""
    x = x.reshape(len(x), -1)
    mean = x.mean(axis=0, dtype=float)
    deviation = x.std(axis=0, dtype=float)
    is_large = np.abs(mean) > np.maximum(LARGE, fitting.PRECISION_LOST * deviation)
    if not is_large.any():
        return InputSpec("features", x.shape[1:])

    # The offsets and the deviations are rounded, because the mean of few examples may be one of them.
    offset = np.zeros(len(mean), np.float32)
    for place in np.flatnonzero(is_large):
        scale = coarse_scale(max(deviation[place], 1e-5 * abs(mean[place])))
        offset[place] = coarse_centre(mean[place], scale)
    deviations = tuple(coarse_scale(value) for value in deviation.clip(1e-3))
    return InputSpec("features", x.shape[1:], offset=tuple(offset.tolist()), deviation=deviations)
