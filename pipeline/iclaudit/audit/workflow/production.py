"""Compares the audited model's answers with those that production gave, for `--deployed`."""

from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.workflow.plan import Plan
from iclaudit.audit.workflow.result import Check
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.cells import Cells, decimal_mark
from iclaudit.tables.variants import variant_key

_FLOAT32 = 1e-6
# A log may round its numbers, but by no more than this share of the label's spread.
_COARSEST_ROUNDING = 0.01
_MOST_LISTED = 10


class LoggedAnswers:
    """The column of the queries that --deployed names. An empty cell is no answer."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        queries = plan.split.queries
        self.name, written = queries.column(str(plan.settings.deployed))
        if self.name in queries.features:
            raise InputError(f"{self.name!r} is a feature, so it cannot be --deployed. Exclude it.")
        cells = Cells(pd.Series(written, dtype=str))
        mark = plan.settings.decimal or decimal_mark({self.name: cells}, queries.title)
        self._cells = Cells(cells.raw, decimal=mark)
        self._written = written
        if self._cells.words.isna().all():
            raise InputError(f"{queries.title}: the column {self.name!r} holds no answer.")
        decimals = self._cells.words.str.extract(rf"[{mark}](\d+)$")[0].str.len().max()
        spread = 1.0 if plan.aim.classes else float(standard_deviation(plan.split.context.y))
        spread = min(spread, plan.aim.move or spread)
        last_digit = 10.0 ** -(0 if pd.isna(decimals) else decimals)
        self._rounding = min(last_digit / 2, _COARSEST_ROUNDING * spread)

    def _names(self, place: int, wanted: Any) -> bool:
        """Whether the cell spells this class. If it spells none, 1.0 or another case will do."""
        cell, classes = self._written[place], self._plan.aim.classes
        if cell in map(str, classes):
            return cell == str(wanted)
        if isinstance(wanted, str):
            return variant_key(cell) == variant_key(wanted)
        return bool(self._cells.numbers[place] == wanted)

    def _agrees(self, place: int, prediction: Prediction) -> bool:
        aim, (values, rounding) = self._plan.aim, prediction
        ours, number = aim.answer(values), self._cells.numbers[place]
        if aim.classes and aim.probability_of is None:
            return self._names(place, ours)
        if aim.classes and not self._cells.written.str.contains("[.,]").any():
            return self._names(place, aim.classes[values.argmax()])  # It logged the class.
        return bool(abs(number - ours) <= self._rounding + rounding + _FLOAT32 * abs(ours))

    def compared_with(self, clean: dict[int, Prediction]) -> Check:
        """Compares the audit's unedited predictions, which `clean` has by each query's place."""
        queries, aim = self._plan.split.queries, self._plan.aim
        logged = [
            place for place in np.flatnonzero(self._cells.words.notna()).tolist() if place in clean
        ]
        differing = [
            {
                "row": int(queries.rows[place]),
                "audited": aim.answer(clean[place].values),
                "deployed": self._written[place],
            }
            for place in logged
            if not self._agrees(place, clean[place])
        ]
        answers = f"{wording.plural(len(logged), 'answer')} in {self.name}"
        words = f"The audited model gives all {answers}, as production did."
        if differing:
            listed = "; ".join(
                f"query row {each['row']} has {each['deployed']!r}, and the audit "
                f"{wording.value(each['audited'], 7)}"
                for each in differing[:_MOST_LISTED]
            )
            rest = " --json has them all." * (len(differing) > _MOST_LISTED)
            words = (
                f"The audited model differs on {len(differing):,} of the {answers}: {listed}.{rest}"
            )
        return Check(words, {"column": self.name, "compared": len(logged), "differing": differing})
