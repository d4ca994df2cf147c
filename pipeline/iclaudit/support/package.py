"""The version of iclaudit, which of its distributions is installed, and the configs it ships."""

import importlib.util
import sys
from pathlib import Path

VERSION = "0.3.0"  # setup.py reads it from here.


def is_audit_only() -> bool:
    """Return whether the TensorFlow stack is absent, as in the distribution iclaudit-audit."""
    # A user's own model may have brought TensorFlow along, but hardly the other two.
    stack = ("tensorflow", "tensorflow_probability", "tensorflow_serving")
    return not all(name in sys.modules or importlib.util.find_spec(name) for name in stack)


def shipped_configs() -> dict[str, Path]:
    """Return the path of each YAML config that ships with iclaudit, by the config's name."""
    package = Path(__file__).parents[1]
    folder = package / "configs"  # An installation copies the configs into the package.
    if not folder.is_dir():  # A checkout and Bazel's runfiles have them at the top.
        folder = package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
