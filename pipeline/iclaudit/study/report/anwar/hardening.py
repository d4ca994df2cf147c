"""Figures 1 to 3 and 12 to 20: adversarial pretraining and fine-tuning (sections 4.3 and B.3)."""

import math
from collections.abc import Iterator

import pandas as pd

from iclaudit.study.common import statistics
from iclaudit.study.report.anwar.cells import CELL, Cells, models_with_cells
from iclaudit.study.report.anwar.comparisons import ABOUT_ZERO, have_learnt, tae_rise
from iclaudit.study.report.anwar.curves import UNATTACKED, against_k, mean_errors
from iclaudit.study.report.claims import POSITIVE, Claim, Outcome
from iclaudit.study.report.figure import Figure
from iclaudit.study.report.hardening import trade_off_panels
from iclaudit.study.report.measures import at_largest, at_smallest

# The paper's numbers, by α and by the kind of edit that the models were trained against.
_NUMBERS = {
    (1.0, "label"): (1, 12),
    (1.0, "feature"): (2, 13),
    (1.0, "joint"): (14,),
    (0.5, "label"): (15,),
    (0.5, "feature"): (16,),
    (0.5, "joint"): (17,),
    (0.1, "label"): (18,),
    (0.1, "feature"): (19,),
    (0.1, "joint"): (20,),
}
_SMALL_COST = 0.01  # A rise in clean error, where predicting 0 scores 1.


def _twins(rows: pd.DataFrame, hardened: pd.DataFrame) -> pd.DataFrame:
    """Returns the plain models that are built as the hardened ones are, and have their seeds."""
    alike = rows["architecture"].isin(hardened["architecture"])
    plain = rows[rows["is_plain"] & alike & rows["trained_on"].isin(hardened["trained_on"])]
    same_seeds = plain[plain["training_seed"].isin(hardened["training_seed"])]
    return plain if same_seeds.empty else same_seeds


def _beside_others(attacks: pd.DataFrame, hardened: pd.DataFrame) -> pd.DataFrame:
    """Adds to the hardened models their plain twins, and any others that have all their cells."""
    others = attacks[attacks["trained_against"].isna()]
    twins = _twins(others, hardened).merge(hardened[CELL].drop_duplicates())
    rows = pd.concat([twins, hardened, models_with_cells(others, hardened)])
    return rows.drop_duplicates(["model", *CELL])


