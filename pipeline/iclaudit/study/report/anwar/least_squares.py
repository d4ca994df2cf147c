"""Figures 9 and 24 to 26 of Anwar et al.: attacks on least squares (OLS), and their transfer.

They belong to the paper's sections 5.3 and B.5.
"""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from iclaudit.study.common import statistics
from iclaudit.study.report.anwar.comparisons import have_learnt, prompt_errors, tae_rise_claim
from iclaudit.study.report.anwar.curves import (
    UNATTACKED_NOTE,
    error_panel,
    mean_errors,
    panels_against_k,
)
from iclaudit.study.report.anwar.data import SETTING, PaperData, shared_settings
from iclaudit.study.report.claims import POSITIVE, Claim, ClaimOutcome
from iclaudit.study.report.figure import ReportFigure
from iclaudit.study.report.measures import at_largest, at_smallest
from iclaudit.support.drawing import Panel

_FROM_OLS, _TO_OLS = "OLS → transformers", "transformers → OLS"
_SOURCE_NAMES = {_FROM_OLS: "OLS", _TO_OLS: "the transformers"}
_PUBLISHED_K = {"feature": 3, "label": 7}


def under_attack(paper: PaperData) -> Iterator[ReportFigure]:
    """Yield Figure 24, of least squares under attack, if the `paper` data has several k for it."""
    rows = at_largest(paper.attacks[paper.attacks["learner"] == "ols"], "alpha")
    rows = shared_settings(rows, "kind", ["k"])
    if rows["k"].nunique() < 2:
        return
    fewest, most = rows["k"].min(), rows["k"].max()
    at_fewest = at_smallest(rows, "k")
    claims: list[Claim] = []
    claims += tae_rise_claim(
        "On OLS too, editing a label does less harm than editing a row's features.",
        f"The rise in TAE from the feature attack to the label attack, at k = {fewest}",
        at_fewest[at_fewest["kind"] == "label"],
        at_fewest[at_fewest["kind"] == "feature"],
    )
    claims += tae_rise_claim(
        "Editing more rows does more harm.",
        f"The fall in TAE from k = {fewest} to {most}, averaged over the kinds of edit",
        at_fewest,
        at_largest(rows, "k"),
    )
    data = mean_errors(rows, ["group", *SETTING], ["tae"])
    caption = (
        f"On OLS the attack takes 1,000 steps of size 0.01. {UNATTACKED_NOTE} {paper.method_note}"
    )
    draw = functools.partial(panels_against_k, data, ["tae"])
    yield ReportFigure.of_paper("anwar", (24,), "OLS under attack", caption, data, draw, claims)


def _transfers_with_ols(transfers: pd.DataFrame) -> pd.DataFrame:
    """Return the transfers between least squares and a model trained without an adversary.

    The added column `direction` says which was the source, and `group` names the trained model.
    """
    rows = transfers[transfers["attack"] == "paper"]
    parts = []
    for direction, solver, other in (
        (_FROM_OLS, "source", "victim"),
        (_TO_OLS, "victim", "source"),
    ):
        is_trained = rows[f"{other}_is_plain"] & (rows[f"{other}_parameters"] > 0)
        part = rows[(rows[f"{solver}_learner"] == "ols") & is_trained]
        parts.append(part.assign(direction=direction, group=part[f"{other}_group"]))
    return pd.concat(parts)


def _disagreement_claim(
    statement: str, quantity: str, rows: pd.DataFrame, baseline: pd.DataFrame
) -> Iterator[Claim]:
    """Yield the claim that source and victim disagree more in `rows` than in `baseline`.

    The difference is paired by prompt. Nothing is yielded if either table is empty.
    """
    if rows.empty or baseline.empty:
        return
    gaps = prompt_errors(rows, "disagreement") - prompt_errors(baseline, "disagreement")
    learnt = have_learnt(rows, baseline)
    outcome = ClaimOutcome(statistics.mean(gaps), POSITIVE, is_share=False, has_learnt=learnt)
    yield Claim(statement, quantity, outcome)


def _growth_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    """Yield tests of whether least squares and transformers disagree more as α grows."""
    for (kind, direction), part in rows.groupby(["kind", "direction"]):
        yield from _disagreement_claim(
            "OLS and transformers disagree more as α grows.",
            "The rise in the squared distance between their predictions from "
            f"α = {part['alpha'].min():g} to {part['alpha'].max():g}, on {kind} edits made for "
            f"{_SOURCE_NAMES[str(direction)]}",
            at_largest(part, "alpha"),
            at_smallest(part, "alpha"),
        )


def _asymmetry_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    """Yield tests of whether OLS and a transformer disagree more on edits made for the latter."""
    for kind, part in shared_settings(rows, "direction", ["group", *SETTING]).groupby("kind"):
        yield from _disagreement_claim(
            "OLS and transformers disagree more on edits that were made for the transformer.",
            f"The rise in the squared distance between their predictions from {kind} edits made "
            "for OLS to those made for the transformers, averaged over k",
            part[part["direction"] == _TO_OLS],
            part[part["direction"] == _FROM_OLS],
        )


def _one_sweep(rows: pd.DataFrame, x: str) -> pd.DataFrame:
    """Select one sweep over `x`, "alpha" or "k", for each kind of edit and direction of transfer.

    A sweep over α is at the paper's k if the run has that, or else at the largest k. A sweep over
    k is at the largest α.
    """
    fixed = "k" if x == "alpha" else "alpha"
    rows = rows[rows.groupby(["kind", "direction", "group", fixed])[x].transform("nunique") > 1]
    if fixed == "k":
        is_published = rows["k"] == rows["kind"].map(_PUBLISHED_K)
        rows = rows.assign(priority=np.where(is_published, np.inf, rows["k"]))
    else:
        rows = rows.assign(priority=rows["alpha"])
    highest = rows.groupby(["kind", "direction"])["priority"].transform("max")
    return rows[rows["priority"] == highest]


def _disagreement_panels(data: pd.DataFrame, x: str) -> list[Panel]:
    """Plot the disagreement with least squares against `x`, by kind of edit and direction."""
    panels = []
    for (kind, direction), part in data.groupby(["kind", "direction"]):
        fixed = f"k = {part['k'].max()}" if x == "alpha" else f"α = {part['alpha'].max():g}"
        title = f"{str(kind).capitalize()} edits, {fixed}: {direction}"
        panels.append(error_panel(part, x, "disagreement", title))
    return panels


def disagreement(paper: PaperData) -> Iterator[ReportFigure]:
    """Yield Figures 9, 25 and 26: how far OLS and transformers disagree on each other's edits.

    They need transfers between the two in the `paper` data, at several α or several k.
    """
    pairs = _transfers_with_ols(paper.transfers)
    sweeps = (("alpha", "α", (9, 25), _growth_claims), ("k", "k", (26,), _asymmetry_claims))
    for x, symbol, numbers, test_claims in sweeps:
        rows = _one_sweep(pairs, x).drop_duplicates(["source", "victim", *SETTING])
        if rows.empty:
            continue
        data = mean_errors(rows, ["study", "direction", "group", *SETTING], ["disagreement"])
        draw = functools.partial(_disagreement_panels, data, x)
        caption = (
            "Each line is the mean squared distance between the predictions of OLS and of one "
            "transformer, on prompts that were edited to attack one of the two. The panels have "
            f"different scales. {paper.method_note}"
        )
        title = f"Disagreement with OLS against {symbol}"
        claims = list(test_claims(rows))
        yield ReportFigure.of_paper("anwar", numbers, title, caption, data, draw, claims)
