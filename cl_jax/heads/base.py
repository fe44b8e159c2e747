"""What every head does: it keeps sums, and solves for class scores when they are needed."""

import abc
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from cl_jax.config.setting import Setting
from cl_jax.heads.sums import Sums

Array = Any  # A NumPy array, or a JAX array when a head scores under `jit`.
FeatureKind = Literal["table", "texts", "images", "arrays"]  # Texts and images have been through a backbone.

# The arrays that predicting needs. Those under "solution" have a row for each class.
Parameters = dict[str, Any]


class HeldOut(NamedTuple):
    """What a head says of examples when it has not learned them."""

    logits: np.ndarray  # A class that has no other example gets -inf.
    novelty: np.ndarray  # An example that was not tested gets NaN.


class Head(abc.ABC):
    """A classifier that follows from sums over the examples.

    It learns in NumPy. `logits` and `distances` are pure functions of their arguments, and also take JAX's arrays.

    Attributes:
        name: what `--method` and `--head` call it.
        settings: its settings, by their keys without that name.
        sums: all that it knows of the examples.
        names: the name of each input.
        parameters: the solution of the present sums, or None until `solved` is called.
    """

    name: ClassVar[str]
    settings: ClassVar[Mapping[str, Setting]] = {}

    sums: Sums
    names: Sequence[str] = ()
    parameters: Parameters | None = None

    @classmethod
    @abc.abstractmethod
    def create(cls, kind: FeatureKind, width: int, values: Mapping[str, Any], temperature: float | None) -> Self:
        """Return an empty head for `width` features, with these `values` of its settings."""

    # Learning.

    def set_inputs(self, names: Sequence[str]) -> None:
        """Take inputs with these names from here on. One that is new counts as 0 in all examples so far."""
        if names == self.names:
            return
        places = {name: place for place, name in enumerate(self.names)}
        self._move_inputs(names, np.array([places.get(name, -1) for name in names], int))
        self.names = list(names)
        self.parameters = None

    @abc.abstractmethod
    def _move_inputs(self, names: Sequence[str], old_places: np.ndarray) -> None:
        """Rearrange the sums for the new inputs. `old_places` has the place that each had, or -1."""

    @abc.abstractmethod
    def embed(self, x: np.ndarray) -> np.ndarray:
        """Return the features that are summed."""

    def summed_features(self, width: int) -> int:
        """Return the number of features that `embed` makes of `width` inputs."""
        return width

    def add(self, x: np.ndarray, members: np.ndarray) -> None:
        """Add rows to the sums. `members[row, class]` is 1 to learn a row, and -1 to remove it."""
        self.sums.add(self.embed(x), members)
        self.parameters = None

    def regroup(self, places: np.ndarray, count: int) -> None:
        """Move each class to its place among `count` classes. Those that meet are joined, and -1 removes one."""
        self.sums = self.sums.regrouped(places, count)
        self.parameters = None

    def absorb(self, other: Self) -> None:
        """Add the sums of a head that has the same inputs and classes."""
        self.sums = self.sums + other.sums
        self.parameters = None

    def clear(self) -> None:
        """Remove all examples and classes."""
        self.sums = Sums.empty(self.sums.kind, self.sums.totals.shape[1])
        self.parameters = None

    @abc.abstractmethod
    def held_out(self, x: np.ndarray, members: np.ndarray, among: np.ndarray | None = None) -> HeldOut:
        """Score examples that were just learned as if they had not been, and let the head tune itself on them.

        `among` marks the classes that these examples have to be told apart from. By default those are all.
        """

    @abc.abstractmethod
    def squares(self) -> np.ndarray | None:
        """Return about the sum of each input's squares, or None if an example's length does not reach the sums."""

    @abc.abstractmethod
    def recipe(self) -> Any:
        """Return what two heads must share for their sums to be added."""

    def novelty_recipe(self) -> Any:
        """Return what else two heads must share for their novelties to lie on one scale."""
        return None

    # Predicting.

    def solved(self) -> Parameters:
        """Return the parameters, and solve for them if the sums have changed."""
        if self.parameters is None:
            self.parameters = self.solve()
        return self.parameters

    @abc.abstractmethod
    def solve(self) -> Parameters:
        """Compute the parameters from the sums."""

    @abc.abstractmethod
    def spread(self) -> Parameters:
        """Return the parameters that `distances` takes beside those of `logits`, or in their place."""

    @abc.abstractmethod
    def shapes(self, width: int) -> Parameters:
        """Return the shapes of the parameters for `width` inputs, with those of `spread` under "spread".

        The shapes under "solution" are those of one class's row.
        """

    @abc.abstractmethod
    def logits(self, parameters: Parameters, x: Array) -> Array:
        """Return log-probabilities up to a constant, with the classes' frequencies as their priors."""

    @abc.abstractmethod
    def distances(self, parameters: Parameters, x: Array) -> Array:
        """Return how unlike each class each example is, `[examples, classes]`."""

    def novelty(self, parameters: Parameters, x: Array, classes: np.ndarray) -> Array:
        """Return how unlike all these `classes` each example is."""
        distances = self.distances(parameters | parameters.get("spread", {}), x)
        return distances[:, classes].min(axis=1)

    # Storing.

    @abc.abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the facts and the arrays that a classifier's folder keeps beside the sums."""

    @classmethod
    @abc.abstractmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Return the head that `stored` and `Sums.to_arrays` described."""

    def tuning(self) -> dict[str, np.ndarray]:
        """Return what the head has chosen and on what evidence, as arrays of fixed shapes for a checkpoint."""
        return {}

    def resume(self, arrays: Mapping[str, Any]) -> None:
        """Go on from the arrays of `tuning` and the parameters, as a checkpoint holds them."""
        return


def unit_length(x: Array) -> Array:
    """Scale each row to the length 1, as `ops.unit_length` does, but without importing JAX."""
    xp = x.__array_namespace__()
    length = xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True))
    return x / xp.where(length > 0, length, 1)


def named_random(name: str) -> np.random.RandomState:
    """Return a generator that depends only on the name, so that every shard draws alike whatever it met first."""
    return seeded_random(hashlib.sha256(name.encode()).hexdigest())


def seeded_random(digest: str) -> np.random.RandomState:
    """Return the generator for a name's SHA-256 digest. NumPy never changes the streams of `RandomState`."""
    return np.random.RandomState(np.frombuffer(bytes.fromhex(digest), "<u4"))
