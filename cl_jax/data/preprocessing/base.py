"""What the kinds of input have in common."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from cl_jax.data.preprocessing.cells import RareCells
from cl_jax.data.preprocessing.schema import Field
from cl_jax.data.preprocessing.table_features import TableFeatures
from cl_jax.errors import InputError

SHARDS = "Make the shards with model.shard(), from a model that has learned a sample"


class CheckedInputs(NamedTuple):
    """Preprocessor that have been checked. Their digests and features are computed only when they are asked for."""

    size: int
    digests: Callable[[], np.ndarray]
    features: Callable[[np.ndarray], np.ndarray]  # It takes row numbers, and returns float64.
    others: Callable[[], np.ndarray | int] = lambda: 0  # It digests what tells rows apart, but is not learned.
    rare_cells: Callable[[np.ndarray, np.ndarray], RareCells] = lambda rows, ids: RareCells()
    is_partial: bool = False  # The source has further columns, which were not read.


class Encoded(NamedTuple):
    """Examples that have been through a backbone, for a caller that needs them more than once."""

    digests: np.ndarray
    features: np.ndarray


class LearnedRows(Protocol):
    """The id of each row that a model holds, and the reading that it was learned with."""

    @property
    def ids(self) -> np.ndarray: ...

    @property
    def readings(self) -> np.ndarray: ...


class Arrival(NamedTuple):
    """The rows of a source that are about to be learned, and what came before them."""

    rows: np.ndarray
    earlier: int = 0  # So many rows have been learned.
    is_alike: bool = True  # The newer rows have the classes of the older ones, and so can stand in for them.


class Preprocessor(abc.ABC):
    kind: ClassVar[str]
    schema: tuple[Field, ...] = ()

    def table_features(self) -> TableFeatures | None:
        """State the features that a prediction uses, or return None if the inputs are no table's columns."""
        return None

    @property
    @abc.abstractmethod
    def names(self) -> list[str]:
        """The name of each feature."""

    @property
    def are_unique(self) -> bool:
        """Whether equal inputs are the same example, as texts and images are. Equal rows may be different events."""
        return False

    @property
    def reading(self) -> int:
        """The number under which the ledger notes how examples are read now."""
        return 0

    def grown(self, name: str, x: Any, notes: list[str], arrival: Arrival | None = None) -> Self:
        """Return inputs with all that these examples decide."""
        return self

    @abc.abstractmethod
    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> CheckedInputs:
        """Check the examples. The `purpose` is to "learn", "forget" or "predict" them."""

    @abc.abstractmethod
    def describe(self) -> list[str]: ...

    @abc.abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]: ...

    def with_text(self, column: str) -> Self:
        """Return inputs that take a table's texts from this column. Its name may differ from source to source."""
        return self

    def as_learned(self, name: str, x: Any, reading: int) -> CheckedInputs:
        """Read examples as they were read at the time of that `reading`."""
        return self.read(name, x, [], "forget")

    def as_added(self, features: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Clear the features that did not yet exist when the ledger's entries with these `ids` were learned."""
        return features

    def noted(self, examples: CheckedInputs, rows: np.ndarray, ids: np.ndarray) -> Self:
        """Keep what `as_learned` and `as_added` will need for these `rows`, which have these `ids` in the ledger."""
        return self

    def counted(self, features: np.ndarray, signs: np.ndarray) -> Self:
        """Take note of rows that are added or removed."""
        return self

    def from_cache(self, digests: np.ndarray) -> np.ndarray | None:
        """Return the features of examples that were learned on this machine, if a cache still has them all."""
        return None

    def uncache(self, name: str, x: Any, digests: np.ndarray) -> None:
        """Remove forgotten examples from any cache."""
        return

    def pruned(self, ledger: LearnedRows, has_forgotten: bool) -> Self:
        """Leave out what the examples in the ledger do not need, and the names of values that few of them hold."""
        return self

    def settled(self) -> Self:
        """Return inputs that decide nothing again, so that they can be merged with their shards."""
        return self

    def emptied(self) -> Self:
        """Return the same decisions, with no example counted."""
        return self

    def merged(self, other: "Preprocessor") -> Self:
        if type(other) is not type(self) or self.stored()[0] != other.stored()[0]:
            raise InputError(f"the two models do not take the same inputs. {SHARDS}")
        return self
