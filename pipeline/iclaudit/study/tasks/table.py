"""A task family whose prompts are drawn from the rows of a real table."""

import copy
import logging
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from iclaudit.study.tasks.family import BuiltInTaskFamily
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, distinct_rows, from_sequence
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Column, Context, Floats
from iclaudit.tables.reading import read_table
from iclaudit.tables.settings import TableSettings


def one_hot_features(columns: Sequence[Column], x: Floats) -> Floats:
    """Return a table's encoded features `x` as numbers, with categorical `columns` one-hot encoded.

    A value that its column does not list, as a query may have, gets all zeros.
    """
    return np.column_stack(
        [
            cells if column.is_numeric else cells[:, None] == np.arange(len(column.values))
            for column, cells in zip(columns, x.T, strict=True)
        ]
    ).astype(float)


def _with_flags_explained(message: str) -> str:
    """Return a `message` of the table reader, with how to give a task any flag that it names."""
    if " --" not in message:
        return message
    return f"{message} A `table` task takes such a flag as a setting, without the dashes."


def _read_context(path: str, label: str, **options: Any) -> Context:
    """Read the table at `path` with the `options` of `read_table`, and log the reader's notes."""
    try:
        table = read_table(path, label, **options)
    except InputError as error:
        raise InputError(_with_flags_explained(str(error))) from None
    for note in table.notes:
        logging.getLogger(__name__).warning("%s", _with_flags_explained(note))
    return table.context


def _standardised(values: Floats, reference: Floats) -> Floats:
    """Standardise each column of `values` by the mean and standard deviation of `reference`.

    A column that is constant in `reference` is only centred.
    """
    spread = reference.std(axis=0)
    return np.asarray((values - reference.mean(axis=0)) / np.where(spread > 0, spread, 1))


class TableTasks(BuiltInTaskFamily):
    """A task family whose prompts are distinct random rows of one table, the last being the query.

    The rows are split once. Training draws from one split and everything else from the held-out
    split, so no model is scored on a row that it may have memorised. The training split sets the
    mean and scale by which features and numeric labels are standardised.

    Args:
        path: The table, in any format that an audit reads.
        label: The column to predict.
        dimension: The number of features in a row, which is reached by padding with zeros. By
            default, the table's own number.
        length: The number of labelled rows in a prompt.
        classify: Whether the label has two classes. The one that sorts first becomes -1.
        features: The columns to use. By default, all but the label.
        drop_missing: Whether to leave out rows with missing values.
        held_out: The share of the rows that no training sees.
        **reading: `exclude`, `categories`, `spellings`, `sheet`, `missing` and `decimal`, which say
            how to read the file, as in an audit.

    Example:
        TableTasks("examples/diabetes.csv", "progression", length=30)
    """

    kind = "table"
    classify: bool

    def __init__(
        self,
        path: str | os.PathLike[str],
        label: str,
        dimension: int | None = None,
        length: int = 15,
        *,
        classify: bool = False,
        features: Sequence[str] = (),
        drop_missing: bool = False,
        held_out: float = 0.5,
        **reading: Any,
    ) -> None:
        path = os.fspath(path)
        chosen = {"features": features, "drop_missing": drop_missing}
        reading = dict(TableSettings.parse(chosen | reading))
        table = _read_context(path, label, classify=classify, **reading)
        x = one_hot_features(table.features, table.x)
        super().__init__(
            path=path,
            label=label,
            dimension=x.shape[1] if dimension is None else dimension,
            length=length,
            classify=classify,
            held_out=held_out,
            **reading,
        )
        # The settings and the file's hash together identify the split.
        self.held_out_part = self.settings.with_file_hash()
        if x.shape[1] > self.dimension:
            raise InputError(
                f"{path} gives {x.shape[1]} features, and the task's dimension is "
                f"{self.dimension}. Set `dimension: {x.shape[1]}`, or choose some with `features`."
            )
        classes = len(table.classes)
        if classes != (2 if classify else 0):
            if classes == 2:
                remedy = "Set `classify: true`."
            else:
                remedy = "Choose a `label` that is numeric, or that has exactly two classes."
            raise InputError(f"The label {label!r} has {classes} classes. {remedy}")
        order = np.random.default_rng(0).permutation(len(x))
        self._rows, self._training_rows = np.split(order, [round(held_out * len(x))])
        self._check_rows("Raise")
        scaling = self._training_rows if len(self._training_rows) else self._rows
        y = table.y
        self._x = np.pad(_standardised(x, x[scaling]), [(0, 0), (0, self.dimension - x.shape[1])])
        self._y = 2 * y - 1 if classify else _standardised(y, y[scaling])

    def _check_rows(self, remedy: str) -> None:
        """Check that the split in use has enough rows for one prompt and its query.

        Args:
            remedy: "Raise" or "Lower": what the error tells the user to do to `held_out`.
        """
        if len(self._rows) <= self.length:
            raise InputError(
                f"A prompt takes {self.length + 1} rows, and its part of the table has "
                f"{len(self._rows)}. {remedy} `held_out`, or lower `length`."
            )

    def for_training(self) -> Self:
        """Return a copy of this task family that draws from the training rows, not the held-out."""
        tasks = copy.copy(self)
        tasks._rows = self._training_rows
        tasks._check_rows("Lower")
        return tasks

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draw `count` prompts of distinct rows of the table, using the stateless `seed`."""
        rows = distinct_rows(seed, count, len(self._rows), self.length + 1)
        x, y = (tf.gather(np.float32(part[self._rows]), rows) for part in (self._x, self._y))
        prompts = from_sequence(x, y)
        return ClassPrompts(*prompts) if self.classify else prompts
