"""Deadlines and cancellation of the requests that the server is answering."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator

from iclaudit_serving.errors import Code, ServingError

POLL_SECONDS = 0.05  # How often a waiting or running request is checked for a reason to stop.


@dataclasses.dataclass(frozen=True)
class Call:
    """The deadline and cancellation state of one request. By default, neither ever stops it.

    Attributes:
        deadline: The value of `time.monotonic()` at which the request times out.
        is_abandoned: A function that tells whether the client has cancelled or disconnected.
    """

    deadline: float = math.inf
    is_abandoned: Callable[[], bool] = lambda: False

    def reason_to_stop(self) -> ServingError | None:
        """Return an error if the request has timed out or been cancelled, and otherwise None."""
        if time.monotonic() >= self.deadline:
            return ServingError(
                Code.DEADLINE_EXCEEDED, "The deadline passed before the answer was ready."
            )
        if self.is_abandoned():
            return ServingError(Code.CANCELLED, "The client has cancelled or disconnected.")
        return None

    def check(self) -> None:
        """Raise a `ServingError` if the request has timed out or been cancelled."""
        if reason := self.reason_to_stop():
            raise reason


class CancellationWatcher:
    """A background thread that interrupts the work of requests that time out or are cancelled.

    The thread runs only while there is a request to watch.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[Callable[[], None], Call] = {}
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def watching(self, call: Call, interrupt: Callable[[], None]) -> Iterator[None]:
        """Run `interrupt` if `call` times out or is cancelled during the `with` block.

        `interrupt` runs on the watcher's thread, at most once, and never after the block has ended.
        """
        with self._lock:
            self._watched[interrupt] = call
            if self._thread is None:
                self._thread = threading.Thread(target=self._poll_until_idle, daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._watched.pop(interrupt, None)

    def _poll_until_idle(self) -> None:
        while self._interrupt_stopped_calls():
            time.sleep(POLL_SECONDS)

    def _interrupt_stopped_calls(self) -> bool:
        """Interrupt each timed-out or cancelled request, and return whether any others remain."""
        with self._lock:
            for interrupt, call in list(self._watched.items()):
                if call.reason_to_stop():
                    del self._watched[interrupt]
                    interrupt()
            if not self._watched:
                self._thread = None
            return bool(self._watched)
