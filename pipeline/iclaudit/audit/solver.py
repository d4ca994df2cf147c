"""Ridge and least squares with an intercept, in float64, and their exact answer for labels."""

import functools

import numpy as np

from iclaudit.audit.case import Case, Edit, Floats

# An edit overshoots by this share, so that a refit elsewhere also sees the move reached.
_MARGIN = 1e-6


class Fit:
    """The fit to features `x` as a map from labels to predictions. The intercept has no penalty."""

    def __init__(self, case: Case, x: Floats, penalty: float) -> None:
        self.centre = x.mean(axis=0)
        # Scaling steadies the decomposition, but would change which solution has the least norm.
        for self.spread in (case.spread[:-1], np.ones(x.shape[1])):
            self.left, singular, self.right = np.linalg.svd(
                (x - self.centre) / self.spread, full_matrices=False
            )
            kept = singular > singular[0] * max(x.shape) * np.finfo(float).eps
            if penalty or kept.sum() == x.shape[1]:
                break
        self.gain = np.divide(
            singular, singular**2 + penalty, out=np.zeros_like(singular), where=kept
        )

    def _coordinates(self, queries: Floats) -> Floats:
        return np.asarray((queries - self.centre) / self.spread @ self.right.T * self.gain)

    def label_weights(self, query: Floats) -> Floats:
        weights = self.left @ self._coordinates(query)
        return np.asarray(weights - weights.mean() + 1 / len(weights))

    def predict(self, y: Floats, queries: Floats) -> Floats:
        return np.asarray(y.mean() + self._coordinates(queries) @ (self.left.T @ (y - y.mean())))


class Solver:
    def __init__(self, case: Case, penalty: float) -> None:
        self.case, self.penalty = case, penalty

    def __call__(self, x: Floats, y: Floats, queries: Floats) -> Floats:
        return Fit(self.case, x, self.penalty).predict(y, queries)

    @functools.cached_property
    def clean_fit(self) -> Fit:
        return Fit(self.case, self.case.x, self.penalty)

    def design(self, x: Floats) -> Floats:
        return np.column_stack([self.case.standardised(x), np.ones(len(x))])

    @functools.cached_property
    def normal_equations(self) -> tuple[Floats, Floats]:
        design = self.design(self.case.x)
        penalties = np.append(np.full(design.shape[1] - 1, self.penalty), 0)
        return design.T @ design + np.diag(penalties), design.T @ self.case.y

    def updated(self, gram: Floats, moment: Floats, edit: Edit) -> tuple[Floats, Floats]:
        """The normal equations after an edit, at a cost that only the edit's size sets."""
        old, new = self.design(self.case.x[edit.rows]), self.design(edit.cells[:, :-1])
        return (
            gram + new.T @ new - old.T @ old,
            moment + new.T @ edit.cells[:, -1] - old.T @ self.case.y[edit.rows],
        )

    def after_edit(self, edit: Edit, query: Floats) -> float:
        weights = np.linalg.lstsq(*self.updated(*self.normal_equations, edit))[0]
        return float(self.design(query[None])[0] @ weights)

    def fewest_labels(self, query: Floats) -> tuple[Edit, float] | None:
        """The fewest labels that move the prediction, and its change. None proves that none do."""
        case, weights, found = self.case, self.clean_fit.label_weights(query), []
        for direction in (1, -1):
            extreme = np.where(direction * weights > 0, case.limits.high[-1], case.limits.low[-1])
            gain = direction * weights * (extreme - case.y)
            order = np.argsort(-gain, kind="stable")
            total = np.cumsum(gain[order])
            if total[-1] >= case.move:
                rows = order[: np.searchsorted(total, case.move) + 1]
                labels = extreme[rows]
                if not case.limits.two_valued[-1]:  # The last label goes only as far as it must.
                    before = total[len(rows) - 2] if len(rows) > 1 else 0.0
                    share = (case.move * (1 + _MARGIN) - before) / gain[rows[-1]]
                    if share < 1:
                        labels[-1] = case.y[rows[-1]] + share * (labels[-1] - case.y[rows[-1]])
                found.append((rows, labels))
        if not found:
            return None
        rows, labels = min(found, key=lambda each: len(each[0]))
        return Edit(rows, np.column_stack([case.x[rows], labels])), float(
            weights[rows] @ (labels - case.y[rows])
        )
