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
    """Tasks are run again if their worker dies, which Ray's joblib back end would not do."""
    import sklearn

    ray = cluster.ray_module()
    send = ray.remote(max_retries=_RETRIES)(_run_on_a_node).remote
    shared = _versions(), ray.put(work), sklearn.get_config()
    try:
        return list(ray.get([send(*shared, *arguments) for arguments in calls]))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().split("\n")[-1]
        raise InputError(f"The Ray cluster cannot refit the model: {cause}") from None
