"""Train in-context learners, hijack them, find their worst shift, harden them and export them.

The names in `__all__` are the public interface. Every submodule but `audit` is internal.
"""

from typing import TYPE_CHECKING

from iclaudit import audit
from iclaudit.support import old_modules
from iclaudit.support.lazy import lazy_attributes

if TYPE_CHECKING:
    from iclaudit.audit.api import audit_table
    from iclaudit.audit.stores.estimator import Retrieve
    from iclaudit.audit.vote.estimator import Vote
    from iclaudit.study.attacks.api import hijack, rows_needed
    from iclaudit.study.attacks.certificates.api import certify
    from iclaudit.study.attacks.explanation import explain
    from iclaudit.study.attacks.threat import Threat
    from iclaudit.study.export.saved_model import export_model
    from iclaudit.study.learners.outside import ForwardOnly
    from iclaudit.study.learners.storage import load, save
    from iclaudit.study.shift.api import examples_needed, safe_radius, worst_shift
    from iclaudit.study.stages.finished_run import load_run
    from iclaudit.study.tasks.function_classes import ReluTasks, SparseTasks, TreeTasks
    from iclaudit.study.tasks.gaussian import GaussianTasks
    from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, sample_prompts
    from iclaudit.study.tasks.signs import SignTasks
    from iclaudit.study.tasks.table import TableTasks
    from iclaudit.study.training.api import make_learner, train
    from iclaudit.support.errors import InputError

__all__ = [
    "ClassPrompts",
    "ForwardOnly",
    "GaussianTasks",
    "InputError",
    "Prompts",
    "ReluTasks",
    "Retrieve",
    "SignTasks",
    "SparseTasks",
    "TableTasks",
    "Threat",
    "TreeTasks",
    "Vote",
    "audit",
    "audit_table",
    "certify",
    "examples_needed",
    "explain",
    "export_model",
    "hijack",
    "load",
    "load_run",
    "make_learner",
    "rows_needed",
    "safe_radius",
    "sample_prompts",
    "save",
    "train",
    "worst_shift",
]

# Imported on first use, since most of them bring in TensorFlow.
_HOMES = {
    "study.attacks.api": ("hijack", "rows_needed"),
    "study.attacks.threat": ("Threat",),
    "study.attacks.certificates.api": ("certify",),
    "audit.api": ("audit_table",),
    "audit.stores.estimator": ("Retrieve",),
    "audit.vote.estimator": ("Vote",),
    "support.errors": ("InputError",),
    "study.export.saved_model": ("export_model",),
    "study.learners.outside": ("ForwardOnly",),
    "study.learners.storage": ("load", "save"),
    "study.shift.api": ("examples_needed", "safe_radius", "worst_shift"),
    "study.stages.finished_run": ("load_run",),
    "study.tasks.function_classes": ("ReluTasks", "SparseTasks", "TreeTasks"),
    "study.tasks.gaussian": ("GaussianTasks",),
    "study.tasks.prompts": ("ClassPrompts", "Prompts", "sample_prompts"),
    "study.tasks.signs": ("SignTasks",),
    "study.tasks.table": ("TableTasks",),
    "study.attacks.explanation": ("explain",),
    "study.training.api": ("make_learner", "train"),
}

__getattr__ = lazy_attributes(__name__, _HOMES)
old_modules.install()


def __dir__() -> list[str]:
    return __all__
