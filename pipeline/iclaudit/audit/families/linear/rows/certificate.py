"""An upper bound on how far k dropped, added or rewritten rows can raise a linear prediction.

Source. Certifying a least-squares fit against the removal of any k rows, by bounds that hold for
all sets of k rows at once, is the idea of Rubinstein and Hopkins, "Robustness Auditing for Linear
Regression: To Singularity and Beyond" (ICLR 2025, arXiv 2410.07916). Their bound, which is built
from the norms of subset sums, is not used here. The argument below is this project's own, and so is
its extension to added and rewritten rows. tests/audit/test_proofs.py checks it against brute force.

Notation. Row i has the label y_i and the features u_i, which include the intercept, and the query
has the features q. The loss is L(w) = Σ (y_i - u_i·w)² plus any ridge penalty. The coordinates are
whitened, so that the clean table's penalised Gram matrix is the identity. Then the clean fit is
w* = Σ y_i u_i, its prediction is p = q·w*, and

    L(w) = L(w*) + |w - w*|².

The attacker replaces (u_i, y_i) by (u'_i, y'_i) for each i in a set S of at most k rows. A prime
marks whatever belongs to the poisoned table. For a dropped row the new one is all zeros, and for an
added row the old one is.

Step 1: the prediction is a difference of two minima. Tilt the loss, and let

    F(t) = min over w of L(w) - 2t q·w.

On a table with the Gram matrix G, completing the square gives F(t) = min L - 2t p - t² qᵀG⁻¹q.
Only the middle term is odd in t. So for any t > 0, on the poisoned table as on any other,

    4t p' = F'(-t) - F'(t).

If the edit makes G singular, this holds with the pseudo-inverse as long as F'(t) is finite, which
step 3 shows whenever the bound is finite.

Step 2: an upper bound on F'(-t). A minimum is at most the value at any weights v, which we call the
witness. With the residuals m_i = y_i - u_i·v and m'_i = y'_i - u'_i·v,

    F'(-t) <= L(w*) + |v - w*|² + 2t q·v + Σ_S (m'_i² - m_i²).

Step 3: a lower bound on F'(t). The clean F(t) = L(w*) - 2t p - t²|q|² is attained at w* + tq. Let
r_i and r'_i be the old and the new row's residuals there. Write w = w* + tq + e, a_i = u_i·e and
s_i = (u'_i - u_i)·e. Then, exactly,

    F'(t) = F(t) + min over e of |e|² + Σ_S [(r'_i - a_i - s_i)² - (r_i - a_i)²].

The rows interact only through e. To separate them, take leverage bounds: numbers α_i and β_i with

    Σ_S a_i² / α_i <= |e|²  and  Σ_S s_i² / β_i <= |e|²,  for every e and every set S of k rows.

`with_leverage_bounds` supplies them. For any θ in [0, 1], |e|² is then at least the sum over S of
(1 - θ) a_i² / α_i + θ s_i² / β_i. Letting each row choose its own a and s can only lower the
minimum further, and leaves two parabolas for each row. First,

    min over s of θ s² / β + (r' - a - s)² = κ (r' - a)²,  where κ = θ / (θ + β).

Then, with the curvature c = (1 - θ) - α (1 - κ), g = α / c and d = r - κ r',

    min over a of (1 - θ) a² / α + κ (r' - a)² - (r - a)² = κ r'² - r² - g d²,

which is attained at a = -g d. If c <= 0 there is no minimum, and g counts as infinite.

Step 4: the bound. Subtract step 3 from step 2, and subtract 4t p from both sides:

    4t (p' - p) <= C + Σ_S score_i,
    C = |v - w*|² + 2t q·(v - w*) + t²|q|²,
    score_i = m'_i² - m_i² + r_i² - κ_i r'_i² + g_i d_i².

Each score is maximised over the new rows that are legal (see `region`), and then no longer depends
on the attack. So k rows raise the prediction by at most (C + the k highest positive scores) / 4t.
This holds for every v, t > 0 and θ, so the search for good ones (see `tuning`) cannot make it
false.

Two special cases. Dropping has θ = κ = m' = 0, and the score r² / (1 - α) - m². For k = 1, α is the
row's leverage, and r² / (1 - α) is the familiar fall in the residual sum of squares when one row is
deleted. Adding has θ = 1 and no old row, hence no a, and the score m'² - r'² / (1 + β).

Leaving rows out. Each row's loss is at least 0, so step 3 may ignore any clean rows, along with
their replacements. It then runs in the coordinates of the fit to the remaining subset B, and a row
outside B has r = α = κ = 0. With that fit's least loss L_B, prediction p_B and query q_B,

    C = (L(w*) - L_B) + |v - w*|² + 2t (q·(v - w*) + p_B - p) + t²|q_B|².

Names in the code:

    v       witness                       θ     step_fraction, and 1 - θ is row_fraction
    t       tilt                          κ     retention
    m, m'   (new_)witness_residual        c     curvature
    r, r'   (new_)tilted_residual         g     amplification
    α, β    (step_)leverage_bound         d     imbalance
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.families.linear.rows.region import NewRowRegion
from iclaudit.audit.families.linear.rows.subset_fit import SubsetFit
from iclaudit.tables.context import Floats, Indices

_INITIAL_LOGIT = -3.0


@dataclasses.dataclass(frozen=True, eq=False)
class EditableRows:
    """The rows that an attacker may edit or add, with what a certificate needs to score each one.

    Arrays have an entry for each such row. Those that describe the old row are 0 for an added one.

    Attributes:
        count: How many identical rows the entry stands for. It is infinite for the one entry that
            stands for all rows that may be added freely.
        label: The old row's label, standardised.
        point: [rows, coordinates]. The old row in the whitened coordinates of the fit to all rows.
        residual: The old row's residual in the subset's fit, or 0 if it is left out of that.
        influence: The weight of the old row's label in the prediction of the subset's fit.
        leverage_bound: A leverage for the old row that holds jointly for any k rows (α).
        step_leverage_bound: The same for the step from the old row to the new one (β).
        region: What each row may become, or None if rows are only dropped.
    """

    count: Floats
    label: Floats
    point: Floats
    residual: Floats
    influence: Floats
    leverage_bound: Floats
    step_leverage_bound: Floats
    region: NewRowRegion | None

    def take(self, rows: Indices, count: Floats) -> "EditableRows":
        """Return the entries at the indices `rows`, each standing for its `count` of rows."""
        return EditableRows(
            count=count,
            label=self.label[rows],
            point=self.point[rows],
            residual=self.residual[rows],
            influence=self.influence[rows],
            leverage_bound=self.leverage_bound[rows],
            step_leverage_bound=self.step_leverage_bound[rows],
            region=None if self.region is None else self.region.take(rows),
        )


class RowScores(NamedTuple):
    """The most that editing each row adds to the bound on a prediction, and the terms behind that.

    Arrays have an entry for each editable row. The symbols are those of the module's derivation.

    Attributes:
        value: The score, which is infinite if nothing can be proved about the row. The old row's
            leverage bound enters it only through `amplification * imbalance²`.
        magnitude: The sum of the absolute values of the score's terms, which scales its rounding.
        witness_residual: m, the old row's residual at the witness.
        new_witness_residual: m', the same for the worst new row.
        tilted_residual: r, the old row's residual at the minimiser of the clean tilted loss.
        new_tilted_residual: r', the same for the worst new row.
        retention: κ, the fraction of the new row's loss that refitting cannot remove.
        curvature: c, which must be positive for the score to be finite.
        amplification: g, which is α / (1 - α) for a dropped row.
        imbalance: d, the old row's tilted residual less the retained part of the new row's.
        new_rows: [rows, columns + 2]. The worst new rows, or None if rows are only dropped.
    """

    value: Floats
    magnitude: Floats
    witness_residual: Floats
    new_witness_residual: Floats
    tilted_residual: Floats
    new_tilted_residual: Floats
    retention: Floats
    curvature: Floats
    amplification: Floats
    imbalance: Floats
    new_rows: Floats | None


class RowEditCertificate:
    """An upper bound on how far k poisoned rows can move one linear prediction in one direction.

    The bound is true for every vector of `parameters`. That vector holds the witness's coefficients
    in `full.witness_basis`, then the tilt t, then the logit of θ (see the module's derivation).
    Labels are standardised, and the query is scaled to length 1 in the fit to all rows.

    Args:
        full: The fit to all clean rows, on which F(-t) is bounded from above.
        subset: The fit on which F(t) is bounded from below. It may be `full` itself.
        query: The index of the query.
        side: The direction in which the attacker must move the prediction, and how far.

    Attributes:
        threat: The legal edits.
        need: The rise that the attacker needs, in the scaled units and less any rounding.
        tolerance: The relative rounding error that is allowed for in coordinates and labels.
        editable: The rows that may be edited, with leverage bounds of 0 as placeholders.
    """

    def __init__(self, full: SubsetFit, subset: SubsetFit, query: int, side: Side) -> None:
        self.full = full
        self.subset = subset
        self.threat = full.question.threat
        raw_labels = side.of(self.threat.context.y)
        self._label_mean = raw_labels[0] + (raw_labels - raw_labels[0]).mean()
        self._label_scale = float(standard_deviation(raw_labels)) or 1.0
        labels = self._standardised(raw_labels)
        kept_labels = labels * subset.kept
        query_length = float(np.linalg.norm(full.query_points[query]))
        self._query = full.query_points[query] / query_length
        self._subset_query = subset.query_points[query] / query_length
        self._weights = full.rows.T @ labels
        self._subset_weights = subset.rows.T @ kept_labels

        # These are L(w*) - L_B and p_B - p. In whitened coordinates, a least loss is |y|² - |w*|².
        self._label_squares = float(labels @ labels)
        self._loss_gap = self._label_squares - self._weights @ self._weights
        self._loss_gap -= kept_labels @ kept_labels - self._subset_weights @ self._subset_weights
        subset_prediction = self._subset_query @ self._subset_weights
        self._prediction_gap = subset_prediction - self._query @ self._weights

        self.need = (side.need - side.rounding) / self._label_scale / query_length
        label_error = np.spacing(np.abs(raw_labels).max()) / self._label_scale
        query_error = full.query_errors[query] + subset.query_errors[query]
        self.tolerance = float(1e-12 + 4 * label_error + 4 * query_error / query_length)
        self.editable = self._editable_rows(side, labels)

    def _standardised(self, labels: Floats) -> Floats:
        return np.asarray((labels - self._label_mean) / self._label_scale)

    def _region_with_labels(self, side: Side) -> NewRowRegion | None:
        """Return the rows that the attacker may write, with labels as the `side` values them."""
        threat = self.threat
        if self.subset.region is None:
            return None
        if threat.pool is not None:
            lowest = highest = threat.pool.y
        else:
            old_labels = np.full(1, np.nan) if threat.adds else threat.context.y
            lowest, highest = label_extremes(side, threat.limits, old_labels)
        return self.subset.region.with_labels(
            self._standardised(side.of(lowest)), self._standardised(side.of(highest))
        )

    def _editable_rows(self, side: Side, labels: Floats) -> EditableRows:
        """Return the rows that may be edited or added, given the standardised clean `labels`."""
        subset = self.subset
        region = self._region_with_labels(side)
        if region is not None and self.threat.adds:
            zeros = np.zeros(len(region.middle))
            copies = np.inf if self.threat.pool is None else 1
            return EditableRows(
                count=zeros + copies,
                label=zeros,
                point=np.zeros((len(zeros), len(self._weights))),
                residual=zeros,
                influence=zeros,
                leverage_bound=zeros,
                step_leverage_bound=zeros,
                region=region,
            )
        zeros = np.zeros(len(labels))
        return EditableRows(
            count=np.ones(len(labels)),
            label=labels,
            point=self.full.rows,
            residual=(labels - subset.rows @ self._subset_weights) * subset.kept,
            influence=subset.rows @ self._subset_query * subset.kept,
            leverage_bound=zeros,
            step_leverage_bound=zeros,
            region=region,
        )

    def with_leverage_bounds(self, k: int, scaling: Floats) -> list[EditableRows]:
        """Return the editable rows with each available set of bounds on their joint leverage.

        Every bound is rounded up, and each set is valid by itself, so the caller may take any one.

        Args:
            k: The bounds hold for any set of up to this many rows.
            scaling: [editable rows]. Any positive numbers (see `SubsetLeverageBound.row_bounds`).
        """
        editable = self.editable
        margin = self.tolerance
        if self.threat.places_rows:
            # By Cauchy-Schwarz, (step·e)² <= |step|² |e|², so β = k |step|² holds for any k steps.
            step_bound = k * self.subset.max_squared_steps * (1 + margin) + margin
            editable = dataclasses.replace(editable, step_leverage_bound=step_bound)
            if self.threat.adds:
                return [editable]
        uniform = np.full(len(editable.count), self.subset.subset_leverage.uniform_bound(k))
        by_row = self.subset.subset_leverage.row_bounds(scaling, k)
        bounds = [(bound + margin) * (1 + margin) for bound in (by_row, uniform)]
        if not self.threat.adds:
            kept = self.subset.kept
            return [dataclasses.replace(editable, leverage_bound=bound * kept) for bound in bounds]
        # A row of a pool is itself the step. If it lies outside the span of the clean rows, it may
        # be fitted exactly, so its loss must count as 0.
        extra = 0 if self.subset.spans_new_rows else np.inf
        return [dataclasses.replace(editable, step_leverage_bound=each + extra) for each in bounds]

    def initial_parameters(self) -> Floats:
        """Return the parameters of the bound from which their optimisation starts."""
        tilt = max(len(self.threat.context) ** 0.5 / 2, self.need)
        witness = self._weights
        if not self.threat.places_rows:
            witness = witness - tilt * self._query  # This attains the clean F(-t).
        return np.append(self.full.witness_basis.T @ witness, [tilt, _INITIAL_LOGIT])

    def bound_and_gradient(
        self, parameters: Floats, editable: EditableRows, k: int
    ) -> tuple[float, Floats]:
        """Return the most that k poisoned rows can raise the prediction, and that bound's gradient.

        This is the objective of the tuning. It makes no allowance for rounding, as `certify` does.

        Args:
            parameters: The bound's free parameters, with respect to which the gradient is taken.
            editable: The editable rows with leverage bounds for k rows, or a weighted sample.
            k: The number of poisoned rows.
        """
        _, bound, gradient = self._evaluate(parameters, editable, k)
        return bound, gradient

    def certify(
        self, parameters: Floats, editable: EditableRows, k: int
    ) -> tuple[RowScores, float, float]:
        """Count how many poisoned rows provably cannot meet the goal, allowing for rounding.

        Args:
            parameters: The bound's free parameters.
            editable: All the editable rows, as `with_leverage_bounds` returned them for this k.
            k: The number of rows for which the leverage bounds hold.

        Returns:
            The rows' scores, the bound on the prediction's rise for k rows, and the count. The
            count is proved only up to k. Beyond k it is a guess at what is worth trying next.
        """
        scores, bound, _ = self._evaluate(parameters, editable, k)
        if not np.isfinite(bound):
            return scores, bound, 0
        # The bound's terms are squares, whose roots sum to at most `size` and are off by at most
        # `error` in all. The squares are then off by error (2 size + error), and we allow more.
        witness, tilt = self._witness_and_tilt(parameters)
        norms = [
            self._label_squares**0.5,
            np.linalg.norm(witness),
            np.linalg.norm(tilt * self._subset_query),
            tilt,
        ]
        size = float(sum(norms) + (k * scores.magnitude.max()) ** 0.5)
        error = self.tolerance * size * (1 + scores.amplification.max()) ** 0.5
        constant, _, _ = self._constant_term(witness, tilt)
        # By step 4, rows whose scores sum to less than this cannot meet the goal.
        score_needed = 4 * tilt * self.need - constant - error * (4 * size + error)
        if not score_needed > 0:
            return scores, bound, 0
        values = np.sort(np.maximum(scores.value, 0))[::-1]
        if np.isinf(editable.count[0]):  # Each added row may be a copy of the worst one.
            return scores, bound, float(np.ceil(score_needed / values[0]) - 1)
        return scores, bound, int(np.searchsorted(np.cumsum(values), score_needed))

    def _witness_and_tilt(self, parameters: Floats) -> tuple[Floats, float]:
        return self.full.witness_basis @ parameters[:-2], float(parameters[-2])

    @property
    def _rewrites_rows(self) -> bool:
        """Whether an edit both removes an old row and writes a new one in its place."""
        return self.subset.region is not None and not self.threat.adds

    def _fractions(self, parameters: Floats) -> tuple[float, float]:
        """Return the fractions of the loss's curvature that go to the old rows and to the steps.

        For rewritten rows these are 1 - θ and θ, where θ is the sigmoid of the last parameter.
        """
        if self._rewrites_rows:
            step_fraction = 1 / (1 + np.exp(-parameters[-1]))
            return 1 - step_fraction, step_fraction
        if self.threat.adds:
            # There are no old rows, so their fraction is not spent. Any positive one gives g = 0.
            return 1.0, 1.0
        return 1.0, 0.0

    def _constant_term(self, witness: Floats, tilt: float) -> tuple[float, Floats, float]:
        """Return the part of the bound that no row contributes, and its derivatives.

        Args:
            witness: [coordinates]. The weights v at which the poisoned loss is bounded from above.
            tilt: The multiple t of the prediction by which the loss is tilted.

        Returns:
            C of step 4, its gradient in the witness, and its derivative in the tilt.
        """
        shift = witness - self._weights
        query_square = self._subset_query @ self._subset_query
        linear = self._query @ shift + self._prediction_gap
        value = self._loss_gap + shift @ shift + 2 * tilt * linear + tilt**2 * query_square
        return value, 2 * (shift + tilt * self._query), 2 * (linear + tilt * query_square)

    def _scores(self, parameters: Floats, editable: EditableRows) -> RowScores:
        """Return the most that editing each row can add to the bound, as in steps 3 and 4."""
        witness, tilt = self._witness_and_tilt(parameters)
        row_fraction, step_fraction = self._fractions(parameters)
        witness_residual = editable.label - editable.point @ witness
        tilted_residual = editable.residual - tilt * editable.influence
        if step_fraction:
            retention = step_fraction / (step_fraction + editable.step_leverage_bound)
        else:
            retention = np.zeros_like(witness_residual)
        curvature = row_fraction - editable.leverage_bound * (1 - retention)
        amplification = np.where(curvature > 0, editable.leverage_bound / curvature, np.inf)

        new_rows = None
        new_witness_residual = new_tilted_residual = np.zeros_like(witness_residual)
        if editable.region is not None:
            # The new row enters the score as m'² + (gκ - 1) κ r'² - 2 g κ r r'. Both m' and r' are
            # linear in that row's cells, so the region can maximise this exactly.
            tilted_weights = self._subset_weights + tilt * self._subset_query
            to_residuals = np.ones((editable.region.middle.shape[1], 2))
            to_residuals[:-1, 0] = -self.full.whitening @ witness
            to_residuals[:-1, 1] = -self.subset.whitening @ tilted_weights
            new_rows = editable.region.maximise(
                to_residuals,
                quadratic=(amplification * retention - 1) * retention,
                linear=-2 * amplification * retention * tilted_residual,
            )
            new_witness_residual, new_tilted_residual = (new_rows @ to_residuals).T

        imbalance = tilted_residual - retention * new_tilted_residual
        positive = new_witness_residual**2 + tilted_residual**2 + amplification * imbalance**2
        negative = witness_residual**2 + retention * new_tilted_residual**2
        magnitude = positive + negative
        return RowScores(
            value=np.where(np.isfinite(magnitude), positive - negative, np.inf),
            magnitude=magnitude,
            witness_residual=witness_residual,
            new_witness_residual=new_witness_residual,
            tilted_residual=tilted_residual,
            new_tilted_residual=new_tilted_residual,
            retention=retention,
            curvature=curvature,
            amplification=amplification,
            imbalance=imbalance,
            new_rows=new_rows,
        )

    def _evaluate(
        self, parameters: Floats, editable: EditableRows, k: int
    ) -> tuple[RowScores, float, Floats]:
        """Return the rows' scores, the bound on the prediction's rise for k rows, and its gradient.

        The bound is infinite if the tilt is not positive. The gradient only guides the tuning, and
        no proof rests on it. It holds fixed which rows are edited, and what they become.
        """
        witness, tilt = self._witness_and_tilt(parameters)
        scores = self._scores(parameters, editable)
        taken = _highest_scoring_counts(scores.value, editable.count, k)
        constant, by_witness, by_tilt = self._constant_term(witness, tilt)
        bound = float((constant + taken @ scores.value) / (4 * tilt))

        # Each `by_` is a derivative of C plus the scores taken. At the minimising a = -g d, the old
        # row's residual is r + g d, and the new row's is r' + g d before the step s is chosen.
        correction = scores.amplification * scores.imbalance
        by_witness += 2 * (taken * scores.witness_residual) @ editable.point
        by_tilt -= float(2 * (taken * (scores.tilted_residual + correction)) @ editable.influence)
        by_logit = 0.0
        if scores.new_rows is not None:
            features = scores.new_rows[:, :-1]
            retention = scores.retention
            new_residual = scores.new_tilted_residual + correction
            by_witness -= 2 * (taken * scores.new_witness_residual) @ features @ self.full.whitening
            by_features = (taken * retention * new_residual) @ features
            by_tilt += 2 * by_features @ self.subset.whitening @ self._subset_query
            if self._rewrites_rows:
                # By the envelope theorem, a score's derivative in θ is a² / α - s² / β at the
                # minimum. These two terms are θ times that, and dθ / dlogit is θ (1 - θ).
                row_fraction, step_fraction = self._fractions(parameters)
                row_term = scores.amplification * scores.imbalance**2 / scores.curvature
                step_term = new_residual**2 * retention * (1 - retention)
                by_logit = row_fraction * float(taken @ (row_term * step_fraction - step_term))
        # The quotient rule for the division by 4t adds the term in `bound`.
        gradient = np.append(by_witness @ self.full.witness_basis, [by_tilt - 4 * bound, by_logit])
        if not (tilt > 0 and np.isfinite(bound)):
            bound = np.inf
        return scores, bound, gradient / (4 * tilt)


def _highest_scoring_counts(scores: Floats, counts: Floats, k: int) -> Floats:
    """Return how many rows of each entry are among the k with the highest positive scores.

    Args:
        scores: [entries].
        counts: [entries]. How many rows each entry stands for, which may be fractional or infinite.
        k: The most rows to take in all.
    """
    order = np.argsort(-scores)
    available = np.minimum(counts[order], k)
    taken = np.empty(len(order))
    taken[order] = np.clip(k + available - np.cumsum(available), 0, available)
    taken[scores <= 0] = 0
    return taken
