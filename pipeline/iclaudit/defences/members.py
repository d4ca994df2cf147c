"""The members of a deployed `Vote`. Labels are numbers, or places among the classes."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.core.context import Column, Context, Flags, Floats, Indices
from iclaudit.defences import partition, tally
from iclaudit.defences.voting import Voting
from iclaudit.learners.table_models import fresh_copies
from iclaudit.support.errors import InputError


def _take(x: Any, rows: Indices) -> Any:
    return x.iloc[rows].reset_index(drop=True) if isinstance(x, pd.DataFrame) else x[rows]


def _refuse_unanswered(votes: Floats, asked: Flags, cause: Exception | str | None) -> None:
    if not (answered := tally.is_answered(votes, asked)).all():
        why = cause or "The model's predictions are not finite."
        raise InputError(f"No part could vote on row {answered.argmin()} of X. {why}")


class FittedMembers:
    """`estimators` has a fitted copy for each part, or None where there is none to ask."""

    def __init__(self, estimator: Any, parts: int, x: Any, y: Floats, classes: Any) -> None:
        columns = [c for _, c in x.items()] if isinstance(x, pd.DataFrame) else np.atleast_2d(x.T)
        self.rows = partition.row_keys(map(partition.column_keys, columns), len(y)).split(y, parts)
        fresh, labels = fresh_copies(estimator), y if classes is None else classes[y.astype(int)]
        self.estimators: list[Any] = [None] * parts
        self.failures: list[str] = []
        self._classes, self._unasked = classes, np.full(parts, np.nan)
        self._asked = np.zeros(parts, bool)
        self._samples = [_take(x, rows[:1]) for rows in self.rows]
        for part, rows in enumerate(self.rows):
            if len(rows) and classes is not None and not np.ptp(y[rows]):
                self._unasked[part] = y[rows[0]]
            elif len(rows):
                self._asked[part], member = True, fresh()
                try:
                    member.fit(_take(x, rows), labels[rows])
                except Exception as error:
                    self.failures.append(f"{type(error).__name__}: {error}")
                else:
                    self.estimators[part] = member
        fitted = [member is not None for member in self.estimators]
        unfitted = [rows for rows, done in zip(self.rows, fitted, strict=True) if not done]
        if any(map(len, unfitted)) and (classes is None or len(classes) > 1):
            # A fault of the table or of the estimator must not pass for that of a small part.
            rows = np.concatenate([*unfitted, *list(itertools.compress(self.rows, fitted))[:1]])
            try:
                fresh().fit(_take(x, rows), labels[rows])
            except Exception:
                fresh().fit(_take(x, np.arange(len(y))), labels.copy())
        if self.failures and len(self.failures) == self._asked.sum():
            raise InputError(f"No part could be fitted. Try fewer. {self.failures[0]}")

    def _predict(self, member: Any, x: Any) -> Floats:
        answers = np.asarray(member.predict(x)).reshape(len(x))
        if self._classes is None:
            return np.where(np.isfinite(answers.astype(np.float64)), answers, np.nan)
        places = pd.Index(self._classes).get_indexer(answers)
        if (places < 0).any():
            raise InputError(f"The estimator predicted {answers[places.argmin()]!r}, no class.")
        return np.asarray(places, np.float64)

    def votes(self, x: Any) -> Floats:
        votes, everyone = np.tile(self._unasked[:, None], len(x)), np.arange(len(x))
        errors: list[Exception] = []
        for part, member in enumerate(self.estimators):

            def attempt(rows: Any, member: Any = member) -> Floats | None:
                try:
                    return self._predict(member, rows)
                except Exception as error:
                    errors[:] = [error]
                    return None

            def ask(at: Indices, part: int = part) -> bool:
                if (answers := attempt(_take(x, at))) is not None:
                    votes[part, at] = answers
                return answers is not None

            failed = member is not None and not ask(everyone) and len(x) > 1
            if failed and attempt(self._samples[part].copy()) is not None:
                tally.ask_in_halves(ask, everyone)
        _refuse_unanswered(votes, self._asked, errors[0] if errors else None)
        return votes


def _column(name: str, cells: pd.Series, reads_text: bool) -> Column:
    if cells.dtype.kind in "iuf":
        return Column(name, "number" if (cells.dropna() % 1).any() else "whole")
    values = cells.cat.categories if isinstance(cells.dtype, pd.CategoricalDtype) else cells
    known = tuple(sorted(values.dropna().unique().tolist()))
    return Column(name, "text" if reads_text else "category", known, object)


class PromptedMembers:
    """A model that takes its part as a context, run by the very code that an audit runs."""

    def __init__(self, voting: Voting, x: Any, y: Floats, classes: Any, label: str) -> None:
        frame = self._frame(x)
        features = [_column(str(n), cells, voting.reads_text) for n, cells in frame.items()]
        named = () if classes is None else tuple(classes.tolist())
        last = Column(label) if classes is None else Column(label, "category", named, object)
        self.voting, self._columns = voting, (*features, last)
        self._x, self._y = self._coded(frame)[1], y
        if np.isnan(self._x).any() and not voting.takes_missing:
            raise InputError(f"X has missing values, which {voting.member.name} does not take.")
        voting.member.on(Context(self._columns, self._x, y))

    @staticmethod
    def _frame(x: Any) -> pd.DataFrame:
        return pd.DataFrame({"text": x} if x.ndim == 1 else x).infer_objects()

    def _coded(self, frame: pd.DataFrame) -> tuple[tuple[Column, ...], Floats]:
        """A new text joins its column's values. A new category is none of those known."""
        columns, cells = list(self._columns), []
        for place, (_, values) in enumerate(frame.items()):
            if (column := columns[place]).is_numeric:
                cells.append(values.to_numpy(np.float64, na_value=np.nan))
                continue
            if column.type == "text":
                known = tuple(dict.fromkeys([*column.values, *values.dropna()]))
                columns[place] = column = dataclasses.replace(column, values=known)
            codes = pd.Index(column.values, dtype=object).get_indexer(values.astype(object))
            cells.append(np.where(codes < 0, np.nan, codes))
        return tuple(columns), np.column_stack(cells)

    def votes(self, x: Any) -> Floats:
        columns, queries = self._coded(self._frame(x))
        numeric = [column.is_numeric for column in columns[:-1]]
        if np.isnan(queries[:, numeric]).any() and not self.voting.takes_missing:
            raise InputError(f"X has missing values, which {self.voting.member.name} cannot take.")
        poll = self.voting.poll(Context(columns, self._x, self._y), queries, fresh=True)
        votes = poll.votes(bool(columns[-1].values))
        _refuse_unanswered(votes, poll.asked, "".join(self.voting.voter.failures))
        return votes
