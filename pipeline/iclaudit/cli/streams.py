"""The command's output streams, set up so that standard output carries nothing but results.

A failure to write a message to standard error changes neither the results nor the exit code.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _BestEffortStream:
    """A wrapper of a text stream that drops whatever cannot be written, and raises no error."""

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
    """Reserve standard output for what is written to `sys.stdout` inside the `with` block.

    Native code and child processes write to file descriptor 1. That is redirected to standard
    error, and stays so after the block, since C flushes its buffers as late as the exit. So use
    this only in a process that iclaudit owns, and never in a user's program.
    """
    # If the caller closed one of the descriptors 0 to 2, the next file opened would take its place.
    # So each closed one is pointed at the null device first.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    sys.stderr = _BestEffortStream(sys.stderr or os.fdopen(spare, "w", errors="ignore"))
    # Characters that the encoding lacks are escaped, as they are on standard error. A cp1252
    # console has no ρ, and a table may hold any character.
    encoding = sys.stdout.encoding if sys.stdout else None
    results = os.fdopen(os.dup(1), "w", buffering=1, encoding=encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = results
    try:
        yield
    finally:
        sys.stdout = sys.stderr
        # If writing fails here, it failed for the command too, which has reported that.
        with contextlib.suppress(OSError):
            results.close()
