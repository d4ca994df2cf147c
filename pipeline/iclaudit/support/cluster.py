"""Connections to a Ray cluster that is already running. Nothing here starts a cluster."""

import contextlib
import hashlib
import importlib
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from iclaudit.support.errors import InputError, missing_extra

T = TypeVar("T")

# The value for Ray's `max_retries`. With any other, Ray endlessly retries a task that is killed for
# lack of memory, so callers count their own retries.
NO_RETRIES = 0


def ray_module() -> Any:
    """Import and return `ray`, or raise an `InputError` that says how to install it."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise missing_extra("--ray_address", "cluster") from None
    return ray


def connect(address: str, variables: Mapping[str, str]) -> Any:
    """Connect to a running Ray cluster, and return the module `ray`.

    Args:
        address: The cluster's HOST:PORT, or "auto".
        variables: Environment variables to set in the cluster's workers.

    Raises:
        InputError: If the cluster cannot be reached, or has another version of Python or Ray.
    """
    ray = ray_module()
    if address.strip() in ("", "local"):  # Ray would start a cluster for these.
        raise InputError("--ray_address takes the HOST:PORT of a cluster that is running, or auto.")
    # Plug-ins are looked up in the working directory, which is not the workers' own.
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.getcwd()]))
    environment = {"env_vars": {**variables, "PYTHONPATH": paths}}
    try:
        ray.init(address, runtime_env=environment, log_to_driver=False, logging_level="ERROR")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address}: {error}") from None
    except RuntimeError as error:
        # Ray has no exception class for a mismatch of versions, so only the text identifies it.
        if "version mismatch" not in str(error).lower():
            raise
        raise InputError(
            f"Cannot use Ray at {address}, since every node needs this machine's Python and Ray. "
            + " ".join(str(error).split())
        ) from None
    return ray


def on_the_same_code(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap the Ray task `function` so that it fails on a node with another version of iclaudit.

    The failure is an `InputError`. Hashes of the source are compared, since many commits share a
    version number. Ray pickles nested functions by value, so the check also runs on a node whose
    iclaudit lacks it.
    """

    def source_hash() -> str:
        package = Path(str(importlib.import_module("iclaudit").__file__)).parent
        files = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
        texts = [files[name].read_text("utf-8") for name in sorted(files)]
        return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]

    ours = source_hash()
    node_hash: list[str] = []  # A worker computes its node's hash once, and keeps it here.

    def checked(*arguments: Any) -> T:
        if not node_hash:
            node_hash.append(source_hash())
        if node_hash[0] != ours:
            raise InputError(
                f"The node {socket.gethostname()} has another iclaudit than this machine: its "
                f"source has the hash {node_hash[0]}, and ours {ours}. Install the same version on "
                "every node."
            )
        return function(*arguments)

    return checked


def cause_of(error: BaseException) -> str:
    """Return the message of a Ray task's `error`, without the traceback that Ray puts before it."""
    return str(getattr(error, "cause", None) or error).strip().split("\n")[-1]


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connect to the Ray cluster at `address` for the duration of a `with` block.

    This does nothing if `address` is None. If the caller has connected to Ray already, that
    connection is used and stays open.
    """
    if address is None or ray_module().is_initialized():
        yield
        return
    ray = connect(address, {})
    try:
        yield
    finally:
        ray.shutdown()
