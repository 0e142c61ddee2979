"""Signals that end a run. Training puts them off until it has saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_ENDING = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR1")]


class Interrupted(SystemExit):
    """The exit status is 128 plus the signal's number. `together`: all ranks stop at one place."""

    def __init__(self, number: int, together: bool = False) -> None:
        super().__init__(128 + number)
        self.signal, self.together = signal.Signals(number), together


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    numbers = _ENDING if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


@contextmanager
def interruptible() -> Iterator[None]:
    """A signal unwinds the block. Lightning would turn a KeyboardInterrupt in it into status 1."""

    process = os.getpid()

    def interrupt(number: int, frame: FrameType | None) -> None:
        # A loader's forked worker inherits this, and leaves quietly only on a KeyboardInterrupt.
        raise Interrupted(number) if os.getpid() == process else KeyboardInterrupt

    try:
        with handled_by(interrupt):
            yield
    except Interrupted as stop:
        if stop.signal == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
