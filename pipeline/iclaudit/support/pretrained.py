"""Sharing of a pretrained network among refits of TabICL or TabPFN, so it is loaded only once."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

# These are all that TabICL's `_load_model` sets on an estimator.
_TABICL_LOADED_ATTRIBUTES = ("model_", "model_config_", "model_path_")
_TABPFN_CACHE_VARIABLE = "TABPFN_MODEL_CACHE_SIZE"


class SharedWeights:
    """A cache that lets copies of a TabICL or TabPFN estimator share one loaded network.

    Both libraries otherwise build their network anew in each `fit`. The cache acts on the
    libraries' classes, so it reaches an estimator however deep inside a pipeline it lies.
    """

    def __init__(self) -> None:
        self._loaded: dict[tuple[Any, ...], dict[str, Any]] = {}

    def _memoised(self, load: Callable[[Any], None]) -> Callable[[Any], None]:
        """Wrap TabICL's method `load` so that each checkpoint is loaded once, and then reused."""

        def load_once(estimator: Any) -> None:
            key = type(estimator), estimator.model_path, estimator.checkpoint_version
            if key not in self._loaded:
                load(estimator)
                self._loaded[key] = {
                    name: getattr(estimator, name) for name in _TABICL_LOADED_ATTRIBUTES
                }
            vars(estimator).update(self._loaded[key])

        return load_once

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make TabICL and TabPFN estimators reuse loaded networks when fitted in the `with` block.

        Neither library is imported here, and both are as they were after the block.
        """
        with contextlib.ExitStack() as stack:
            # TabPFN has a documented cache of built networks, which is off by default.
            if "tabpfn" in sys.modules and _TABPFN_CACHE_VARIABLE not in os.environ:
                os.environ[_TABPFN_CACHE_VARIABLE] = "4"
                stack.callback(os.environ.pop, _TABPFN_CACHE_VARIABLE, None)
            # TabICL has no such cache. Its `fit` always calls the private `_load_model`, and no
            # argument accepts a loaded network, so that method is replaced. TabICL shares networks
            # among its own estimators in the same way. The first load is still TabICL's own, which
            # passes `weights_only=True`, so a checkpoint cannot run code.
            tabicl = sys.modules.get("tabicl")
            if tabicl:
                for estimator_class in (tabicl.TabICLClassifier, tabicl.TabICLRegressor):
                    stack.callback(
                        setattr, estimator_class, "_load_model", estimator_class._load_model
                    )
                    estimator_class._load_model = self._memoised(estimator_class._load_model)
            yield
