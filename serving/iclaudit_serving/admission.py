"""Admission control: limits on how many requests may wait and run, and on their memory."""

import collections
import contextlib
import math
import threading
from collections.abc import Iterator

from iclaudit_serving.calls import POLL_SECONDS, Call
from iclaudit_serving.errors import resource_exhausted


class QueueLimit:
    """A limit on the number and total size of requests in progress, which refuses any more at once.

    Args:
        max_count: The most requests in progress.
        plural_noun: What the error message calls the requests, such as "searches".
        max_bytes: The limit on their total size. A request of any size is admitted if it is alone.
    """

    def __init__(self, max_count: int, plural_noun: str, max_bytes: float = math.inf) -> None:
        self._max_count = max_count
        self._plural_noun = plural_noun
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._admitted_sizes: list[int] = []

    @contextlib.contextmanager
    def reserve(self, size: int = 0) -> Iterator[None]:
        """Hold a place in the queue for a request of `size` bytes, during the `with` block.

        Raises:
            ServingError: RESOURCE_EXHAUSTED, if the queue is full.
        """
        with self._lock:
            count = len(self._admitted_sizes)
            is_over_size = count > 0 and sum(self._admitted_sizes) + size > self._max_bytes
            if count >= self._max_count or is_over_size:
                raise resource_exhausted(
                    f"The server's queue is full, with {count} {self._plural_noun}. Try again "
                    "later."
                )
            self._admitted_sizes.append(size)
        try:
            yield
        finally:
            with self._lock:
                self._admitted_sizes.remove(size)


class FifoSemaphore:
    """A first-come, first-served semaphore that limits the number and memory of running requests.

    Args:
        max_running: The most requests that run at once.
        max_bytes: The limit on their total memory. A request of any size may run alone.
    """

    def __init__(self, max_running: int, max_bytes: int) -> None:
        self._max_running = max_running
        self._max_bytes = max_bytes
        self._changed = threading.Condition()
        self._waiting: collections.deque[object] = collections.deque()
        self._running_sizes: list[int] = []

    def _has_room(self, size: int) -> bool:
        running = self._running_sizes
        fits = len(running) < self._max_running and sum(running) + size <= self._max_bytes
        return fits or not running

    @contextlib.contextmanager
    def acquire(self, call: Call, size: int) -> Iterator[None]:
        """Wait in line until a request may run, and count it as running during the `with` block.

        Args:
            call: The request's deadline and cancellation state.
            size: The bytes of memory that the request will take.

        Raises:
            ServingError: If the request times out or is cancelled while it waits.
        """
        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            try:
                while self._waiting[0] is not ticket or not self._has_room(size):
                    self._changed.wait(POLL_SECONDS)
                    call.check()
                self._running_sizes.append(size)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running_sizes.remove(size)
                self._changed.notify_all()
