"""From the X and y that a deployed `Vote` or `Retrieve` is given, to a context."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array, validation
from sklearn.utils.multiclass import check_classification_targets

from iclaudit.audit.core.model import Model
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Column, Context, Floats, encode


def as_frame(x: Any) -> pd.DataFrame:
    """One column of texts may come as a list."""
    x = x if isinstance(x, pd.DataFrame | np.ndarray) else np.asarray(x, object)
    if not len(x):
        raise InputError("X has no rows.")
    return pd.DataFrame({"text": x} if x.ndim == 1 else x).infer_objects()


def coded_labels(y: Any, classifies: bool | None, *, keeps_unused: bool) -> tuple[Any, Floats]:
    """The classes, or None for numbers; and each label as a number or a place among them.

    If `classifies` is None, the type of `y` decides.
    """
    if y is None:
        raise InputError("This estimator requires y to be passed, but the target y is None.")
    labels = validation.column_or_1d(np.asarray(y), warn=True)
    if pd.isna(labels).any() or (labels.dtype.kind == "f" and np.isinf(labels).any()):
        raise InputError("Input y contains NaN or infinity: every row needs a label.")
    declared = getattr(getattr(y, "dtype", None), "categories", None)
    if classifies is None:
        classifies = labels.dtype.kind not in "iuf" or declared is not None
    if not classifies:
        return None, np.asarray(check_array(labels, ensure_2d=False, dtype=float, input_name="y"))
    if labels.dtype == object and len(labels) and isinstance(labels[0], bool | np.bool_):
        labels = np.array(labels.tolist())
    if declared is None and not keeps_unused:
        check_classification_targets(labels)
    classes = np.unique(declared if keeps_unused and declared is not None else labels)
    return classes, np.asarray(np.searchsorted(classes, labels), np.float64)


def _column(name: str, cells: pd.Series, model: Model) -> Column:
    if cells.dtype.kind in "iuf":
        return Column(name, "number" if (cells.dropna() % 1).any() else "whole")
    is_declared = isinstance(cells.dtype, pd.CategoricalDtype)
    known = tuple(
        sorted((cells.cat.categories if is_declared else cells).dropna().unique().tolist())
    )
    is_text = model.reads_text or (model.keeps_text and cells.dtype.kind == "O" and not is_declared)
    return Column(name, "text" if is_text else "category", known, object)


def queries_of(columns: tuple[Column, ...], frame: pd.DataFrame, model: Model) -> Context:
    """A DataFrame with our columns' names may have them in any order."""
    names = [column.name for column in columns[:-1] if column.type != "source"]
    if len(frame.columns) == len(names) and not set(names) & set(map(str, frame.columns)):
        frame = frame.set_axis(names, axis=1)
    rows = encode(columns, frame)
    if np.isnan(rows.x).any() and not model.takes_missing:
        raise InputError(f"X has missing values, which {model.name} does not take.")
    return rows


def context_of(
    frame: pd.DataFrame, label: str, y: Floats, classes: Any, model: Model, source: Any
) -> Context:
    features = [_column(str(name), cells, model) for name, cells in frame.items()]
    last = Column(label)
    if classes is not None:
        last = Column(label, "category", tuple(classes.tolist()), object)
    context = dataclasses.replace(queries_of((*features, last), frame, model), y=y)
    if source is None or not model.takes_sources:
        return context
    return context.with_sources("source", checked_sources(source))


def checked_sources(source: Any) -> Any:
    if pd.isna(names := np.asarray(source, object)).any() or names.ndim != 1:
        raise InputError("`source` must name one source for each row.")
    return names
