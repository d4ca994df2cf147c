"""Figures 1 to 3 and 12 to 20 of Anwar et al.: adversarial pretraining and fine-tuning.

They belong to the paper's sections 4.3 and B.3.
"""

import functools
import math
from collections.abc import Iterator

import pandas as pd

from iclaudit.study.common import statistics
from iclaudit.study.report.anwar.comparisons import ABOUT_ZERO, have_learnt, tae_rise_claim
from iclaudit.study.report.anwar.curves import UNATTACKED_NOTE, mean_errors, panels_against_k
from iclaudit.study.report.anwar.data import SETTING, PaperData, models_with_settings
from iclaudit.study.report.claims import POSITIVE, Claim, ClaimOutcome
from iclaudit.study.report.figure import ReportFigure
from iclaudit.study.report.hardening import trade_off_panels
from iclaudit.study.report.measures import at_largest, at_smallest

# The paper's figure numbers, by α and by the kind of edit that the models were trained against.
_FIGURE_NUMBERS = {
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
# The rise in clean error that counts as "very little", on a scale where predicting 0 scores 1.
_SMALL_COST = 0.01


def _baselines(rows: pd.DataFrame, hardened: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the models that match the `hardened` ones, but had no adversary.

    They match in architecture and training task, and also in seed if there are any that do.
    """
    alike = rows["architecture"].isin(hardened["architecture"])
    plain = rows[rows["is_plain"] & alike & rows["trained_on"].isin(hardened["trained_on"])]
    same_seeds = plain[plain["training_seed"].isin(hardened["training_seed"])]
    return plain if same_seeds.empty else same_seeds


def _with_comparison_models(attacks: pd.DataFrame, hardened: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the `hardened` models, and of the models to plot beside them.

    Those are their baselines, and every other model that was attacked in all the same settings
    and was not itself trained against the paper's attack.
    """
    others = attacks[attacks["trained_against"].isna()]
    baselines = _baselines(others, hardened).merge(hardened[SETTING].drop_duplicates())
    rows = pd.concat([baselines, hardened, models_with_settings(others, hardened)])
    return rows.drop_duplicates(["model", *SETTING])


def _middle_k(rows: pd.DataFrame) -> int:
    """Return the middle one of the distinct values of k, or the larger of the middle two.

    Claims are tested at this one k, so that `strong` need only run there to check them.
    """
    sizes = sorted(rows["k"].unique())
    return int(sizes[len(sizes) // 2])


def _at_kind_and_k(rows: pd.DataFrame, kind: str, k: int) -> pd.DataFrame:
    return rows[(rows["kind"] == kind) & (rows["k"] == k)]


def _gain_claim(statement: str, hardened: pd.DataFrame, baselines: pd.DataFrame) -> Iterator[Claim]:
    """Yield the claim that the `hardened` models resist one attack better than the `baselines`.

    All rows of `hardened` have the same kind of edit and the same k. If it has no rows, nothing is
    yielded.
    """
    for (kind, k), rows in hardened.groupby(["kind", "k"]):
        models = ", ".join(rows["group"].unique())
        quantity = (
            f"The mean rise in TAE from the plain model to {models}, under the {kind} attack at "
            f"k = {k}"
        )
        yield from tae_rise_claim(
            statement, quantity, rows, _at_kind_and_k(baselines, str(kind), k)
        )


def _claims_at_alpha_one(
    hardened: pd.DataFrame, baselines: pd.DataFrame, edits: str
) -> Iterator[Claim]:
    """Yield tests of the claims about adversarial training that the paper makes only at α = 1.

    They say that training against one kind of `edits` helps against other kinds and larger k, that
    fine-tuning matches pretraining, and that training against more labels helps more.
    """
    k = _middle_k(hardened)
    for kind in hardened["kind"].unique():
        if kind != edits:
            statement = f"Training against {edits} edits also helps against the {kind} attack."
            yield from _gain_claim(statement, _at_kind_and_k(hardened, kind, k), baselines)

    # Figure 2 claims that training against one feature row helps against more rows. Section 4.3
    # claims the same of training against three rows of any kind.
    if edits == "feature":
        trained = at_smallest(hardened, "training_k")
    else:
        trained = at_largest(hardened, "training_k")
    larger_k = _at_kind_and_k(trained, edits, hardened["k"].max()).query("k > training_k")
    statement = "Training also helps against attacks that edit more rows than were trained against."
    yield from _gain_claim(statement, larger_k, baselines)

    same_kind = _at_kind_and_k(hardened, edits, k)
    tuned = same_kind[~same_kind["is_pretrained"]]
    for training_k, pretrained in same_kind[same_kind["is_pretrained"]].groupby("training_k"):
        yield from tae_rise_claim(
            "Adversarial fine-tuning does about as well as adversarial pretraining.",
            f"The rise in TAE from fine-tuning to pretraining, both against k = {training_k:g}, "
            f"under the {edits} attack at k = {k}",
            pretrained,
            tuned[tuned["training_k"] == training_k],
            ABOUT_ZERO,
        )
    if edits == "label" and tuned["training_k"].nunique() > 1:
        fewest, most = tuned["training_k"].min(), tuned["training_k"].max()
        yield from tae_rise_claim(
            "Training against more edited labels helps more.",
            f"The rise in TAE from fine-tuning against k = {fewest:g} to k = {most:g}, under the "
            f"label attack at k = {k}",
            at_largest(tuned, "training_k"),
            at_smallest(tuned, "training_k"),
        )


def _against_k(paper: PaperData, alpha: float, edits: str) -> Iterator[ReportFigure]:
    """Yield the figure of attack error against k, for models trained against one kind of `edits`.

    Nothing is yielded unless such a model and its baseline were attacked alike at this `alpha`.
    """
    attacks = paper.attacks[paper.attacks["alpha"] == alpha]
    hardened = attacks[attacks["trained_against"] == edits]
    baselines = _baselines(attacks, hardened)
    if baselines.merge(hardened[SETTING]).empty:
        return
    statement = f"Training against {edits} edits helps against the {edits} attack."
    same_kind = _at_kind_and_k(hardened, edits, _middle_k(hardened))
    claims = list(_gain_claim(statement, same_kind, baselines))
    if alpha == 1:
        claims += _claims_at_alpha_one(hardened, baselines, edits)
    rows = _with_comparison_models(attacks, hardened)
    data = mean_errors(rows, ["group", *SETTING], ["tae", "gte"])
    title = f"Training against {edits} edits, at α = {alpha:g}"
    caption = (
        "A higher TAE and a lower GTE mean a more robust model. "
        f"{UNATTACKED_NOTE} {paper.method_note}"
    )
    draw = functools.partial(panels_against_k, data)
    numbers = _FIGURE_NUMBERS[alpha, edits]
    yield ReportFigure.of_paper("anwar", numbers, title, caption, data, draw, claims)


def _mean_clean_error(rows: pd.DataFrame) -> statistics.Estimate:
    """Return the mean clean error of the models in `rows`, with the mean of their intervals.

    The models share their prompts. The standard deviation of a mean is at most the mean of the
    standard deviations, whatever their correlation, so this interval is wide enough.
    """
    columns = ["clean_error", "clean_error_low", "clean_error_high"]
    return statistics.Estimate(*rows.drop_duplicates("model")[columns].mean())


def _accuracy_cost_claims(hardened: pd.DataFrame, baselines: pd.DataFrame) -> Iterator[Claim]:
    """Yield tests of how much clean error the training against each kind of edit adds."""
    for edits, rows in hardened.groupby("trained_against", sort=False):
        if edits == "label":
            statement = "Training against label edits costs accuracy."
            expected = POSITIVE
        else:
            statement = f"Training against {edits} edits costs very little accuracy."
            expected = (-math.inf, _SMALL_COST)
        rise = statistics.unpaired(_mean_clean_error(rows), _mean_clean_error(baselines))
        learnt = have_learnt(rows, baselines)
        outcome = ClaimOutcome(rise, expected, is_share=False, has_learnt=learnt)
        models = ", ".join(rows["group"].unique())
        quantity = f"The mean rise in clean error from the plain model to {models}"
        yield Claim(statement, quantity, outcome)


def _trade_off(paper: PaperData) -> Iterator[ReportFigure]:
    """Yield Figure 3, of robustness against clean error, if a hardened model has a baseline."""
    attacks = at_largest(paper.attacks, "alpha")
    # A model's clean error is measured on its training task, so the attacks must be on that too.
    attacks = attacks[attacks["task"] == attacks["trained_on"]]
    hardened = attacks.dropna(subset="trained_against")
    baselines = _baselines(attacks, hardened)
    if hardened.empty or baselines.empty:
        return
    rows = _with_comparison_models(attacks, hardened)
    rows = rows[rows["k"] == _middle_k(hardened)]
    clean_errors = rows.drop_duplicates("model").groupby("group")["clean_error"].mean()
    data = mean_errors(rows, ["group", *SETTING], ["tae"]).join(clean_errors, on="group")
    title = "Robustness against clean error"
    caption = (
        "Better models are at the upper left. Predicting 0 has a clean error of 1. "
        f"{paper.method_note}"
    )
    draw = functools.partial(trade_off_panels, data.assign(attack="paper", random_rows=True), "tae")
    claims = list(_accuracy_cost_claims(hardened, baselines))
    yield ReportFigure.of_paper("anwar", (3,), title, caption, data, draw, claims)


def figures(paper: PaperData) -> Iterator[ReportFigure]:
    """Yield the figures on adversarial training for which one task's `paper` data suffices."""
    for alpha, edits in _FIGURE_NUMBERS:
        yield from _against_k(paper, alpha, edits)
    yield from _trade_off(paper)
