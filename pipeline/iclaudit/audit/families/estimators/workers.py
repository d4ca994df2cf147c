"""Parallel refits of an estimator, in worker processes on this machine or on a Ray cluster."""

import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import joblib

from iclaudit.audit.core.model import RefitError
from iclaudit.support import cluster
from iclaudit.support.errors import InputError

_MAX_PROCESSES = 8
_RETRIES = 3
_LIBRARIES = ("numpy", "scipy", "pandas", "sklearn", "xgboost", "lightgbm", "catboost")

Calls = Iterable[tuple[Any, ...]]
"""The positional arguments of each call of a function."""


def local_processes() -> int:
    """Return the number of worker processes to use on this machine: one per core, up to a cap."""
    return int(min(joblib.cpu_count(), _MAX_PROCESSES))


def _run_in_worker(
    work: Callable[..., Any], sklearn_config: dict[str, Any], *arguments: Any
) -> Any:
    """Return `work(*arguments)` under a scikit-learn configuration, or None if the refit fails.

    Warnings are silenced, since the model has already given them in the main process.
    """
    import sklearn

    try:
        with sklearn.config_context(**sklearn_config), warnings.catch_warnings(action="ignore"):
            return work(*arguments)
    except RefitError:
        return None


def run_locally(work: Callable[..., Any], calls: Calls) -> list[Any]:
    """Call a function many times in parallel, in worker processes on this machine.

    Args:
        work: The function, which must be picklable.
        calls: The arguments of each call.

    Returns:
        The result of each call, in order, or None for one that raised a `RefitError`.
    """
    import sklearn

    delayed_run = joblib.delayed(_run_in_worker)
    jobs = (delayed_run(work, sklearn.get_config(), *arguments) for arguments in calls)
    return list(joblib.Parallel(local_processes(), max_nbytes=None)(jobs))


def _library_versions() -> dict[str, str]:
    """Return the version of each machine-learning library that this process has imported."""
    return {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}


def _run_on_a_node(expected_versions: dict[str, str], *call: Any) -> Any:
    """Run one refit on a Ray node, after checking that its libraries match the main process's."""
    # Another version may fit another model, and a proof would then be about that one.
    for name, version in _library_versions().items():
        if expected_versions.get(name, version) != version:
            raise InputError(
                f"A node has {name} {version}, and this machine has {expected_versions[name]}. "
                "Install the same version on both."
            )
    return _run_in_worker(*call)


def run_on_ray(work: Callable[..., Any], calls: Calls) -> list[Any]:
    """Call a function many times in parallel, as tasks on a Ray cluster.

    A task whose worker dies is sent again, up to `_RETRIES` times.

    Args:
        work: The function, which must be picklable.
        calls: The arguments of each call.

    Returns:
        The result of each call, in order, or None for one that raised a `RefitError`.

    Raises:
        InputError: If a task raises any other error, or has no retries left.
    """
    import sklearn

    ray = cluster.ray_module()
    task = ray.remote(max_retries=cluster.NO_RETRIES)(cluster.on_the_same_code(_run_on_a_node))
    shared = _library_versions(), ray.put(work), sklearn.get_config()

    def wait_for(reference: Any, arguments: tuple[Any, ...], retries: int = _RETRIES) -> Any:
        """Return a Ray task's result, and resubmit its `arguments` if its worker was lost."""
        try:
            return ray.get(reference)
        except ray.exceptions.RayError as error:
            if retries and not isinstance(error, ray.exceptions.RayTaskError):
                return wait_for(task.remote(*shared, *arguments), arguments, retries - 1)
            cause = cluster.cause_of(error)
            raise InputError(f"The Ray cluster cannot refit the model: {cause}") from None

    pending = [(task.remote(*shared, *arguments), arguments) for arguments in calls]
    return [wait_for(reference, arguments) for reference, arguments in pending]
