"""Standard output carries results alone, and a message that cannot be written changes nothing."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Messages:
    """Standard error, which drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def separated() -> Iterator[None]:
    """For a process of our own. Only `sys.stdout` reaches standard output, and only in this block.

    Native code and child processes write to descriptor 1. That becomes standard error, and stays
    so, since C flushes its buffers as late as the exit.
    """
    # Fills any of the three that the caller closed, or the next file opened would take its place.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    sys.stderr = _Messages(sys.stderr or os.fdopen(spare, "w", errors="ignore"))
    # As on standard error: a cp1252 console has no ρ, and a table may hold any character.
    encoding = sys.stdout.encoding if sys.stdout else None
    results = os.fdopen(os.dup(1), "w", buffering=1, encoding=encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = results
    try:
        yield
    finally:
        sys.stdout = sys.stderr
        with contextlib.suppress(OSError):  # The command has met this failure, and told of it.
            results.close()
