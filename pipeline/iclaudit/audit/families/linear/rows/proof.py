"""The `linear_rows` proof, which certifies ridge and least squares against edits of whole rows.

The `certificate` module derives the bound and names its sources. This one chooses the sides of a
goal to certify, and the rows on which to base each certificate.
"""

from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threats import Add, ChangeBoth, ChangeFeatures, Drop
from iclaudit.audit.families.linear.model import LinearModel, clean_fit
from iclaudit.audit.families.linear.rows.certificate import RowEditCertificate
from iclaudit.audit.families.linear.rows.region import NewRowRegion
from iclaudit.audit.families.linear.rows.subset_fit import SubsetFit
from iclaudit.audit.families.linear.rows.tuning import CertificateTuner
from iclaudit.tables.context import Flags

MAX_COLUMNS = 200
MAX_CELLS = 5_000_000
# A certificate whose inputs have a larger relative rounding error than this is not used.
_MAX_RELATIVE_ERROR = 1e-3


class RowsProof(Proof):
    """A lower bound on the rows to drop, add or rewrite to change a linear model's prediction.

    It covers ridge and least squares on a table with no missing features, of up to `MAX_COLUMNS`
    columns and `MAX_CELLS` cells once its categories are one-hot encoded.
    """

    cost = 2
    threats = (ChangeFeatures, ChangeBoth, Drop, Add)

    @override
    def applies(self, question: Question) -> bool:
        if not isinstance(question.model, LinearModel) or question.threat.only_changes_labels:
            return False
        width = len(clean_fit(question).design.feature_of)
        pool = question.threat.pool
        pool_size = 0 if pool is None else len(pool)
        cells = width * (len(question.context) + pool_size)
        return (
            width <= MAX_COLUMNS and cells <= MAX_CELLS and not np.isnan(question.context.x).any()
        )

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        # A score that overflows is infinite, and proves nothing.
        with np.errstate(all="ignore"):
            prover = _RowsProver(question)
            rows = [(query, prover.rows_needed(query)) for query in question.unsettled()]
        yield from rows


class _RowsProver:
    """Certifies a linear model's queries one by one, and keeps the fits that they can share.

    Args:
        question: The linear model, the threat, the queries and the goal.
    """

    def __init__(self, question: Question) -> None:
        self._question = question
        self._design = clean_fit(question).design
        self._region: NewRowRegion | None = None
        if not question.threat.drops:
            self._region = NewRowRegion.of(question.threat, self._design)
        self._full = SubsetFit(question, self._region, np.ones(len(question.context), bool))
        self._last_subset = self._full

    def rows_needed(self, query: int) -> float:
        """Return a lower bound on the poisoned rows that meet the goal for the `query`'s index."""
        sides = sorted(self._question.goal.sides(query), key=lambda side: side.need)
        limit = self._question.rows_to_try(query)
        if self._question.goal.every:
            # The attacker must meet every side, so the largest radius of any side holds.
            radius = 0
            for side in reversed(sides):
                radius = self._certified_radius(query, side, radius, limit, first_guess=1)
            return radius + 1
        # Any side will do for the attacker, so the smallest radius holds. The nearest side comes
        # first, and its radius is tried at once on the others.
        for index, side in enumerate(sides):
            first_guess = 1 if index == 0 else limit
            limit = self._certified_radius(query, side, 0, limit, first_guess)
        return limit + 1

    def _certified_radius(
        self, query: int, side: Side, known: int, limit: int, first_guess: int
    ) -> int:
        """Return the most poisoned rows that are proved unable to meet one side of a query's goal.

        The first certificate is based on all rows. Later ones leave out the rows of rare
        categories, and more categories count as rare as the radius grows.

        Args:
            query: The index of the query.
            side: The direction in which the prediction must move, and how far.
            known: A radius that is already proved. The result is at least this.
            limit: The largest radius that is of interest.
            first_guess: The radius to try first.
        """
        subset = self._full
        while known < limit and side.need > side.rounding and subset.determines(query):
            certificate = RowEditCertificate(self._full, subset, query, side)
            if not certificate.tolerance < _MAX_RELATIVE_ERROR:
                break
            known = CertificateTuner(certificate).certified_radius(known, limit, first_guess)
            kept = self._outside_rare_categories(query, 2 * known + 2)
            if self._question.threat.adds or not 1 < kept.sum() < subset.kept.sum():
                break
            if not np.array_equal(kept, self._last_subset.kept):
                self._last_subset = SubsetFit(self._question, self._region, kept)
            subset = self._last_subset
            first_guess = 1
        return known

    def _outside_rare_categories(self, query: int, rare_count: int) -> Flags:
        """Flag the rows that belong to no rare category, other than the query's own.

        The rows of a rare category alone determine its coefficient. If the attacker can remove them
        all, their joint leverage is 1 and their scores are infinite, although the query hardly
        depends on that coefficient. A certificate that leaves those rows out avoids this.

        Args:
            query: The index of the query.
            rare_count: A column of the design matrix marks a rare category if at most this many
                rows, and at most a fifth of all, differ from the query in that column.

        Returns:
            [rows]. Whether each row agrees with the query in every such column.
        """
        rows = self._design.expand(self._question.context.x)
        query_row = self._design.expand(self._question.queries[[query]])[0]
        differs = rows != query_row
        is_rare = differs.sum(axis=0) <= min(rare_count, len(rows) // 5)
        return np.asarray(~differs[:, is_rare].any(axis=1))
