"""Static analysis that finds which of the user's own files a module imports. It runs no code."""

import ast
import importlib.machinery
import importlib.util
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path


def is_installed(file: str) -> bool:
    """Return whether `file` belongs to the standard library or to an installed package."""
    path = Path(file)
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_library or path.is_relative_to(sysconfig.get_path("stdlib"))


def _own_specs(name: str) -> Iterator[ModuleSpec]:
    """Yield the import specs of the module `name` and its parent packages, outermost first.

    Only the user's own code is yielded, and neither iclaudit nor any installed library.
    """
    top, *inner = name.split(".")
    if top in ("iclaudit", "iclaudit_serving"):
        return
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    while spec and not (spec.has_location and is_installed(str(spec.origin))):
        yield spec
        if not (inner and spec.submodule_search_locations):
            return
        # `importlib.util.find_spec` would import the package. Searching its folders runs nothing.
        folders = list(spec.submodule_search_locations)
        found = importlib.machinery.PathFinder.find_spec(inner[0], folders)
        if found:
            found.name = f"{spec.name}.{inner.pop(0)}"
        spec = found


def _absolute_module(statement: ast.ImportFrom, package: str) -> str:
    """Return the absolute name of X in the `statement` "from X import ...", found in `package`."""
    if not statement.level:
        return statement.module or ""
    parts = package.split(".")
    levels_up = statement.level - 1  # One leading dot is the package itself.
    if levels_up:
        parts = parts[:-levels_up]
    return ".".join(filter(None, [*parts, statement.module]))


def _imported_names(spec: ModuleSpec) -> Iterator[str]:
    """Yield each absolute name in the import statements of `spec`'s source that may be a module."""
    try:
        tree = ast.parse(Path(str(spec.origin)).read_bytes())
    except (SyntaxError, ValueError):  # Importing it will say what is wrong.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(spec.name.split(".")):
            base = _absolute_module(node, spec.parent or "")
            yield from (f"{base}.{alias.name}" for alias in node.names if base)


def own_modules_imported_by(module: str) -> list[Path]:
    """Return the user's own source files that `module` imports, directly or indirectly.

    Installed libraries and the file of `module` itself are left out. The order is by module name.
    """
    files: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        for spec in _own_specs(waiting.pop()):
            if spec.has_location and spec.name not in files:
                files[spec.name] = Path(str(spec.origin))
                waiting += _imported_names(spec)
    return [files[name] for name in sorted(files) if name != module]
