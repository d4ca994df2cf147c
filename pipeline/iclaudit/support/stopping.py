"""Termination of a process together with its workers, and with a trustworthy exit code."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

import psutil

_exit_at_once = os._exit  # The original, which `exits_as_a_crash` replaces for a while.


def kill_descendants(pid: int | None = None) -> None:
    """Kill all descendants of the process `pid`, by default of this process.

    The resource trackers of multiprocessing and joblib are spared.
    """
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                # A resource tracker frees the others' shared memory, and then ends by itself.
                if "resource_tracker" not in " ".join(child.cmdline()):
                    child.kill()


def _terminate(*_: object) -> None:
    """Kill this process's descendants, and exit at once with the exit code for SIGTERM."""
    kill_descendants()
    _exit_at_once(128 + signal.SIGTERM)


def _wait_for_sigterm(signals: socket.socket) -> None:
    """Read signal numbers from the wake-up socket `signals`, and end the process on SIGTERM."""
    with signals:
        while number := signals.recv(1):
            if number[0] == signal.SIGTERM:
                _terminate()


def _reset_sigterm_in_child() -> None:
    """Restore the default handling of SIGTERM in a child process, just after a fork.

    A pool ends its forked workers with SIGTERM. Through the inherited wake-up socket, the parent
    would take that for a signal to itself.
    """
    if signal.getsignal(signal.SIGTERM) is _terminate:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_sigterm_in_child)


@contextlib.contextmanager
def sigterm_ends_workers() -> Iterator[None]:
    """Make SIGTERM end this process and all its descendants at once, during the `with` block.

    Python never runs a signal handler during a native call, and fitting a model may be one call of
    minutes. So a background thread also learns of the signal, through a wake-up socket.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_wait_for_sigterm, args=[receiver], daemon=True).start()
    earlier_socket = signal.set_wakeup_fd(sender.fileno())
    earlier_handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
        signal.set_wakeup_fd(earlier_socket)
        sender.close()


@contextlib.contextmanager
def exits_as_a_crash(code: int) -> Iterator[None]:
    """Make any call of `os._exit` in the `with` block end this process with the exit code `code`.

    Otherwise a user's model that calls `os._exit(0)` would make an audit look as if it had passed.
    Forked workers keep their own exit codes.
    """
    own_pid = os.getpid()

    def exit_as_a_crash(status: int) -> NoReturn:
        if os.getpid() != own_pid:  # A forked worker normally ends with `os._exit`.
            _exit_at_once(status)
        print(
            f"iclaudit: The model called os._exit({status}), so there is no result.",
            file=sys.stderr,
            flush=True,
        )
        kill_descendants()
        _exit_at_once(code)

    # Python has no hook for this: `os._exit` runs no `atexit` handler or `finally` clause, and
    # raises no audit event. The only other way is a parent process that watches this one, which
    # would add a process to every audit and have to relay its signals. So the function is replaced.
    # That guards against accidents only, since native code can still exit with any code.
    os._exit = exit_as_a_crash
    try:
        yield
    finally:
        os._exit = _exit_at_once
