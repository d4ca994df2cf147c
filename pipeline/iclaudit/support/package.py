"""The version of iclaudit, and the location of the configs that ship with it."""

from pathlib import Path

VERSION = "0.2.0"  # setup.py reads it from here.


def shipped_configs() -> dict[str, Path]:
    """Return the path of each YAML config that ships with iclaudit, by the config's name."""
    package = Path(__file__).parents[1]
    folder = package / "configs"  # An installation copies the configs into the package.
    if not folder.is_dir():  # A checkout and Bazel's runfiles have them at the top.
        folder = package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
