"""How a `Vote` or a `Retrieve` reads its X and y, and so how an audit of either reads its table."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core.model import Model
from iclaudit.support.errors import InputError
from iclaudit.tables.cells import Cells
from iclaudit.tables.context import Column, Context, Floats, Sources, encode
from iclaudit.tables.vectors import holds_vectors, read_vectors


def as_frame(x: Any) -> pd.DataFrame:
    """Returns X as a DataFrame. One column of texts may come as a list."""
    x = x if isinstance(x, pd.DataFrame | np.ndarray) else np.asarray(x, object)
    if not len(x):
        raise InputError("X has no rows.")
    return pd.DataFrame({"text": x} if x.ndim == 1 else x).infer_objects()


def coded_labels(y: Any, classifies: bool | None, *, keeps_unused: bool) -> tuple[Any, Floats]:
    """The classes, or None for numbers; and each label as a number or a place among them.

    If `classifies` is None, the type of `y` decides.
    """
    from sklearn.utils import check_array, validation
    from sklearn.utils.multiclass import check_classification_targets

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


def decides_columns(model: Model) -> bool:
    """Whether our code encodes the columns for this model. A user's own code does that itself."""
    return model.traits.retrieves or not model.traits.is_users_own


def _dtype_of(values: tuple[Any, ...]) -> Any:
    return "str" if all(isinstance(value, str) for value in values) else object


def _refuse_a_word_among_numbers(name: str, cells: pd.Series) -> None:
    """One word makes pandas read all the column as text, and so would change every distance."""
    is_number = ~np.isnan(Cells(cells).numbers)
    if len(cells) < 2 * is_number.sum() < 2 * cells.count():
        word = cells[~is_number].dropna().iloc[0]
        raise InputError(
            f"The column {name!r} holds numbers, and also {word!r}. Correct that, or give the "
            "column pandas' type `category`."
        )


def column_of(name: str, cells: pd.Series, model: Model) -> Column:
    """Decides, from its dtype, whether a column holds numbers, categories, text or vectors."""
    if cells.dtype.kind in "biuf":
        is_whole = cells.dtype.kind != "f" or not (cells.dropna() % 1).any()
        dtype = "float64" if cells.hasnans else getattr(cells.dtype, "numpy_dtype", cells.dtype)
        return Column(name, "whole" if is_whole else "number", (), str(dtype))
    if model.traits.retrieves and holds_vectors(cells):
        vectors = dict.fromkeys(read_vectors(cells, name).dropna())
        return Column(name, "vector", tuple(vectors), object)
    is_categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    try:
        known = tuple(
            (cells.cat.categories if is_categorical else cells).dropna().unique().tolist()
        )
    except TypeError as error:
        raise InputError(f"The column {name!r} must hold numbers or text: {error}") from None
    if model.traits.reads_text:
        return Column(name, "text", known, _dtype_of(known))
    if model.traits.retrieves and cells.dtype.kind == "O" and not is_categorical:
        _refuse_a_word_among_numbers(name, cells)
        return Column(name, "text", known, _dtype_of(known))
    declared = len(known) if decides_columns(model) else 0
    return Column(name, "category", tuple(sorted(known)), _dtype_of(known), declared)


def queries_of(columns: tuple[Column, ...], frame: pd.DataFrame, model: Model) -> Context:
    """Encodes the rows of X. A DataFrame with our columns' names may have them in any order."""
    names = [column.name for column in columns[:-1]]
    if len(frame.columns) == len(names) and not set(names) & set(map(str, frame.columns)):
        frame = frame.set_axis(names, axis=1)
    rows = encode(columns, frame)
    if np.isnan(rows.x).any() and not model.traits.takes_missing:
        raise InputError(f"X has missing values, which {model.name} does not take.")
    return rows


def context_of(
    frame: pd.DataFrame, label: str, y: Floats, classes: Any, model: Model, source: Any
) -> Context:
    """Encodes what `fit` was given. `classes` and `y` are those of `coded_labels`."""
    features = [column_of(str(name), cells, model) for name, cells in frame.items()]
    last = Column(label)
    if classes is not None:
        values = tuple(classes.tolist())
        dtype = _dtype_of(values) if classes.dtype.kind in "OU" else classes.dtype
        last = Column(label, "category", values, dtype)
    context = dataclasses.replace(queries_of((*features, last), frame, model), y=y)
    if source is None or not model.traits.takes_sources:
        return context
    sources = Sources.of(Column("source", "category", (), object), checked_sources(source))
    return dataclasses.replace(context, sources=sources)


def checked_sources(source: Any) -> Any:
    """Returns the sources as an array, and refuses a row without one."""
    if pd.isna(names := np.asarray(source, object)).any() or names.ndim != 1:
        raise InputError("`source` must name one source for each row.")
    return names
