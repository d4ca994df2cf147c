"""Counts how many parts of an ensemble must change their vote, for its prediction to change.

For one side of a goal, a part leans +1 if it votes the attacker's way, -1 if against, and 0 if
neither. A class passes its rival by the sum of the leanings. A median reaches its target only if
that sum is at least 0.
"""

import math

import numpy as np

from iclaudit.audit.core.goal import Goal
from iclaudit.tables.context import Floats, Indices

GAINS = np.array([1, 2])
# In float32, a prediction depends by about this share on the batch that it is computed in.
BATCH_NOISE = 1e-4


def leaning(goal: Goal, values: Floats, rounding: Floats | float = 0.0) -> Floats:
    """From votes [..., queries, outputs] to [..., queries, sides]. Rounding helps the attacker."""
    rounding = np.asarray(rounding)[..., None]
    if values.shape[-1] == 1:
        leans = np.where(goal.side_margins(values) <= rounding, 1.0, -1.0)
    else:
        may_win = np.arange(values.shape[-1]) == values.argmax(axis=-1)[..., None]
        may_win |= (rounding > 0) & (values + 2 * rounding >= values.max(axis=-1, keepdims=True))
        weights = goal.weights
        if goal.is_on_a_score:  # A vote is for the class or against it.
            weights = np.where(weights == weights.max(axis=-1, keepdims=True), 1.0, -1.0)
        leans = np.where(may_win[..., None, :], weights, -1.0).max(axis=-1)
    return np.where(np.isnan(values[..., :1]), 0.0, leans)


def cheapest(costs: Floats, need: int) -> tuple[float, Indices]:
    """The least cost of gaining `need`, and each part's gain. `costs` is [parts, GAINS].

    A part whose second step costs no less than its first is two steps, to be taken by price. Any
    other is best taken whole: of two that are half taken, finishing one and leaving the other
    costs less. So the answer is the cheapest few whole parts, at most one half, and steps.
    """
    gains = np.zeros(len(costs), np.intp)
    if need <= 0:
        return 0.0, gains
    half, whole = costs.min(axis=1), costs[:, 1]
    splits = np.flatnonzero(np.isfinite(half) & (whole >= 2 * half))
    steps = np.append(half[splits], whole[splits] - half[splits])
    by_price = np.argsort(steps, kind="stable")
    step_totals = np.concatenate([[0], np.cumsum(steps[by_price]), [math.inf]])
    pairs = np.flatnonzero(whole < 2 * half)
    pairs = pairs[np.argsort(whole[pairs], kind="stable")]
    pair_totals = np.append(0, np.cumsum(whole[pairs]))

    # With j parts whole, the half is a later one, or else one of the first j + 1.
    saved = whole[pairs] - half[pairs]
    later = pair_totals[:-1] + np.minimum.accumulate(half[pairs][::-1])[::-1]
    earlier = pair_totals[1:] - np.maximum.accumulate(saved)
    spent = np.array([pair_totals, np.append(later, math.inf), np.append(earlier, math.inf)])
    gained = 2 * np.arange(len(pairs) + 1) + np.array([[0], [1], [1]])
    steps_needed = np.clip(need - gained, 0, len(steps) + 1)
    totals = spent + step_totals[steps_needed]
    way, count = np.unravel_index(totals.argmin(), totals.shape)
    if math.isinf(totals[way, count]):
        return math.inf, gains
    np.add.at(gains, np.tile(splits, 2)[by_price[: steps_needed[way, count]]], 1)
    gains[pairs[: count + (way == 2)]] = 2
    if way == 1:
        gains[pairs[count + half[pairs[count:]].argmin()]] = 1
    elif way == 2:
        gains[pairs[saved[: count + 1].argmax()]] = 1
    return float(totals[way, count]), gains


def lack_of_share(leans: Floats, share: float) -> int:
    """What the leanings must gain before those in favour are this share of the votes cast.

    It tries each number of parts that may be `left` against. Each one fewer gains 1, and so does
    each one more in favour.
    """
    favour, against = int((leans > 0).sum()), int((leans < 0).sum())
    left = np.arange(against + 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        needed = np.ceil(np.nan_to_num(left * share / np.float64(max(1 - share, 0))) - 1e-6)
    needed = np.maximum(needed, favour)
    gains = (needed - favour + against - left)[needed + left <= len(leans)]
    return int(gains.min()) if share <= 1 else 2 * len(leans) + 1


def shares_needed(goal: Goal) -> Floats:
    """For each side of one query's goal on a score: the share of the votes that must favour it."""
    # A side's margin falls by 1 as that share goes from 0 to 1.
    unfavoured = np.eye(goal.weights.shape[-1])[goal.weights[0].argmin(axis=-1)]
    return np.diag(goal.side_margins(unfavoured[:, None])[:, 0]) - 1e-9


def parts_for_a_share(leans: Floats, share: float) -> float:
    """Turning a part that is against does most, and after those one that is silent."""
    turned = np.arange((leans < 1).sum() + 1)
    favour = (leans > 0).sum() + turned
    cast = favour + np.maximum((leans < 0).sum() - turned, 0)
    return float(min(turned[favour >= share * cast], default=math.inf))


def parts_to_turn(goal: Goal, values: Floats, rounding: Floats) -> float:
    """For `certify`, from one query's votes. A part that is against gains 2, and a silent one 1."""
    of_classes = values.shape[-1] > 1
    if not of_classes:
        rounding = rounding + goal.clean.rounding + BATCH_NOISE * np.nan_to_num(values).std()
    leans: Floats = leaning(goal, values, rounding)[:, 0]
    if goal.is_on_a_score:
        return max(1.0, min(map(parts_for_a_share, leans.T, shares_needed(goal))))
    lack = (goal.strict[0] & of_classes) - leans.sum(axis=0)
    against, silent = (leans < 0).sum(axis=0), (leans == 0).sum(axis=0)
    parts = np.maximum(np.ceil(lack / 2), lack - against)
    return max(1.0, float(np.where(parts <= against + silent, parts, np.inf).min()))
