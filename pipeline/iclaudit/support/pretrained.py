"""TabICL and TabPFN build their network anew in each `fit`. Here, refits share one."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

_LOADED = ("model_", "model_config_", "model_path_")
_CACHE_SIZE = "TABPFN_MODEL_CACHE_SIZE"


class SharedWeights:
    """It works on the classes, so it reaches an estimator however deep in a pipeline it lies."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[Any, ...], dict[str, Any]] = {}

    def _once(self, load: Callable[[Any], None]) -> Callable[[Any], None]:
        def load_once(estimator: Any) -> None:
            key = type(estimator), estimator.model_path, estimator.checkpoint_version
            if key not in self._loaded:
                load(estimator)
                self._loaded[key] = {name: getattr(estimator, name) for name in _LOADED}
            vars(estimator).update(self._loaded[key])

        return load_once

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if "tabpfn" in sys.modules and _CACHE_SIZE not in os.environ:
                os.environ[_CACHE_SIZE] = "4"
                stack.callback(os.environ.pop, _CACHE_SIZE, None)
            if tabicl := sys.modules.get("tabicl"):
                for kind in (tabicl.TabICLClassifier, tabicl.TabICLRegressor):
                    stack.callback(setattr, kind, "_load_model", kind._load_model)
                    kind._load_model = self._once(kind._load_model)
            yield
