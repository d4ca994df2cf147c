"""Keeps the process's memory flat.

glibc holds on to what each thread has freed, for that thread. Other C libraries lack the calls
that are used here against that.
"""

import ctypes
import platform

WORTH_RETURNING = 16 * 2**20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


def share_between_threads() -> None:
    """Works only before many threads have started."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 4)


def return_to_system() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
