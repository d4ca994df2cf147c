"""Detection of estimators that select columns by position, and not by name.

Leaving a column out of the table shifts the later ones, which turns such an estimator into another
model than the one that its owner meant to audit.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from iclaudit.support.imports import is_installed

# These begin the names of the parameters of scikit-learn, LightGBM, XGBoost and CatBoost that list
# columns, or give one value for each column.
_PER_COLUMN_PARAMETERS = (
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


def components_of(estimator: Any) -> Iterator[Any]:
    """Yield the `estimator`, and then every estimator or function nested in its parameters."""
    yield estimator
    if not hasattr(estimator, "get_params"):
        return
    for value in estimator.get_params().values():
        if (hasattr(value, "fit") or callable(value)) and not isinstance(value, type):
            yield value


def is_user_code(component: Any) -> bool:
    """Return whether an estimator or function is defined outside every installed library.

    The parameters of such a `component` do not show how it selects columns.
    """
    module = sys.modules.get(getattr(component, "__module__", ""))
    file = getattr(module, "__file__", None)
    is_from_a_library = file is not None and is_installed(file)
    return not (is_from_a_library or isinstance(component, np.ufunc))


def _is_positional(selection: Any) -> bool:
    """Return whether a `selection` of columns uses indices or a value per column, and not names."""
    if isinstance(selection, slice):
        return isinstance(selection.start, int) or isinstance(selection.stop, int)
    if isinstance(selection, list | tuple | range | set | np.ndarray):
        return any(map(_is_positional, selection))
    return isinstance(selection, int | float | np.number | np.bool_)


def has_positional_parameters(estimator: Any) -> bool:
    """Return whether any parameter of the `estimator`, nested too, refers to a column by index."""
    for component in components_of(estimator):
        parameters = component.get_params(deep=False) if hasattr(component, "get_params") else {}
        selections = [columns for _, _, columns in parameters.get("transformers", ())]
        selections += [
            value for name, value in parameters.items() if name.startswith(_PER_COLUMN_PARAMETERS)
        ]
        if any(map(_is_positional, selections)):
            return True
    return False
