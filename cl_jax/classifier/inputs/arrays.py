"""Moved."""

from typing import Any

from cl_jax.data.preprocessing.factory import preprocessor_for
from cl_jax.data.preprocessing.plain_arrays import ArrayPreprocessor, are_images

__all__ = ["ArrayInputs", "are_images"]


class _Either(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, ArrayPreprocessor)

    def __call__(cls, spec: Any) -> Any:
        return preprocessor_for(spec)


class ArrayInputs(metaclass=_Either): ...
