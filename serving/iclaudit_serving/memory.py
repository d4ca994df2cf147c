"""Tuning of glibc's `malloc`, so that a long-running process does not keep growing in memory.

glibc keeps the memory that a thread frees in that thread's arena, and does not return it to the
operating system. With any other C library, the functions here do nothing.
"""

import ctypes
import platform

TRIM_THRESHOLD_BYTES = 16 * 2**20  # Less freed memory than this is not worth returning.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8  # The parameter of `mallopt`, as glibc's malloc.h numbers it.


def limit_malloc_arenas() -> None:
    """Limit `malloc` to four arenas, so that threads reuse each other's freed memory.

    This works only before many threads have started.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 4)


def return_to_system() -> None:
    """Return the heap's free memory to the operating system, with `malloc_trim`."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
