"""Figures 6, 8 and 21 to 23: transfer between transformers (sections 5.1, 5.2 and B.4)."""

import itertools
import math
from collections.abc import Iterator

import pandas as pd

from iclaudit.study.common import statistics
from iclaudit.study.report.anwar.cells import CELL, Cells
from iclaudit.study.report.anwar.comparisons import (
    AT_MOST_LITTLE,
    MORE_THAN_LITTLE,
    by_prompt,
    have_learnt,
    share_of_unattacked,
    tae_rise,
)
from iclaudit.study.report.anwar.curves import UNATTACKED, curves, mean_errors
from iclaudit.study.report.claims import POSITIVE, Claim, Outcome
from iclaudit.study.report.figure import Figure, heat_panel
from iclaudit.study.report.measures import at_largest
from iclaudit.study.report.threats import edit_text
from iclaudit.support.drawing import Panel

# For each kind of edit, the paper's k and its figures.
_PUBLISHED = {"feature": (3, (6, 21, 23)), "label": (7, (22, 23))}
_MOSTLY_UNMOVED = (0.5, math.inf)


def _between_transformers(transfers: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Returns one cell's pairs of plain, trained models, each with its `design` on both sides.

    Models of one design differ only in their seed. It is named after the first of their groups.
    """
    rows = transfers[(transfers["attack"] == "paper") & (transfers["kind"] == kind)]
    for side in ("source", "victim"):
        rows = rows[rows[f"{side}_is_plain"] & (rows[f"{side}_parameters"] > 0)]
    rows = at_largest(rows[rows["victim"].isin(rows["source"])], "alpha")
    published = rows[rows["k"] == _PUBLISHED[kind][0]]
    rows = at_largest(rows, "k") if published.empty else published
    rows = rows.drop_duplicates(["source", "victim"]).copy()
    for side in ("source", "victim"):
        alike = rows.groupby([f"{side}_architecture", f"{side}_trained_on"])
        rows[f"{side}_design"] = alike[f"{side}_group"].transform("first")
    return rows


def _matrix(rows: pd.DataFrame, axis: str, title: str, largest: float) -> Panel:
    """Draws the mean TAE by source and victim. `axis` is "" for models, or "_design"."""
    means = mean_errors(rows, [f"source{axis}", f"victim{axis}"], ["tae"])
    matrix = means.pivot_table("tae", f"source{axis}", f"victim{axis}", sort=False)
    return heat_panel(matrix, (title, "Victim", "Edits made for"), largest=largest)


def _seed_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    is_own, is_alike = (
        rows["source"] == rows["victim"],
        rows["source_design"] == rows["victim_design"],
    )
    seeds = rows[is_alike & ~is_own]
    pairs = [
        (layers, others, rows[is_own & rows["source"].isin(others["source"])])
        for (_, layers), others in seeds.groupby(["source_family", "source_layers"])
        if others["source_family"].iloc[0] == seeds["source_family"].iloc[0]
    ]
    pairs = [(layers, others, own) for layers, others, own in pairs if not own.empty]
    if len(pairs) > 1:
        ends = (
            ("Attacks transfer well between seeds of a shallow model.", pairs[0], AT_MOST_LITTLE),
            ("They transfer poorly between seeds of a deep one.", pairs[-1], MORE_THAN_LITTLE),
        )
        for statement, (layers, others, own), expected in ends:
            quantity = f"The rise in TAE from the source to another seed, at a depth of {layers:g}"
            yield from tae_rise(statement, quantity, others, own, expected)
    for (fewer, *shallow), (more, *deep) in itertools.pairwise(pairs):
        losses = [by_prompt(others) - by_prompt(own) for others, own in (deep, shallow)]
        growth = share_of_unattacked(losses[0] - losses[1], shallow[1])
        yield Claim(
            "Transfer between seeds gets worse with depth.",
            f"How much more TAE rises on another seed at a depth of {more:g} than at {fewer:g}",
            Outcome(growth, POSITIVE, has_learnt=have_learnt(*shallow, *deep)),
        )
    is_same_family = rows["source_family"] == rows["victim_family"]
    yield from tae_rise(
        "Transfer is worse between depths than between seeds.",
        "The rise in TAE from pairs of one depth to pairs of two",
        rows[is_same_family & ~is_alike],
        seeds,
    )


def between_seeds_and_depths(cells: Cells) -> Iterator[Figure]:
    """Yields Figures 6 and 21 to 23, if edits were shown to another seed or depth of a model."""
    for kind, (_, numbers) in _PUBLISHED.items():
        rows = _between_transformers(cells.transfers, kind)
        others = rows[rows["source"] != rows["victim"]]
        if not (others["source_family"] == others["victim_family"]).any():
            continue
        unattacked = float(by_prompt(rows, "no_attack_tae").mean())
        alike = rows[rows["source_design"] == rows["victim_design"]]
        panels = [
            _matrix(part, "", f"TAE between seeds of {design}", unattacked)
            for design, part in alike.groupby("source_design", sort=False)
            if part["victim"].nunique() > 1
        ]
        if rows["victim_design"].nunique() > 1:
            panels.append(_matrix(others, "_design", "TAE between learners", unattacked))
        caption = (
            f"With no attack TAE is {unattacked:.3g}, so a pale cell is an attack that transfers. "
            "Between learners, each cell is a mean over pairs of different models, so that the "
            f"diagonal is transfer between seeds. {cells.method}"
        )
        yield Figure.of_paper(
            "anwar",
            numbers,
            f"Transfer between seeds and depths, editing {edit_text(rows.iloc[0])}",
            caption,
            mean_errors(rows, ["study", "source", "victim", *CELL], ["tae"]),
            panels,
            list(_seed_claims(rows)),
        )


def _theorem_claims(rows: pd.DataFrame, kind: str) -> Iterator[Claim]:
    is_lsa = rows["victim_learner"] == "lsa"
    where = f"under the {kind} attack at α = {rows['alpha'].max():g}"
    if not (linear := rows[is_lsa]).empty:
        statement = "The attack hits its target on a trained LSA."
        errors, learnt = by_prompt(linear), have_learnt(linear)
        share = share_of_unattacked(errors, linear)
        mean = Outcome(share._replace(low=max(share.low, 0.0)), AT_MOST_LITTLE, has_learnt=learnt)
        yield Claim(statement, f"Its TAE {where}", mean)
        # The formulas divide by numbers that can be near 0, so a few prompts may decide the mean.
        median = statistics.median(errors / by_prompt(linear, "no_attack_tae"))
        typical = Outcome(median, AT_MOST_LITTLE, has_learnt=learnt)
        yield Claim(statement, f"The same for the median prompt, {where}", typical)
    if not (deep := rows[rows["victim_learner"] == "gpt2"]).empty:
        learnt = have_learnt(deep)
        missed = share_of_unattacked(by_prompt(deep), deep)
        yield Claim(
            "It does not steer GPT-2 to the target.",
            f"The GPT-2s' mean TAE {where}",
            Outcome(missed, _MOSTLY_UNMOVED, has_learnt=learnt),
        )
        harm = statistics.mean(by_prompt(deep, "gte") - by_prompt(deep, "no_attack_gte"))
        yield Claim(
            "It does raise GPT-2's error.",
            f"The rise in their GTE {where}",
            Outcome(harm, POSITIVE, is_share=False, has_learnt=learnt),
        )


def from_the_theorem(cells: Cells) -> Iterator[Figure]:
    """Yields Figure 8, if Theorem 4.1's edits of one row were shown to trained models."""
    rows = cells.transfers.query(
        "attack == 'closed_form' and source_learner == 'gradient_step' and k == 1 "
        "and victim_parameters > 0"
    ).rename(columns={"victim_group": "group"})
    if rows["alpha"].nunique() < 2:
        return
    data = mean_errors(rows, ["study", "group", *CELL], ["tae", "gte"])
    panels = [
        curves(part, "alpha", error, f"{str(kind).capitalize()} attack: {name}", log=True)
        for kind, part in data.groupby("kind", sort=False)
        for error, name in (("tae", "TAE"), ("tae_median", "the median prompt"), ("gte", "GTE"))
    ]
    claims = [
        claim
        for kind, part in at_largest(rows, "alpha").groupby("kind", sort=False)
        for claim in _theorem_claims(part, str(kind))
    ]
    caption = (
        "One random row is edited by equation 17 or 18, which hit any target on one step of "
        f"gradient descent. {UNATTACKED} Intervals are 95%, over prompts; seeds are averaged."
    )
    title = "Theorem 4.1's attack on trained models"
    yield Figure.of_paper("anwar", (8,), title, caption, data, panels, claims)
