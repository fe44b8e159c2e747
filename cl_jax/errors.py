"""The three ways a run can end early."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad settings or data, found before any training. The command exits with 2."""


class RunError(RuntimeError):
    """Training diverged or could not be saved. The command exits with 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after it was saved. The command exits with 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the known name that a misspelt one most resembles."""
    matchers = {candidate: difflib.SequenceMatcher(None, name, candidate) for candidate in known}
    # The quick ratio ignores order, and so favours a name whose letters were only swapped.
    return max(matchers, key=lambda candidate: matchers[candidate].ratio() + matchers[candidate].quick_ratio())


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    return InputError(
        f"unknown {kind} '{name}'; the nearest is '{nearest(name, known)}' (the 'list' command shows all)"
    )
