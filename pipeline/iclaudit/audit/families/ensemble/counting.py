"""Counts how many members of an ensemble must change their vote for its prediction to change.

An attacker's goal has one or more sides: the directions in which a number may move, or the pairs of
classes of which one must overtake the other. For one side, a member's signed vote is +1 if it is
for the attacker, -1 if it is against, and 0 if the member abstains or votes for a third class.

- One class overtakes another only if the signed votes sum to at least 0, or to at least 1 if that
  class would lose a tie. This is the count of Levine and Feizi (arXiv 2006.14768).
- A median reaches a target only if the signed votes sum to at least 0. Otherwise more than half of
  the votes fall short, and those include both middle ones.

The gain of a member is the rise in its signed vote after an attack, which is at most 2.
"""

import math

import numpy as np

from iclaudit.audit.core.goal import Goal
from iclaudit.tables.context import Floats, Indices

# The amounts by which a signed vote can rise. Arrays of costs have one column for each.
GAINS = np.array([1, 2])
# In float32, a prediction depends by about this share on the batch that it is computed in.
BATCH_NOISE = 1e-4
# The kinds of solution that `cheapest_gains` compares, by which concave part, if any, gains only 1.
_NO_SINGLE, _LATER_SINGLE, _EARLIER_SINGLE = range(3)


def signed_votes(goal: Goal, values: Floats, rounding: Floats | float = 0.0) -> Floats:
    """Return +1 for each member's vote that is for the attacker, -1 if against, and 0 if neither.

    Args:
        goal: The attacker's goal on the queries.
        values: [..., queries, outputs]. The members' predictions, with NaN where one abstains.
        rounding: [..., queries]. A bound on their rounding error. A vote that is this close to
            going either way is counted in the attacker's favour.

    Returns:
        [..., queries, sides], for each side of the goal.
    """
    rounding = np.asarray(rounding)[..., None]
    if values.shape[-1] == 1:
        signs = np.where(goal.side_margins(values) <= rounding, 1.0, -1.0)
    else:
        may_win = np.arange(values.shape[-1]) == values.argmax(axis=-1)[..., None]
        may_win |= (rounding > 0) & (values + 2 * rounding >= values.max(axis=-1, keepdims=True))
        weights = goal.weights
        if goal.is_on_a_score:  # For one class's share, each vote is for that class or against it.
            weights = np.where(weights == weights.max(axis=-1, keepdims=True), 1.0, -1.0)
        signs = np.where(may_win[..., None, :], weights, -1.0).max(axis=-1)
    return np.where(np.isnan(values[..., :1]), 0.0, signs)


def cheapest_gains(costs: Floats, need: int) -> tuple[float, Indices]:
    """Choose a gain of 0, 1 or 2 for each part, so that the gains reach `need` at the least cost.

    This small knapsack problem is solved exactly by sorting. Call a part convex if its second unit
    of gain costs no less than its first, and concave otherwise.

    - The units of the convex parts can be bought one by one, the cheapest first.
    - At most one concave part gains exactly 1. If two did, it would cost less to give the one with
      the cheaper first unit both units, and the other none.

    So an optimum consists of the cheapest few concave parts at a gain of 2, at most one concave
    part at a gain of 1, and the cheapest convex units. All such combinations are compared.

    Args:
        costs: [parts, 2]. What each part costs at a gain of 1 and of 2, or inf if it is impossible.
        need: The total gain to reach.

    Returns:
        The least total cost, which is inf if `need` is out of reach, and each part's gain, [parts].
    """
    gains = np.zeros(len(costs), np.intp)
    if need <= 0:
        return 0.0, gains
    single, double = costs.min(axis=1), costs[:, 1]
    convex = np.flatnonzero(np.isfinite(single) & (double >= 2 * single))
    unit_costs = np.append(single[convex], double[convex] - single[convex])
    unit_order = np.argsort(unit_costs, kind="stable")
    unit_totals = np.concatenate([[0], np.cumsum(unit_costs[unit_order]), [math.inf]])
    concave = np.flatnonzero(double < 2 * single)
    concave = concave[np.argsort(double[concave], kind="stable")]
    double_totals = np.append(0, np.cumsum(double[concave]))

    # Let j concave parts gain 2. The one that gains 1 comes after the first j, or else it is the
    # one among the first j + 1 that saves most by giving up its second unit.
    savings = double[concave] - single[concave]
    with_later = double_totals[:-1] + np.minimum.accumulate(single[concave][::-1])[::-1]
    with_earlier = double_totals[1:] - np.maximum.accumulate(savings)
    # The arrays from here on are indexed by [kind of solution, j].
    concave_costs = np.array(
        [double_totals, np.append(with_later, math.inf), np.append(with_earlier, math.inf)]
    )
    concave_gains = 2 * np.arange(len(concave) + 1) + np.array([[0], [1], [1]])
    units_needed = np.clip(need - concave_gains, 0, len(unit_costs) + 1)
    totals = concave_costs + unit_totals[units_needed]
    kind, doubles = np.unravel_index(totals.argmin(), totals.shape)
    if math.isinf(totals[kind, doubles]):
        return math.inf, gains

    units_bought = unit_order[: units_needed[kind, doubles]]
    np.add.at(gains, np.tile(convex, 2)[units_bought], 1)
    gains[concave[:doubles]] = 2
    if kind == _LATER_SINGLE:
        gains[concave[doubles + single[concave[doubles:]].argmin()]] = 1
    elif kind == _EARLIER_SINGLE:
        gains[concave[doubles]] = 2
        gains[concave[savings[: doubles + 1].argmax()]] = 1
    return float(totals[kind, doubles]), gains


