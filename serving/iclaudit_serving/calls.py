"""A request's claim on the server: whether its answer is still wanted, and when it may run."""

import collections
import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator

from iclaudit_serving.errors import Code, ServingError, too_much

_POLL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Call:
    deadline: float = math.inf  # On the clock of `time.monotonic`.
    is_abandoned: Callable[[], bool] = lambda: False

    def reason_to_stop(self) -> ServingError | None:
        if time.monotonic() >= self.deadline:
            return ServingError(Code.DEADLINE_EXCEEDED, "The deadline passed before the answer.")
        if self.is_abandoned():
            return ServingError(Code.CANCELLED, "The client has cancelled or gone.")
        return None

    def check(self) -> None:
        if reason := self.reason_to_stop():
            raise reason


class Watcher:
    """One thread that interrupts the work of calls whose answer is no longer wanted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[Callable[[], None], Call] = {}
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def watching(self, call: Call, interrupt: Callable[[], None]) -> Iterator[None]:
        """Calls `interrupt` at most once, and never after the block has ended."""
        with self._lock:
            self._watched[interrupt] = call
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._watched.pop(interrupt, None)

    def _watch(self) -> None:
        while self._interrupt_unwanted():
            time.sleep(_POLL_SECONDS)

    def _interrupt_unwanted(self) -> bool:
        """Returns whether any call is left to watch."""
        with self._lock:
            for interrupt, call in list(self._watched.items()):
                if call.reason_to_stop():
                    del self._watched[interrupt]
                    interrupt()
            if not self._watched:
                self._thread = None
            return bool(self._watched)


class Places:
    """Up to `count` requests in progress, of `capacity` bytes in all. More are refused at once."""

    def __init__(self, count: int, of_what: str, capacity: float = math.inf) -> None:
        self._count = count
        self._of_what = of_what
        self._capacity = capacity
        self._lock = threading.Lock()
        self._held: list[int] = []

    @contextlib.contextmanager
    def held(self, size: int = 0) -> Iterator[None]:
        with self._lock:
            taken = len(self._held)
            if taken >= self._count or (taken and sum(self._held) + size > self._capacity):
                raise too_much(f"The queue is full, with {taken} {self._of_what}. Try later.")
            self._held.append(size)
        try:
            yield
        finally:
            with self._lock:
                self._held.remove(size)


class Lane:
    """Gives turns in order of arrival: up to `width` at once, with up to `capacity` bytes."""

    def __init__(self, width: int, capacity: int) -> None:
        self._width = width
        self._capacity = capacity
        self._changed = threading.Condition()
        self._waiting: collections.deque[object] = collections.deque()
        self._running: list[int] = []

    def _has_room(self, size: int) -> bool:
        fits = len(self._running) < self._width and sum(self._running) + size <= self._capacity
        return fits or not self._running

    @contextlib.contextmanager
    def turn(self, call: Call, size: int) -> Iterator[None]:
        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            try:
                while self._waiting[0] is not ticket or not self._has_room(size):
                    self._changed.wait(_POLL_SECONDS)
                    call.check()
                self._running.append(size)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(size)
                self._changed.notify_all()
