"""An import hook that lets pickles from earlier releases find classes whose modules are gone.

`pickle.load` imports a module by the name that was stored, and offers the library no hook but the
import system. So a finder supplies exactly the modules and names that are listed here.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

# These classes load as bare records, from which `old_pickles` takes what it needs.
_RETIRED = {
    # From release f259143.
    "iclaudit.adapters.function": ("Function",),
    "iclaudit.adapters.language.local": ("Local",),
    "iclaudit.adapters.language.passes": ("Tree",),
    "iclaudit.adapters.language.prompts": ("Message", "Writer"),
    "iclaudit.adapters.language.template": ("Template",),
    "iclaudit.adapters.language.tokens": ("Tokens",),
    "iclaudit.adapters.linear": ("Linear",),
    "iclaudit.adapters.outside": ("as_array", "as_categorical_frame", "as_frame"),
    "iclaudit.config.audit": ("AuditSettings",),
    "iclaudit.core.context": ("Column", "Context"),
    "iclaudit.core.design": ("Design",),
    "iclaudit.core.model": ("Prediction",),
    "iclaudit.defences.members": ("FittedMembers", "PromptedMembers"),
    "iclaudit.defences.partition": ("Keys",),
    "iclaudit.defences.voting": ("Voter", "Voting"),
    # From release 54dd51c.
    "iclaudit.audit.blackbox.answers": ("Reader",),
    "iclaudit.audit.blackbox.estimator": ("Estimator", "_Refits"),
    "iclaudit.audit.blackbox.function": ("BatchFunction", "Function"),
    "iclaudit.audit.blackbox.outside": ("_Learnt",),
    "iclaudit.audit.linear.model": ("Linear",),
    "iclaudit.audit.stores.embedders": ("Embedder",),
    "iclaudit.audit.stores.model": ("Neighbours", "Retrieving", "_Kept"),
    "iclaudit.audit.stores.retrieval": ("Ranked",),
    "iclaudit.audit.stores.similarity": ("Cosine",),
    "iclaudit.audit.stores.vectors": ("Vectors",),
    "iclaudit.audit.vote.model": ("_Kept", "_Record", "_Records"),
}
# These classes still exist with the same attributes. Each old module maps to the current module,
# and to the current name of each class.
_MOVED = {
    "iclaudit.defences.estimator": ("iclaudit", {"Vote": "Vote"}),
    "iclaudit.audit.blackbox.fitted": (
        "iclaudit.audit.families.common.fitted",
        {"Converting": "ConvertingEstimator"},
    ),
    "iclaudit.audit.blackbox.forms": (
        "iclaudit.audit.families.common.input_formats",
        {
            "Categories": "CategoricalFormat",
            "Dummies": "OneHotFormat",
            "Form": "InputFormat",
            "Numbers": "ArrayFormat",
            "Texts": "SeriesFormat",
        },
    ),
}


class RetiredObject:
    """The stand-in for an unpickled object whose class is gone. It keeps only the attributes."""

    def __new__(cls, *fields: Any) -> "RetiredObject":
        """Create an empty record, and ignore the `fields` that a named tuple is restored from."""
        return super().__new__(cls)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Discard an item while an old pickle restores a subclass of `dict`, which was a cache."""


def _resolve_old_name(module: str, name: str) -> Any:
    """Return the current class, or a stand-in, for a `name` in an earlier release's `module`."""
    if name in _RETIRED.get(module, ()):
        return type(name, (RetiredObject,), {"__module__": module})
    new_module, new_names = _MOVED.get(module, ("", {}))
    if name in new_names:
        return getattr(importlib.import_module(new_module), new_names[name])
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _OldModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that supplies earlier releases' modules, and the packages that held them."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        """Return a spec if `name` is a listed old module or one of its packages, or else None."""
        if any(f"{module}.".startswith(f"{name}.") for module in (*_RETIRED, *_MOVED)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        """Make an empty `module` resolve its old class names when they are looked up."""
        vars(module)["__getattr__"] = functools.partial(_resolve_old_name, module.__name__)


def install() -> None:
    """Install the import hook that lets pickles from earlier releases load.

    The hook goes last, so that it is asked only for modules that do not exist.
    """
    sys.meta_path.append(_OldModuleFinder())
