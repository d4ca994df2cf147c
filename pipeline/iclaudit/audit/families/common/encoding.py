"""The encoding of the `X` and `y` that a `Vote` or a `Retrieve` is given, as a `Context`.

An audit of either estimator encodes its table with the same code, so that both see the same rows.
"""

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
    """Return an estimator's input `x` as a DataFrame. A flat list becomes one column, "text"."""
    x = x if isinstance(x, pd.DataFrame | np.ndarray) else np.asarray(x, object)
    if not len(x):
        raise InputError("X has no rows.")
    return pd.DataFrame({"text": x} if x.ndim == 1 else x).infer_objects()


def coded_labels(y: Any, classifies: bool | None, *, keeps_unused: bool) -> tuple[Any, Floats]:
    """Validate an estimator's labels, and encode them as numbers or as class indices.

    Args:
        y: The labels, [rows].
        classifies: Whether the labels are classes. With None, they are if `y` is categorical or
            does not hold numbers.
        keeps_unused: Whether a categorical's categories count as classes even if no row has them.
            With False, uncategorised labels must also pass scikit-learn's check for classes.

    Returns:
        The sorted classes, or None for a regression; and the encoded labels, [rows].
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


def is_encoded_by_iclaudit(model: Model) -> bool:
    """Return whether iclaudit, rather than the user's own code, encodes the `model`'s columns."""
    return model.traits.retrieves or not model.traits.is_users_own


def _dtype_of(values: tuple[Any, ...]) -> Any:
    """Return the pandas dtype for a column of these `values`: "str" if all are text, or object."""
    return "str" if all(isinstance(value, str) for value in values) else object


def _refuse_a_word_among_numbers(name: str, cells: pd.Series) -> None:
    """Raise an `InputError` if most of a text column's `cells` are numbers, but some are not.

    One stray word makes pandas read the whole column as text, which would change every distance.
    """
    is_number = ~np.isnan(Cells(cells).numbers)
    is_mostly_numbers = 2 * is_number.sum() > len(cells)
    has_words = is_number.sum() < cells.count()
    if is_mostly_numbers and has_words:
        word = cells[~is_number].dropna().iloc[0]
        raise InputError(
            f"The column {name!r} holds numbers, and also {word!r}. Correct that, or give the "
            "column pandas' type `category`."
        )


def column_of(name: str, cells: pd.Series, model: Model) -> Column:
    """Return the `Column` for a DataFrame's column: of numbers, categories, text or vectors.

    Args:
        name: The column's name.
        cells: Its values, whose dtype decides the type.
        model: The model, whose traits say whether strings are text or categories, and whether
            vectors are recognised.
    """
    if cells.dtype.kind in "biuf":
        is_whole = cells.dtype.kind != "f" or not (cells.dropna() % 1).any()
        dtype = "float64" if cells.hasnans else getattr(cells.dtype, "numpy_dtype", cells.dtype)
        return Column(name, "whole" if is_whole else "number", (), str(dtype))
    if model.traits.retrieves and holds_vectors(cells):
        vectors = dict.fromkeys(read_vectors(cells, name).dropna())
        return Column(name, "vector", tuple(vectors), object)
    is_categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    try:
        values = cells.cat.categories if is_categorical else cells
        known = tuple(values.dropna().unique().tolist())
    except TypeError as error:
        raise InputError(f"The column {name!r} must hold numbers or text: {error}") from None
    if model.traits.reads_text:
        return Column(name, "text", known, _dtype_of(known))
    if model.traits.retrieves and cells.dtype.kind == "O" and not is_categorical:
        _refuse_a_word_among_numbers(name, cells)
        return Column(name, "text", known, _dtype_of(known))
    declared = len(known) if is_encoded_by_iclaudit(model) else 0
    return Column(name, "category", tuple(sorted(known)), _dtype_of(known), declared)


def queries_of(columns: tuple[Column, ...], frame: pd.DataFrame, model: Model) -> Context:
    """Encode the rows of a DataFrame as queries for a fitted model, in a context without labels.

    Args:
        columns: The columns that the model was fitted on, with the label last.
        frame: The rows. Its columns are matched by name, or by position if it has the right number
            of columns and none of the names.
        model: The model, which may not accept missing values.
    """
    names = [column.name for column in columns[:-1]]
    if len(frame.columns) == len(names) and not set(names) & set(map(str, frame.columns)):
        frame = frame.set_axis(names, axis=1)
    rows = encode(columns, frame)
    if np.isnan(rows.x).any() and not model.traits.takes_missing:
        raise InputError(
            f"X has missing values, which {model.name} does not take. Fill them in, or drop those "
            "rows."
        )
    return rows


def context_of(
    frame: pd.DataFrame, label: str, y: Floats, classes: Any, model: Model, source: Any
) -> Context:
    """Encode the training data that an estimator's `fit` was given as a `Context`.

    Args:
        frame: The features, [rows, features].
        label: The name of the label's column.
        y: The labels, [rows], as `coded_labels` encodes them.
        classes: The sorted classes, or None for a regression.
        model: The model, whose traits decide each column's type.
        source: Who supplied each row, or None. It is kept only if the model uses sources.
    """
    features = [column_of(str(name), cells, model) for name, cells in frame.items()]
    label_column = Column(label)
    if classes is not None:
        values = tuple(classes.tolist())
        dtype = _dtype_of(values) if classes.dtype.kind in "OU" else classes.dtype
        label_column = Column(label, "category", values, dtype)
    context = dataclasses.replace(queries_of((*features, label_column), frame, model), y=y)
    if source is None or not model.traits.takes_sources:
        return context
    sources = Sources.of(Column("source", "category", (), object), checked_sources(source))
    return dataclasses.replace(context, sources=sources)


def checked_sources(source: Any) -> Any:
    """Return each row's `source` in an array, or raise an `InputError` if any is missing."""
    names = np.asarray(source, object)
    if pd.isna(names).any() or names.ndim != 1:
        raise InputError("`source` must name one source for each row.")
    return names
