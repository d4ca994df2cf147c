"""Connecting to a Ray cluster that is running already. Nothing here starts one."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from iclaudit.support.errors import InputError, missing_extra


def ray_module() -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise missing_extra("--ray_address", "cluster") from None
    return ray


def connect(address: str, variables: Mapping[str, str]) -> Any:
    """Returns the module `ray`. Its workers get these environment `variables`."""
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
    return ray


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Does nothing without an `address`. A connection that the caller has made is used and kept."""
    if address is None or ray_module().is_initialized():
        yield
        return
    ray = connect(address, {})
    try:
        yield
    finally:
        ray.shutdown()
