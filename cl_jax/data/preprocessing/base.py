"""The `Preprocessor`, which turns what a user gives into one row of features for each example."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from cl_jax.data.preprocessing.cells import RareCells
from cl_jax.data.preprocessing.schema import Field
from cl_jax.data.preprocessing.table_features import TableFeatures
from cl_jax.errors import InputError

SHARDS = "Make the shards with model.shard(), from a model that has learned a sample"


class CheckedInputs(NamedTuple):
    """Inputs that have been checked, whose digests and features are computed only when they are asked for.

    Attributes:
        size: the number of examples.
        digests: a function that returns a digest of each example.
        features: a function from row numbers to those rows' features, in float64.
        others: a function that returns a digest of what tells rows apart but is not learned, such as ids and dates.
        rare_cells: a function from row numbers and their ids to those rows' cells that have no feature.
        is_partial: whether the source has further columns, which were not read.
    """

    size: int
    digests: Callable[[], np.ndarray]
    features: Callable[[np.ndarray], np.ndarray]
    others: Callable[[], np.ndarray | int] = lambda: 0
    rare_cells: Callable[[np.ndarray, np.ndarray], RareCells] = lambda rows, ids: RareCells()
    is_partial: bool = False


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Examples that have been through a backbone, for a caller that needs them more than once."""

    digests: np.ndarray
    features: np.ndarray


class Arrival(NamedTuple):
    """The rows of a source that are about to be learned, and what came before them."""

    rows: np.ndarray
    earlier: int = 0  # So many rows have been learned.
    is_alike: bool = True  # The newer rows have the classes of the older ones, and so can stand in for them.


class LearnedRows(Protocol):
    """The id of each row that a model holds, and the number of the reading that it was learned with."""

    @property
    def ids(self) -> np.ndarray: ...

    @property
    def readings(self) -> np.ndarray: ...


class Preprocessor(abc.ABC):
    """All that has been decided about a model's inputs. It is immutable, so each change returns a new one.

    To predict, `read` is enough. To learn a source, call `grown`, then `read`, then `noted` and `counted`.

    A row that is to be forgotten must give the features that it gave when it was learned. So the decisions at one time
    are called a reading, and `as_learned` and `as_added` read a row by an earlier one.
    """

    kind: ClassVar[str]  # It is "table", "arrays" or "backbone", and is stored with the model.
    schema: tuple[Field, ...] = ()  # It is empty unless the features come from a table's columns.

    @property
    @abc.abstractmethod
    def names(self) -> list[str]:
        """The name of each feature."""

    @property
    def are_unique(self) -> bool:
        """Whether equal inputs are the same example, as texts and images are. Equal rows may be different events."""
        return False

    @abc.abstractmethod
    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> CheckedInputs:
        """Check the examples. The `purpose` is to "learn", "forget" or "predict" them."""

    @abc.abstractmethod
    def describe(self) -> list[str]:
        """Return lines that tell the user what the inputs are taken for."""

    @abc.abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON values and the arrays from which `restored_preprocessor` makes this one again."""

    def table_features(self) -> TableFeatures | None:
        """State the features that a prediction uses, or return None if the inputs are no table's columns."""
        return None

    def with_text(self, column: str) -> Self:
        """Take a table's texts from this column, whose name may differ from source to source."""
        return self

    def warm(self) -> None:
        """Load and compile whatever `read` needs."""
        return

    # Learning.

    def grown(self, name: str, x: Any, notes: list[str], arrival: Arrival | None = None) -> Self:
        """Add all that these examples decide, such as new columns and categories."""
        return self

    def noted(self, examples: CheckedInputs, rows: np.ndarray, ids: np.ndarray) -> Self:
        """Keep what `as_learned` and `as_added` will need for these `rows`, which the model knows by these `ids`."""
        return self

    def counted(self, features: np.ndarray, signs: np.ndarray) -> Self:
        """Count rows that are added, with the sign 1, or removed, with the sign -1."""
        return self

    def pruned(self, ledger: LearnedRows, has_forgotten: bool) -> Self:
        """Leave out what the rows in the ledger do not need, and the names of values that few of them hold."""
        return self

    # Forgetting.

    @property
    def reading(self) -> int:
        """The number of the current reading."""
        return 0

    def as_learned(self, name: str, x: Any, reading: int) -> CheckedInputs:
        """Read examples as they were read at the time of that `reading`."""
        return self.read(name, x, [], "forget")

    def as_added(self, features: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Clear the features that did not yet exist when the rows with these `ids` were learned."""
        return features

    def from_cache(self, digests: np.ndarray) -> np.ndarray | None:
        """Return the features of examples that were learned on this machine, if a cache still has them all."""
        return None

    def uncache(self, name: str, x: Any, digests: np.ndarray) -> None:
        """Remove forgotten examples from any cache."""
        return

    # Shards.

    def settled(self) -> Self:
        """Fix the decisions for good, so that the model can be merged with its shards."""
        return self

    def emptied(self) -> Self:
        """Return the same decisions, with no example counted."""
        return self

    def merged(self, other: "Preprocessor") -> Self:
        """Return the preprocessor of two merged models, or refuse if their features mean different things."""
        if type(other) is not type(self) or self.stored()[0] != other.stored()[0]:
            raise InputError(f"the two models do not take the same inputs. {SHARDS}")
        return self
