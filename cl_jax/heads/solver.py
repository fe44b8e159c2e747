"""What every head of the classifier does: it keeps sums, and solves for class scores when they are needed."""

import abc
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cl_jax.heads.sums import Sums

Array = Any  # It is a NumPy array, or a JAX array when a model is served under `jit` or exported.
Parameters = dict[str, Any]


class HeldOut(NamedTuple):
    """What the head says of examples when it has not learned them."""

    logits: np.ndarray  # They are -inf for a class that has no other example.
    novelty: np.ndarray  # It is NaN for an example that was not tested.


class Solver(abc.ABC):
    name: str
    sums: Sums
    names: Sequence[str] = ()  # Each of its inputs has a name.
    parameters: Parameters | None = None  # They are all that predicting needs. Changing the sums clears them.

    @abc.abstractmethod
    def embed(self, x: np.ndarray) -> np.ndarray:
        """Return the features that are summed."""

    @abc.abstractmethod
    def solve(self) -> Parameters: ...

    @abc.abstractmethod
    def logits(self, parameters: Parameters, x: Array) -> Array:
        """Return log-probabilities up to a constant, with the classes' frequencies as their priors."""

    @abc.abstractmethod
    def novelty(self, parameters: Parameters, x: Array, classes: np.ndarray) -> Array:
        """Return how unlike all these `classes` each example is."""

    @abc.abstractmethod
    def held_out(self, x: np.ndarray, members: np.ndarray) -> HeldOut:
        """Score examples that were just learned as if they had not been."""

    @abc.abstractmethod
    def move_inputs(self, names: Sequence[str], sources: np.ndarray) -> None:
        """Take inputs with these `names`. `sources` has the place that each had so far, or -1."""

    @abc.abstractmethod
    def squares(self) -> np.ndarray | None:
        """Return about the sum of each input's squares, or None if an example's length does not reach the sums."""

    @abc.abstractmethod
    def recipe(self) -> Any:
        """Return what two heads must share for their sums to be added."""

    @abc.abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the facts and the arrays that the head needs beside its sums."""

    def solved(self) -> Parameters:
        if self.parameters is None:
            self.parameters = self.solve()
        return self.parameters

    def set_inputs(self, names: Sequence[str]) -> None:
        """An input that is new was 0 in all examples so far."""
        if names != self.names:
            places = {name: place for place, name in enumerate(self.names)}
            self.move_inputs(names, np.array([places.get(name, -1) for name in names], int))
            self.names, self.parameters = list(names), None

    def clear(self) -> None:
        self.sums, self.parameters = Sums.empty(self.sums.kind, self.sums.totals.shape[1]), None

    def add(self, x: np.ndarray, members: np.ndarray) -> None:
        """`members[row, class]` is 1 to learn a row, and -1 to remove it."""
        self.sums.add(self.embed(x), members)
        self.parameters = None

    def regroup(self, places: np.ndarray, count: int) -> None:
        self.sums, self.parameters = self.sums.regrouped(places, count), None

    def absorb(self, other: "Solver") -> None:
        """Add the sums of a head that has the same inputs and classes."""
        self.sums, self.parameters = self.sums + other.sums, None


def named_random(name: str) -> np.random.RandomState:
    """Draw by name, so that every shard draws alike whatever it met first. NumPy never changes these streams."""
    return seeded_random(hashlib.sha256(name.encode()).hexdigest())


def seeded_random(seed: str) -> np.random.RandomState:
    """Draw by the SHA-256 digest of a name, for names that may not be stored."""
    return np.random.RandomState(np.frombuffer(bytes.fromhex(seed), "<u4"))
