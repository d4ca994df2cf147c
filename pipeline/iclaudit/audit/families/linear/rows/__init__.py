"""Rows dropped from, added to or moved within a linear fit. `certificate` has the argument."""

from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threats import Add, ChangeBoth, ChangeFeatures, Drop
from iclaudit.audit.families.linear.model import LinearModel, fit_of
from iclaudit.audit.families.linear.rows.base import Base
from iclaudit.audit.families.linear.rows.certificate import Certificate
from iclaudit.audit.families.linear.rows.region import Region
from iclaudit.audit.families.linear.rows.tuning import Tuner
from iclaudit.tables.context import Flags

MAX_COLUMNS = 200
MAX_CELLS = 5_000_000
_MOST_ROUNDING = 1e-3


class _Prover:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._design = fit_of(question).design
        self._region = None if question.threat.drops else Region.of(question.threat, self._design)
        self._clean = Base(question, self._region, np.ones(len(question.context), bool))
        self._thinned = self._clean

    def rows_needed(self, query: int) -> float:
        sides = sorted(self._question.goal.sides(query), key=lambda side: side.need)
        most = self._question.rows_to_try(query)
        if self._question.goal.every:  # Rows that are too few for one side are too few.
            known = 0
            for side in reversed(sides):
                known = self._too_few(query, side, known, most, 1)
            return known + 1
        for place, side in enumerate(sides):  # They must be too few for each side.
            most = self._too_few(query, side, 0, most, most if place else 1)
        return most + 1

    def _too_few(self, query: int, side: Side, known: int, most: int, start: int) -> int:
        """From `known` to `most`: on all the rows, and then on ever fewer while that may help."""
        base = self._clean
        while known < most and side.need > side.rounding and base.determines(query):
            certificate = Certificate(self._clean, base, query, side)
            if not certificate.tolerance < _MOST_ROUNDING:
                break
            known = Tuner(certificate).too_few(known, most, start)
            kept = self._common(query, 2 * known + 2)
            if self._question.threat.adds or not 1 < kept.sum() < base.kept.sum():
                break
            if not np.array_equal(kept, self._thinned.kept):
                self._thinned = Base(self._question, self._region, kept)
            base = self._thinned
            start = 1
        return known

    def _common(self, query: int, few: int) -> Flags:
        """The rows in no rare category but the query's own.

        A few rows that can all go hold a direction alone, which leaves no share to bound.
        """
        wide = self._design.expand(self._question.context.x)
        asked = self._design.expand(self._question.queries[[query]])[0]
        other = wide != asked
        counts = other.sum(axis=0)
        return np.asarray(~other[:, counts <= min(few, len(wide) // 5)].any(axis=1))


class RowsProof(Proof):
    cost = 2
    threats = (ChangeFeatures, ChangeBoth, Drop, Add)

    def applies(self, question: Question) -> bool:
        if not isinstance(question.model, LinearModel) or question.threat.only_changes_labels:
            return False
        width = len(fit_of(question).design.feature_of)
        cells = width * (len(question.context) + len(question.threat.pool or ()))
        return (
            width <= MAX_COLUMNS and cells <= MAX_CELLS and not np.isnan(question.context.x).any()
        )

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        # A score that overflows is infinite, and proves nothing.
        with np.errstate(all="ignore"):
            prover = _Prover(question)
            rows = [(query, prover.rows_needed(query)) for query in question.unsettled()]
        yield from rows