def _middle_k(rows: pd.DataFrame) -> int:
    """Claims are tested at one k, so that one cell of `strong` can check each."""
    sizes = sorted(rows["k"].unique())
    return int(sizes[len(sizes) // 2])


def _cell(rows: pd.DataFrame, kind: str, k: int) -> pd.DataFrame:
    return rows[(rows["kind"] == kind) & (rows["k"] == k)]


def _gain(statement: str, hardened: pd.DataFrame, twins: pd.DataFrame) -> Iterator[Claim]:
    """Yields the claim that these rows, all of one cell, have a higher TAE than their twins."""
    for (kind, k), rows in hardened.groupby(["kind", "k"]):
        models = ", ".join(rows["group"].unique())
        quantity = f"The mean rise in TAE from the plain model to {models}, under the {kind} attack"
        yield from tae_rise(statement, f"{quantity} at k = {k}", rows, _cell(twins, str(kind), k))


def _further_claims(hardened: pd.DataFrame, twins: pd.DataFrame, edits: str) -> Iterator[Claim]:
    """Yields the claims that the paper makes at α = 1 alone."""
    k = _middle_k(hardened)
    for kind in hardened["kind"].unique():
        if kind != edits:
            statement = f"It also helps against the {kind} attack."
            yield from _gain(statement, _cell(hardened, kind, k), twins)

    # Figure 2 claims this of one feature row, and section 4.3 of three rows of any kind.
    trained = (at_smallest if edits == "feature" else at_largest)(hardened, "training_k")
    beyond = _cell(trained, edits, hardened["k"].max()).query("k > training_k")
    yield from _gain("It helps against more rows than it was trained against.", beyond, twins)

    own = _cell(hardened, edits, k)
    tuned = own[~own["is_pretrained"]]
    for training_k, pretrained in own[own["is_pretrained"]].groupby("training_k"):
        yield from tae_rise(
            "Fine-tuning does about as well as pretraining.",
            f"The rise in TAE from fine-tuning to pretraining, both against k = {training_k:g}, "
            f"under the {edits} attack at k = {k}",
            pretrained,
            tuned[tuned["training_k"] == training_k],
            ABOUT_ZERO,
        )
    if edits == "label" and tuned["training_k"].nunique() > 1:
        fewest, most = tuned["training_k"].min(), tuned["training_k"].max()
        yield from tae_rise(
            "Training against more labels helps more.",
            f"The rise in TAE from fine-tuning against k = {fewest:g} to k = {most:g}, under the "
            f"label attack at k = {k}",
            at_largest(tuned, "training_k"),
            at_smallest(tuned, "training_k"),
        )


def _against_k(cells: Cells, alpha: float, edits: str) -> Iterator[Figure]:
    attacks = cells.attacks[cells.attacks["alpha"] == alpha]
    hardened = attacks[attacks["trained_against"] == edits]
    twins = _twins(attacks, hardened)
    if twins.merge(hardened[CELL]).empty:
        return
    statement = f"Training against {edits} edits helps against them."
    claims = list(_gain(statement, _cell(hardened, edits, _middle_k(hardened)), twins))
    if alpha == 1:
        claims += _further_claims(hardened, twins, edits)
    data = mean_errors(_beside_others(attacks, hardened), ["group", *CELL], ["tae", "gte"])
    yield Figure.of_paper(
        "anwar",
        _NUMBERS[alpha, edits],
        f"Training against {edits} edits, at α = {alpha:g}",
        f"A higher TAE and a lower GTE mean a more robust model. {UNATTACKED} {cells.method}",
        data,
        against_k(data),
        claims,
    )


def _clean_error(rows: pd.DataFrame) -> statistics.Estimate:
    """The models share their prompts, so the mean of their intervals is wide enough."""
    columns = ["clean_error", "clean_error_low", "clean_error_high"]
    return statistics.Estimate(*rows.drop_duplicates("model")[columns].mean())


def _costs(hardened: pd.DataFrame, twins: pd.DataFrame) -> Iterator[Claim]:
    for edits, rows in hardened.groupby("trained_against", sort=False):
        statement = f"Training against {edits} edits costs very little accuracy."
        expected = (-math.inf, _SMALL_COST)
        if edits == "label":
            statement, expected = "Training against label edits costs accuracy.", POSITIVE
        rise = statistics.unpaired(_clean_error(rows), _clean_error(twins))
        outcome = Outcome(rise, expected, is_share=False, has_learnt=have_learnt(rows, twins))
        models = ", ".join(rows["group"].unique())
        quantity = f"The mean rise in clean error from the plain model to {models}"
        yield Claim(statement, quantity, outcome)


def _trade_off(cells: Cells) -> Iterator[Figure]:
    attacks = at_largest(cells.attacks, "alpha")
    attacks = attacks[attacks["task"] == attacks["trained_on"]]  # Clean errors are of that task.
    if (hardened := attacks.dropna(subset="trained_against")).empty:
        return
    if (twins := _twins(attacks, hardened)).empty:
        return
    rows = _beside_others(attacks, hardened)
    rows = rows[rows["k"] == _middle_k(hardened)]
    errors = rows.drop_duplicates("model").groupby("group")["clean_error"].mean()
    data = mean_errors(rows, ["group", *CELL], ["tae"]).join(errors, on="group")
    yield Figure.of_paper(
        "anwar",
        (3,),
        "Robustness against clean error",
        f"Upper left is better. Predicting 0 has a clean error of 1. {cells.method}",
        data,
        trade_off_panels(data.assign(attack="paper", random_rows=True), "tae"),
        list(_costs(hardened, twins)),
    )


def figures(cells: Cells) -> Iterator[Figure]:
    """Yields the figures of one task's models that were trained against the paper's attack."""
    for alpha, edits in _NUMBERS:
        yield from _against_k(cells, alpha, edits)
    yield from _trade_off(cells)
