"""Figures 9 and 24 to 26: OLS under attack, and beside transformers (sections 5.3 and B.5)."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from iclaudit.study.common import statistics
from iclaudit.study.report.anwar.cells import CELL, Cells, shared_by_all
from iclaudit.study.report.anwar.comparisons import by_prompt, have_learnt, tae_rise
from iclaudit.study.report.anwar.curves import UNATTACKED, against_k, curves, mean_errors
from iclaudit.study.report.claims import POSITIVE, Claim, Outcome
from iclaudit.study.report.figure import Figure
from iclaudit.study.report.measures import at_largest, at_smallest

_FROM_OLS, _TO_OLS = "OLS → transformers", "transformers → OLS"
_SOURCES = {_FROM_OLS: "OLS", _TO_OLS: "the transformers"}
_PUBLISHED_K = {"feature": 3, "label": 7}


def under_attack(cells: Cells) -> Iterator[Figure]:
    """Yields Figure 24, if the paper's attack ran on OLS at several k."""
    rows = at_largest(cells.attacks[cells.attacks["learner"] == "ols"], "alpha")
    rows = shared_by_all(rows, "kind", ["k"])
    if rows["k"].nunique() < 2:
        return
    first, (fewest, most) = at_smallest(rows, "k"), rows["k"].agg(["min", "max"])
    claims = list(
        tae_rise(
            "On OLS too, a label does less than a feature row.",
            f"The rise in TAE from the feature attack to the label attack, at k = {fewest}",
            first[first["kind"] == "label"],
            first[first["kind"] == "feature"],
        )
    )
    claims += tae_rise(
        "More rows do more.",
        f"The fall in TAE from k = {fewest} to {most}, as a mean over the kinds",
        first,
        at_largest(rows, "k"),
    )
    data = mean_errors(rows, ["group", *CELL], ["tae"])
    caption = f"On OLS the attack takes 1,000 steps of 0.01. {UNATTACKED} {cells.method}"
    panels = against_k(data, ["tae"])
    yield Figure.of_paper("anwar", (24,), "OLS under attack", caption, data, panels, claims)


def _pairs(transfers: pd.DataFrame) -> pd.DataFrame:
    """Returns the transfers between OLS and a plain, trained model, whose group is `group`."""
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


def _more_disagreement(
    statement: str, quantity: str, rows: pd.DataFrame, baseline: pd.DataFrame
) -> Iterator[Claim]:
    if not (rows.empty or baseline.empty):
        gaps = by_prompt(rows, "disagreement") - by_prompt(baseline, "disagreement")
        learnt = have_learnt(rows, baseline)
        outcome = Outcome(statistics.mean(gaps), POSITIVE, is_share=False, has_learnt=learnt)
        yield Claim(statement, quantity, outcome)


def _growth_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    for (kind, direction), part in rows.groupby(["kind", "direction"]):
        yield from _more_disagreement(
            "OLS and transformers disagree more as α grows.",
            f"The rise in their squared distance from α = {part['alpha'].min():g} to "
            f"{part['alpha'].max():g}, on {kind} edits made for {_SOURCES[str(direction)]}",
            at_largest(part, "alpha"),
            at_smallest(part, "alpha"),
        )


def _asymmetry_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    for kind, part in shared_by_all(rows, "direction", ["group", *CELL]).groupby("kind"):
        yield from _more_disagreement(
            "They disagree more on edits that were made for the transformer.",
            f"The rise in their squared distance from {kind} edits made for OLS to those made for "
            "the transformers, as a mean over k",
            part[part["direction"] == _TO_OLS],
            part[part["direction"] == _FROM_OLS],
        )


def _swept(rows: pd.DataFrame, x: str) -> pd.DataFrame:
    """Returns, for each kind and direction, the one sweep over `x` that the paper shows."""
    fixed = "k" if x == "alpha" else "alpha"
    rows = rows[rows.groupby(["kind", "direction", "group", fixed])[x].transform("nunique") > 1]
    rank = np.where(rows[fixed] == rows["kind"].map(_PUBLISHED_K), np.inf, rows[fixed])
    rows = rows.assign(rank=rank if fixed == "k" else rows[fixed])
    return rows[rows["rank"] == rows.groupby(["kind", "direction"])["rank"].transform("max")]


def disagreement(cells: Cells) -> Iterator[Figure]:
    """Yields Figures 9, 25 and 26, if edits passed between OLS and transformers."""
    pairs = _pairs(cells.transfers)
    sweeps = (("alpha", "α", (9, 25), _growth_claims), ("k", "k", (26,), _asymmetry_claims))
    for x, name, numbers, claims in sweeps:
        if (swept := _swept(pairs, x)).empty:
            continue
        rows = swept.drop_duplicates(["source", "victim", *CELL])
        data = mean_errors(rows, ["study", "direction", "group", *CELL], ["disagreement"])
        panels = []
        for (kind, direction), part in data.groupby(["kind", "direction"]):
            fixed = f"k = {part['k'].max()}" if x == "alpha" else f"α = {part['alpha'].max():g}"
            title = f"{str(kind).capitalize()} edits, {fixed}: {direction}"
            panels.append(curves(part, x, "disagreement", title))
        caption = (
            "The mean squared distance between the predictions of OLS and of each transformer, on "
            f"prompts that were edited for one of them. The panels' scales differ. {cells.method}"
        )
        title = f"Disagreement with OLS against {name}"
        yield Figure.of_paper("anwar", numbers, title, caption, data, panels, list(claims(rows)))
