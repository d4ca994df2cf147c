"""Lets `pickle` find the classes that a `Vote` of release 0.2 names, in modules that are gone.

Each loads as a bare record of its attributes, from which `Vote.__setstate__` takes what it needs.
"""

import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

_GONE = ("adapters", "config", "core", "defences")


class Record:
    def __new__(cls, *fields: Any) -> "Record":
        return super().__new__(cls)


def _stand_in(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return sys.modules["iclaudit"].Vote if name == "Vote" else Record


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        if package == "iclaudit" and rest.partition(".")[0] in _GONE:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = _stand_in


def install() -> None:
    """It comes last, so it is only asked for what does not exist."""
    sys.meta_path.append(_Finder())
