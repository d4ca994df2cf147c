"""The versions that a result records."""

import functools
import platform
from importlib import metadata


@functools.cache
def versions() -> dict[str, str]:
    packages = ("iclaudit", "tensorflow", "keras", "numpy")
    return {"python": platform.python_version()} | {p: metadata.version(p) for p in packages}
