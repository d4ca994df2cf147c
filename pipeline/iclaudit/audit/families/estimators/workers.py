"""Refits in other processes: this machine's, or a Ray cluster's."""

import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import joblib

from iclaudit.audit.core.model import RefitError
from iclaudit.support import cluster
from iclaudit.support.errors import InputError

_MOST_PROCESSES = 8
_RETRIES = 3
_LIBRARIES = ("numpy", "scipy", "pandas", "sklearn", "xgboost", "lightgbm", "catboost")

Calls = Iterable[tuple[Any, ...]]


def local_processes() -> int:
    return int(min(joblib.cpu_count(), _MOST_PROCESSES))


def _run(work: Callable[..., Any], config: dict[str, Any], *arguments: Any) -> Any:
    """None if it fails. The model has given its warnings in the first process."""
    import sklearn

    try:
        with sklearn.config_context(**config), warnings.catch_warnings(action="ignore"):
            return work(*arguments)
    except RefitError:
        return None


def on_this_machine(work: Callable[..., Any], calls: Calls) -> list[Any]:
    import sklearn

    send = joblib.delayed(_run)
    jobs = (send(work, sklearn.get_config(), *arguments) for arguments in calls)
    return list(joblib.Parallel(local_processes(), max_nbytes=None)(jobs))


def _versions() -> dict[str, str]:
    return {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}


def _run_on_a_node(versions: dict[str, str], *call: Any) -> Any:
    # Another version may fit another model, and a proof would then be about that one.
    for name, version in _versions().items():
        if versions.get(name, version) != version:
            raise InputError(f"A node has {name} {version}, and this machine {versions[name]}.")
    return _run(*call)


def on_ray(work: Callable[..., Any], calls: Calls) -> list[Any]:
    """Runs the calls as Ray tasks. One whose worker dies is sent again, up to `_RETRIES` times."""
    import sklearn

    ray = cluster.ray_module()
    task = ray.remote(max_retries=cluster.NO_RETRIES)(cluster.on_the_same_code(_run_on_a_node))
    shared = _versions(), ray.put(work), sklearn.get_config()

    def result(sent: Any, arguments: tuple[Any, ...], retries: int = _RETRIES) -> Any:
        try:
            return ray.get(sent)
        except ray.exceptions.RayError as error:
            if retries and not isinstance(error, ray.exceptions.RayTaskError):
                return result(task.remote(*shared, *arguments), arguments, retries - 1)
            cause = cluster.cause_of(error)
            raise InputError(f"The Ray cluster cannot refit the model: {cause}") from None

    pending = [(task.remote(*shared, *arguments), arguments) for arguments in calls]
    return [result(*each) for each in pending]