def required_shares(goal: Goal) -> Floats:
    """Return the share of the votes that the attacker needs, for a goal on one class's share.

    Args:
        goal: The goal for a single query.

    Returns:
        [sides], for each side of the goal.
    """
    # A side's margin falls by 1 as the attacker's share goes from 0 to 1. So the share that is
    # needed equals the margin when every vote is against the attacker.
    all_against = np.eye(goal.weights.shape[-1])[goal.weights[0].argmin(axis=-1)]
    return np.diag(goal.side_margins(all_against[:, None])[:, 0]) - 1e-9


def gain_to_reach_share(signs: Floats, share: float) -> int:
    """Return how far the sum of signed votes must rise before the attacker has a share of them.

    If a votes remain against the attacker, at least a * share / (1 - share) must be in favour. Each
    vote fewer against gains 1, and so does each one more in favour. Every value of a is tried.

    Args:
        signs: [parts]. +1 for a vote in the attacker's favour, -1 against, and 0 for an abstention.
        share: The share of the votes cast that must be in favour. If it is above 1, the result is
            more than any attack can gain.
    """
    in_favour, against = int((signs > 0).sum()), int((signs < 0).sum())
    remaining = np.arange(against + 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        needed = np.ceil(np.nan_to_num(remaining * share / np.float64(max(1 - share, 0))) - 1e-6)
    needed = np.maximum(needed, in_favour)
    gains = (needed - in_favour + against - remaining)[needed + remaining <= len(signs)]
    return int(gains.min()) if share <= 1 else 2 * len(signs) + 1


def flips_to_reach_share(signs: Floats, share: float) -> float:
    """Return the fewest members that must change their vote to give the attacker a share, or inf.

    Flipping a vote that is against raises the share most, so those are flipped before abstentions.

    Args:
        signs: [parts]. +1 for a vote in the attacker's favour, -1 against, and 0 for an abstention.
        share: The share of the votes cast that must be in favour.
    """
    flips = np.arange((signs < 1).sum() + 1)
    in_favour = (signs > 0).sum() + flips
    cast = in_favour + np.maximum((signs < 0).sum() - flips, 0)
    return float(min(flips[in_favour >= share * cast], default=math.inf))


def certified_flips(goal: Goal, values: Floats, rounding: Floats) -> float:
    """Return a lower bound on the members that must change their vote to meet a goal on one query.

    A member that votes against the attacker can gain 2, and one whose signed vote is 0 can gain 1.
    So k members gain at most min(2k, k + those against), which must cover the shortfall of the sum
    of signed votes. The bound is the least such k over the goal's sides, and inf if there is none.

    Args:
        goal: The goal for a single query, which is met if any of its sides is.
        values: [parts, 1, outputs]. The members' predictions, with NaN where one abstains.
        rounding: [parts, 1]. A bound on their rounding error.
    """
    of_classes = values.shape[-1] > 1
    if not of_classes:
        rounding = rounding + goal.clean.rounding + BATCH_NOISE * np.nan_to_num(values).std()
    signs: Floats = signed_votes(goal, values, rounding)[:, 0]
    if goal.is_on_a_score:
        return max(1.0, min(map(flips_to_reach_share, signs.T, required_shares(goal))))
    tie_fails = goal.strict[0] & of_classes
    shortfall = tie_fails - signs.sum(axis=0)
    against, neutral = (signs < 0).sum(axis=0), (signs == 0).sum(axis=0)
    flips = np.maximum(np.ceil(shortfall / 2), shortfall - against)
    return max(1.0, float(np.where(flips <= against + neutral, flips, np.inf).min()))
