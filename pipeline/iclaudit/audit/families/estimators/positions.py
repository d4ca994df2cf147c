"""Whether a user's model picks columns by position, so that leaving one out makes another model."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from iclaudit.support.imports import is_installed

# Settings of scikit-learn, LightGBM, XGBoost and CatBoost that list columns, or one value for each.
_PER_COLUMN = (
    "categorical_feature",
    "cat_features",
    "feature_types",
    "feature_weights",
    "ignored_features",
    "interaction_c",
    "min_categories",
    "monotone_constraints",
    "monotonic_cst",
    "text_features",
)


def parts_of(estimator: Any) -> Iterator[Any]:
    """The estimator, and all the code that its settings hold."""
    yield estimator
    for part in estimator.get_params().values() if hasattr(estimator, "get_params") else ():
        if (hasattr(part, "fit") or callable(part)) and not isinstance(part, type):
            yield part


def is_own_code(part: Any) -> bool:
    """Whether it comes from no installed library, so that its settings tell us nothing."""
    file = getattr(sys.modules.get(getattr(part, "__module__", "")), "__file__", None)
    return not ((file is not None and is_installed(file)) or isinstance(part, np.ufunc))


def _counts_columns(columns: Any) -> bool:
    if isinstance(columns, slice):
        return isinstance(columns.start, int) or isinstance(columns.stop, int)
    if isinstance(columns, list | tuple | range | set | np.ndarray):
        return any(map(_counts_columns, columns))
    return isinstance(columns, int | float | np.number | np.bool_)


def names_positions(estimator: Any) -> bool:
    """Whether any setting of the estimator names a column by its number."""
    for part in parts_of(estimator):
        settings = part.get_params(deep=False) if hasattr(part, "get_params") else {}
        chosen = [columns for _, _, columns in settings.get("transformers", ())]
        chosen += [value for name, value in settings.items() if name.startswith(_PER_COLUMN)]
        if any(map(_counts_columns, chosen)):
            return True
    return False
