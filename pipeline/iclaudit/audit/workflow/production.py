"""Compares the audited model's predictions with those logged in production, for `--deployed`."""

from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.audit.workflow.result import Check
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.cells import Cells, decimal_mark
from iclaudit.tables.variants import variant_key

_FLOAT32_ROUNDING = 1e-6
# A log may round its numbers, but by no more than this share of the label's spread.
_COARSEST_ROUNDING = 0.01
_MAX_LISTED = 10


class LoggedPredictions:
    """The predictions that production made, read from the queries' column that --deployed names.

    A query whose cell is empty is skipped.

    Args:
        plan: The audit's plan.

    Attributes:
        name: The column's name, as the file spells it.

    Raises:
        InputError: If the column is one of the features, or is empty.
    """

    def __init__(self, plan: AuditPlan) -> None:
        self._plan = plan
        queries, goal_spec = plan.split.queries, plan.goal_spec
        self.name, written = queries.column(str(plan.settings.deployed))
        if self.name in queries.features:
            raise InputError(
                f"--deployed names {self.name!r}, which is a feature. Name another column, or list "
                "this one in --exclude."
            )
        cells = Cells(pd.Series(written, dtype=str))
        mark = plan.settings.decimal or decimal_mark({self.name: cells}, queries.title)
        self._cells = Cells(cells.raw, decimal=mark)
        self._written = written
        if self._cells.words.isna().all():
            raise InputError(
                f"{queries.title}: the column {self.name!r} holds no prediction. Fill it in, or "
                "leave out --deployed."
            )
        # A logged number may be off by half of its last digit, unless that is too coarse.
        decimals = self._cells.words.str.extract(rf"[{mark}](\d+)$")[0].str.len().max()
        spread = 1.0 if goal_spec.classes else float(standard_deviation(plan.split.context.y))
        spread = min(spread, goal_spec.move or spread)
        last_digit = 10.0 ** -(0 if pd.isna(decimals) else decimals)
        self._tolerance = min(last_digit / 2, _COARSEST_ROUNDING * spread)

    def _logged_class_is(self, query: int, wanted: Any) -> bool:
        """Return whether the class that was logged for a `query` is the `wanted` one.

        A cell that spells no class exactly may differ in case, or be 1.0 for the class 1.
        """
        cell, classes = self._written[query], self._plan.goal_spec.classes
        if cell in map(str, classes):
            return cell == str(wanted)
        if isinstance(wanted, str):
            return variant_key(cell) == variant_key(wanted)
        return bool(self._cells.numbers[query] == wanted)

    def _agrees(self, query: int, prediction: Prediction) -> bool:
        """Return whether the audit's `prediction` matches the one logged for a `query`."""
        goal_spec, (values, rounding) = self._plan.goal_spec, prediction
        audited, logged = goal_spec.decode(values), self._cells.numbers[query]
        if goal_spec.classes and goal_spec.probability_of is None:
            return self._logged_class_is(query, audited)
        if goal_spec.classes and not self._cells.written.str.contains("[.,]").any():
            # The goal is on a probability, but a log without any fraction holds classes.
            return self._logged_class_is(query, goal_spec.classes[values.argmax()])
        tolerance = self._tolerance + rounding + _FLOAT32_ROUNDING * abs(audited)
        return bool(abs(logged - audited) <= tolerance)

    def compare_with(self, clean: dict[int, Prediction]) -> Check:
        """Compare the logged predictions with the audit's, and report any that differ.

        Args:
            clean: The audit's predictions without any edit, by each query's index.
        """
        queries, goal_spec = self._plan.split.queries, self._plan.goal_spec
        logged = [
            query for query in np.flatnonzero(self._cells.words.notna()).tolist() if query in clean
        ]
        differing = [
            {
                "row": int(queries.rows[query]),
                "audited": goal_spec.decode(clean[query].values),
                "deployed": self._written[query],
            }
            for query in logged
            if not self._agrees(query, clean[query])
        ]
        predictions = f"{wording.plural(len(logged), 'prediction')} in the column {self.name}"
        words = f"The audited model agrees with production on all {predictions}."
        if differing:
            listed = "; ".join(
                f"query row {each['row']} has {each['deployed']!r}, but the audit predicts "
                f"{wording.value(each['audited'], 7)}"
                for each in differing[:_MAX_LISTED]
            )
            words = (
                f"The audited model differs from production on {len(differing):,} of the "
                f"{predictions}: {listed}."
            )
            if len(differing) > _MAX_LISTED:
                words += " --json has them all."
        return Check(words, {"column": self.name, "compared": len(logged), "differing": differing})
