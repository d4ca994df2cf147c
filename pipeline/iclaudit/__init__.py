"""Train in-context learners, hijack them, find their worst shift, harden them and export them.

The names in `__all__` are the public interface. Every submodule but `audit` is internal.
"""

from typing import Any

import lazy_loader

from iclaudit.audit.deploy import old_modules
from iclaudit.support import errors, quiet

# `__init__.pyi` lists the public names. Each is imported on first use, since most need TensorFlow.
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_WITHOUT_TENSORFLOW = ("InputError", "Retrieve", "Vote", "audit", "audit_table")


def __getattr__(name: str) -> Any:
    if name in __all__ and name not in _WITHOUT_TENSORFLOW:
        errors.require_tensorflow(f"iclaudit.{name}")
        quiet.import_tensorflow()
    return _import_name(name)


old_modules.install()
