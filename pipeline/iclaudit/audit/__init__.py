"""The audit's vocabulary, with which to `register` your own model, search, proof or threat.

The names in `__all__` are public. Every submodule is internal.
"""

from typing import TYPE_CHECKING

from iclaudit.support.lazy import lazy_attributes

if TYPE_CHECKING:
    from iclaudit.audit.core.bounds import Bounds, Objective
    from iclaudit.audit.core.edit import Edit
    from iclaudit.audit.core.goal import Goal
    from iclaudit.audit.core.model import Model, Prediction, RefitError
    from iclaudit.audit.core.question import Question
    from iclaudit.audit.core.state import AuditState
    from iclaudit.audit.core.steps import Proof, Search
    from iclaudit.audit.core.threat import Threat
    from iclaudit.audit.registry import register
    from iclaudit.tables.context import Context

__all__ = [
    "AuditState",
    "Bounds",
    "Context",
    "Edit",
    "Goal",
    "Model",
    "Objective",
    "Prediction",
    "Proof",
    "Question",
    "RefitError",
    "Search",
    "Threat",
    "register",
]

__getattr__ = lazy_attributes(
    __name__,
    {
        "audit.core.bounds": ("Bounds", "Objective"),
        "audit.core.edit": ("Edit",),
        "audit.core.goal": ("Goal",),
        "audit.core.model": ("Model", "Prediction", "RefitError"),
        "audit.core.question": ("Question",),
        "audit.core.state": ("AuditState",),
        "audit.core.steps": ("Proof", "Search"),
        "audit.core.threat": ("Threat",),
        "audit.registry": ("register",),
        "tables.context": ("Context",),
    },
)
