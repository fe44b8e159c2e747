"""Signals that reach a job from outside, and which it honours only where it can save."""

import dataclasses
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@dataclasses.dataclass
class StopRequest:
    own_number: int = 0
    follows: "StopRequest | None" = None

    @property
    def signal_number(self) -> int:
        return self.own_number or (self.follows.signal_number if self.follows else 0)


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Turn Ctrl-C and SIGTERM into a request, which training honours at its next chance to save."""
    request = StopRequest()

    def note(signal_number: int, frame: Any) -> None:
        request.own_number = signal_number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
