"""Plain features, and images or series that are classified by their raw values."""

import dataclasses
import math
from functools import cache
from typing import Any

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing import fitting
from cl_jax.data.preprocessing.arrays import checked_numbers, dense
from cl_jax.data.preprocessing.base import SHARDS, Arrival, CheckedInputs, Preprocessor
from cl_jax.data.preprocessing.columns import coarse_centre, coarse_scale, fit_columns, table_features
from cl_jax.data.preprocessing.input_spec import InputSpec, as_size
from cl_jax.data.preprocessing.schema import Field, describe_schema
from cl_jax.data.preprocessing.table_features import CategoryColumn, NumberColumn, TableFeatures
from cl_jax.data.preprocessing.values import table_values
from cl_jax.data.readers.images import image_source, is_image, working_size
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import Table, is_table, read_table
from cl_jax.errors import InputError
from cl_jax.storage.digests import digest_of

LARGE = 1e6  # Values beyond it that hardly vary, such as Unix times, lose their mean.


@dataclasses.dataclass(frozen=True)
class ArrayPreprocessor(Preprocessor):
    kind = "arrays"

    spec: InputSpec  # It has columns if the model began as an experiment on a table.
    sizes: tuple[tuple[int, ...], ...] = ()  # Each reading after the first has the number of each column's categories.

    @classmethod
    def of(cls, name: str, x: Any, config: Config) -> "ArrayPreprocessor":
        if are_images(x):
            decoder = InputSpec.decoder.for_source(files := as_files(x))
            size = working_size((decoder.read(own).shape[:2] for own in files), config.data.image_size, False)
            return cls(dataclasses.replace(fitting.of_bytes((*size, 3)), decoder=decoder))
        x = checked_numbers(name, dense(name, x, Limits.of(config)))
        if x.ndim > 2:
            return cls(fitting.infer_spec(name, x, config, None, decoded=False))
        x = x[:10_000].reshape(min(len(x), 10_000), -1)
        mean, deviation = x.mean(axis=0, dtype=float), x.std(axis=0, dtype=float)
        if not (large := np.abs(mean) > np.maximum(LARGE, fitting.PRECISION_LOST * deviation)).any():
            return cls(InputSpec("features", x.shape[1:]))
        # These are rounded, because the mean of few examples may be one of them.
        offset = np.zeros(len(mean), np.float32)
        for at in np.flatnonzero(large):
            offset[at] = coarse_centre(mean[at], coarse_scale(max(deviation[at], 1e-5 * abs(mean[at]))))
        deviations = tuple(map(coarse_scale, deviation.clip(1e-3)))
        return cls(InputSpec("features", x.shape[1:], offset=tuple(offset.tolist()), deviation=deviations))

    @property
    def names(self) -> list[str]:
        return [*map(str, range(math.prod(self.spec.shape)))]

    @property
    def schema(self) -> tuple[Field, ...]:  # type: ignore[override]
        return self.spec.schema

    def table_features(self) -> TableFeatures | None:
        if not self.spec.columns:
            return None
        starts = np.cumsum([0, *(column.width for column in self.spec.columns)]).tolist()
        placed = {column.name: (column, start) for column, start in zip(self.spec.columns, starts, strict=False)}
        numbers = []
        categories = []
        for name in (name for field in self.schema for name in field.inputs):
            column, start = placed[name]
            if column.slots:

                def places(texts: Any, column: Any = column, start: int = start) -> np.ndarray:
                    slots = column.places(texts)
                    return np.where(slots < 0, -1, start + slots)

                categories.append(CategoryColumn(name, [*column.spellings, *column.categories], places, 1.0))
            else:
                numbers.append(NumberColumn(name, column.centre, column.scale, False, start, start + 1, 0.0, 1.0))
        return TableFeatures(starts[-1], tuple(numbers), tuple(categories))

    @property
    def are_unique(self) -> bool:
        return self.spec.kind == "images"

    @property
    def reading(self) -> int:
        return len(self.sizes)

    def grown(self, name: str, x: Any, notes: list[str], arrival: Arrival | None = None) -> "ArrayPreprocessor":
        if not self.spec.columns:
            return self
        table = self._table(name, x)
        values = table_values(table.taken(arrival.rows) if arrival else table, self.spec.schema)
        columns = fit_columns(values, np.zeros(0), self.spec.columns)
        sizes = tuple(len(column.categories) for column in columns)
        history = self.sizes if self.sizes[-1:] == (sizes,) else (*self.sizes, sizes)
        return ArrayPreprocessor(dataclasses.replace(self.spec, columns=columns), history)

    def as_learned(self, name: str, x: Any, reading: int) -> CheckedInputs:
        """Read a table without the categories that came after that `reading`."""
        if not reading:
            return self.read(name, x, [], "forget")
        sizes = zip(self.spec.columns, self.sizes[reading - 1], strict=True)
        columns = tuple(column._replace(categories=column.categories[:size]) for column, size in sizes)
        return ArrayPreprocessor(dataclasses.replace(self.spec, columns=columns)).read(name, x, [], "forget")

    def merged(self, other: Preprocessor) -> "ArrayPreprocessor":
        super().merged(other)
        if isinstance(other, ArrayPreprocessor) and other.sizes != self.sizes:
            raise InputError(f"the two models have learned other categories. {SHARDS}")
        return self

    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> CheckedInputs:
        values, offset = self._values(name, x, notes)

        def features(rows: np.ndarray) -> np.ndarray:
            return values[rows].reshape(len(rows), -1) - offset

        @cache
        def digests() -> np.ndarray:
            rows = (np.asarray(values[row], "<f8") + 0.0 for row in range(len(values)))
            return np.array([digest_of(row.tobytes()) for row in rows], np.uint64)

        return CheckedInputs(len(values), digests, features)

    def describe(self) -> list[str]:
        pixels = f", with pixels from 0 to {self.spec.pixel_range}" * bool(self.spec.pixel_range)
        return describe_schema(self.spec.schema) or [f"{self.spec.kind} of shape {as_size(self.spec.shape)}{pixels}"]

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return self.spec.to_stored(), {"sizes": np.array(self.sizes, int)}

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "ArrayPreprocessor":
        return cls(InputSpec.from_stored(facts), tuple(map(tuple, arrays["sizes"].tolist())))

    def _table(self, name: str, x: Any) -> Table:
        if not isinstance(x, Table) and not is_table(x):
            raise InputError("this model matches columns by name: give a table")
        return x if isinstance(x, Table) else read_table(name, x)

    def _values(self, name: str, x: Any, notes: list[str]) -> tuple[Any, np.ndarray]:
        """Return the examples, and what is still to be subtracted. Plain features are not rounded to float32."""
        spec = self.spec
        if spec.columns:
            values = table_values(self._table(name, x), spec.schema)
            return table_features(name, spec.columns, values, notes), np.zeros(1)
        if isinstance(x, Table):
            raise InputError(f"{name} is a table, but this model did not learn from one")
        if are_images(x):
            decoder = spec.decoder.for_source(files := as_files(x))
            images = [spec.read(str(own), decoder.read(own)[None], notes, True) for own in files]
            return np.concatenate(images), np.zeros(1)
        x = checked_numbers(name, dense(name, x, Limits()))
        if len(spec.shape) == 1:
            spec.arrange(name, x[:1])
            return x, np.array(spec.offset)
        spec.check_scale(name, x := spec.read(name, x, notes))
        return x, np.zeros(1)


def are_images(x: Any) -> bool:
    """Return whether these are paths, image files or Pillow images."""
    is_list = isinstance(x, list | tuple) or (getattr(x, "ndim", 0) == 1 and x.dtype.kind in "OU")
    return is_list and is_image(next(iter(x), None))


def as_files(x: Any) -> list[Any]:
    return [image_source(item) for item in x]
