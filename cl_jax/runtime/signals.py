"""Signals that reach a job from outside, and which it honours only where it can save."""

import dataclasses
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@dataclasses.dataclass
class StopRequest:
    """A flag that asks training to stop. It is also raised whenever the request that it `follows` is."""

    received: int = 0
    follows: "StopRequest | None" = None

    def request(self, signal_number: int) -> None:
        self.received = signal_number

    @property
    def signal_number(self) -> int:
        """The signal that asked to stop, or 0 while none has."""
        if self.received or self.follows is None:
            return self.received
        return self.follows.signal_number


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Turn Ctrl-C and SIGTERM into a request, which training honours at its next chance to save."""
    stop = StopRequest()
    previous_handlers = {}
    # Python lets only the main thread handle signals.
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, lambda signal_number, frame: stop.request(signal_number))
    try:
        yield stop
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
