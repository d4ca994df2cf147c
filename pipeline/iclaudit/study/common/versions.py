"""The versions of Python and of the libraries, which are recorded with each stored result."""

import functools
import platform
from importlib import metadata

from iclaudit.support.package import VERSION


@functools.cache
def versions() -> dict[str, str]:
    """Return the installed versions of Python, iclaudit, TensorFlow, Keras and NumPy, by name."""
    libraries = {name: metadata.version(name) for name in ("tensorflow", "keras", "numpy")}
    return {"python": platform.python_version(), "iclaudit": VERSION} | libraries
