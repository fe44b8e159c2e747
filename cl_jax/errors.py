"""The ways in which a command can end early, each with its exit status."""

import difflib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The settings or the data are invalid. It is raised before any training, and the command exits with 2.

    Examples:
        >>> import cl_jax
        >>> try:
        ...     cl_jax.models.mlp(widths=[0])
        ... except cl_jax.InputError as error:
        ...     print("model.widths" in str(error))
        True
    """


class RunError(RuntimeError):
    """Training diverged or could not be saved. The command exits with 1."""


class Unreadable(RunError):
    """The machine failed to read a stored file. The file may be whole, so nothing may replace or remove it."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after it was saved. The command exits with 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextmanager
def logged_notes() -> Iterator[list[str]]:
    """Yield a list for what the user should know about their input, and log each of its entries once."""
    notes: list[str] = []
    yield notes
    for note in dict.fromkeys(notes):
        logging.getLogger("cl_jax").warning(note)


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the known name that a misspelt one most resembles."""
    matchers = {candidate: difflib.SequenceMatcher(None, name, candidate) for candidate in known}
    # The quick ratio ignores order, and so favours a name whose letters were only swapped.
    return max(matchers, key=lambda candidate: matchers[candidate].ratio() + matchers[candidate].quick_ratio())


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not among the `known` ones, with the nearest as a suggestion."""
    return InputError(
        f"unknown {kind} '{name}'; the nearest is '{nearest(name, known)}' (the 'list' command shows all)"
    )
