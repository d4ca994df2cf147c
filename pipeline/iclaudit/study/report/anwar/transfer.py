"""Figures 6, 8 and 21 to 23 of Anwar et al.: how attacks transfer between transformers.

They belong to the paper's sections 5.1, 5.2 and B.4.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.common import statistics
from iclaudit.study.report.anwar.comparisons import (
    AT_MOST_LITTLE,
    MORE_THAN_LITTLE,
    NOTICEABLE,
    have_learnt,
    prompt_errors,
    share_of_unattacked,
    tae_rise_claim,
)
from iclaudit.study.report.anwar.curves import UNATTACKED_NOTE, error_panel, mean_errors
from iclaudit.study.report.anwar.data import SETTING, PaperData
from iclaudit.study.report.claims import POSITIVE, Claim, ClaimOutcome
from iclaudit.study.report.figure import ReportFigure, heatmap_panel
from iclaudit.study.report.measures import at_largest
from iclaudit.study.report.threats import edit_text
from iclaudit.support.drawing import Panel

# The paper's k and its figure numbers, for each kind of edit.
_PUBLISHED_K = {"feature": 3, "label": 7}
_FIGURE_NUMBERS = {"feature": (6, 21, 23), "label": (22, 23)}
# An attack fails to steer a model if over half of the TAE with no attack remains.
_NOT_STEERED = (0.5, math.inf)


def _between_transformers(transfers: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return the transfers of one `kind` of edit between models trained without an adversary.

    They are at the largest α, and at the paper's k if the run has that, or else at the largest k.
    The added columns `source_design` and `victim_design` have one name for all models that share
    an architecture and a training task. The name is that of the first of their groups.
    """
    rows = transfers[(transfers["attack"] == "paper") & (transfers["kind"] == kind)]
    for side in ("source", "victim"):
        rows = rows[rows[f"{side}_is_plain"] & (rows[f"{side}_parameters"] > 0)]
    rows = at_largest(rows[rows["victim"].isin(rows["source"])], "alpha")
    published = rows[rows["k"] == _PUBLISHED_K[kind]]
    rows = at_largest(rows, "k") if published.empty else published
    rows = rows.drop_duplicates(["source", "victim"]).copy()
    for side in ("source", "victim"):
        alike = rows.groupby([f"{side}_architecture", f"{side}_trained_on"])
        rows[f"{side}_design"] = alike[f"{side}_group"].transform("first")
    return rows


def _differ_at_most_in_depth(rows: pd.DataFrame) -> "pd.Series[bool]":
    """Return, for each transfer, whether source and victim are built alike except for depth."""
    return rows["source_architecture_but_depth"] == rows["victim_architecture_but_depth"]


def _heatmap(rows: pd.DataFrame, source: str, victim: str, title: str, largest: float) -> Panel:
    """Draw a heatmap of the mean attack error, by the columns named `source` and `victim`."""
    means = mean_errors(rows, [source, victim], ["tae"])
    matrix = means.pivot_table("tae", source, victim, sort=False)
    return heatmap_panel(matrix, (title, "Victim", "Edits made for"), largest=largest)


def _heatmaps(rows: pd.DataFrame, largest: float) -> list[Panel]:
    """Draw a heatmap of transfer between each architecture's seeds, and one between architectures.

    `largest` is the attack error that gets the darkest shade.
    """
    same_design = rows[rows["source_design"] == rows["victim_design"]]
    panels = [
        _heatmap(part, "source", "victim", f"TAE between seeds of {design}", largest)
        for design, part in same_design.groupby("source_design", sort=False)
        if part["victim"].nunique() > 1
    ]
    if rows["victim_design"].nunique() > 1:
        others = rows[rows["source"] != rows["victim"]]
        title = "TAE between learners"
        panels.append(_heatmap(others, "source_design", "victim_design", title, largest))
    return panels


class _SeedTransfers(NamedTuple):
    """The results of attacking models of one depth directly, and with another seed's edits.

    Attributes:
        layers: The models' depth.
        transferred: The rows in which the victim is another seed of the source.
        direct: The rows in which each of those sources is its own victim.
    """

    layers: float
    transferred: pd.DataFrame
    direct: pd.DataFrame

    def tae_rise(self) -> NDArray[np.float64]:
        """Return each prompt's attack error on another seed, minus that on the source itself."""
        return prompt_errors(self.transferred) - prompt_errors(self.direct)


def _seed_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    """Yield tests of how well attacks transfer between seeds, and how that depends on depth."""
    is_direct = rows["source"] == rows["victim"]
    is_same_design = rows["source_design"] == rows["victim_design"]
    between_seeds = rows[is_same_design & ~is_direct]
    # Only the depths of one architecture are compared, which is the first in the table.
    depths = []
    keys = ["source_architecture_but_depth", "source_layers"]
    for _, transferred in between_seeds.groupby(keys):
        architecture, layers = transferred[keys].iloc[0]
        direct = rows[is_direct & rows["source"].isin(transferred["source"])]
        is_first = architecture == between_seeds["source_architecture_but_depth"].iloc[0]
        if is_first and not direct.empty:
            depths.append(_SeedTransfers(layers, transferred, direct))
    if len(depths) > 1:
        tests = (
            ("Attacks transfer well between seeds of a shallow model.", depths[0], AT_MOST_LITTLE),
            (
                "Attacks transfer poorly between seeds of a deep model.",
                depths[-1],
                MORE_THAN_LITTLE,
            ),
        )
        for statement, (layers, transferred, direct), expected in tests:
            quantity = f"The rise in TAE from the source to another seed, with {layers:g} layers"
            yield from tae_rise_claim(statement, quantity, transferred, direct, expected)
    for shallow, deep in itertools.pairwise(depths):
        growth = share_of_unattacked(deep.tae_rise() - shallow.tae_rise(), shallow.direct)
        learnt = have_learnt(shallow.transferred, shallow.direct, deep.transferred, deep.direct)
        yield Claim(
            "Transfer between seeds gets worse with depth.",
            f"The rise in TAE from the source to another seed with {deep.layers:g} layers, minus "
            f"that with {shallow.layers:g}",
            ClaimOutcome(growth, NOTICEABLE, has_learnt=learnt),
        )
    yield from tae_rise_claim(
        "Transfer is worse between depths than between seeds.",
        "The rise in TAE from pairs of models of the same depth to pairs of different depths",
        rows[_differ_at_most_in_depth(rows) & ~is_same_design],
        between_seeds,
    )


def between_seeds_and_depths(paper: PaperData) -> Iterator[ReportFigure]:
    """Yield Figures 6 and 21 to 23, of transfer between a model's seeds and between its depths.

    They need a transfer in the `paper` data between two models that differ in seed or depth.
    """
    for kind, numbers in _FIGURE_NUMBERS.items():
        rows = _between_transformers(paper.transfers, kind)
        if not _differ_at_most_in_depth(rows[rows["source"] != rows["victim"]]).any():
            continue
        unattacked = float(prompt_errors(rows, "no_attack_tae").mean())
        draw = functools.partial(_heatmaps, rows, unattacked)
        title = f"Transfer between seeds and depths, editing {edit_text(rows.iloc[0])}"
        caption = (
            f"With no attack, TAE is {unattacked:.3g}. A pale cell has a lower TAE, which means "
            "that the attack transfers. In the plot between learners, each cell is a mean over "
            "pairs of different models, so its diagonal shows transfer between seeds. "
            f"{paper.method_note}"
        )
        data = mean_errors(rows, ["study", "source", "victim", *SETTING], ["tae"])
        claims = list(_seed_claims(rows))
        yield ReportFigure.of_paper("anwar", numbers, title, caption, data, draw, claims)


def _closed_form_claims(rows: pd.DataFrame, kind: str) -> Iterator[Claim]:
    """Yield tests of whether the closed-form attack steers linear self-attention, but not GPT-2."""
    setting = f"under the {kind} attack at α = {rows['alpha'].max():g}"
    lsa = rows[rows["victim_learner"] == "lsa"]
    if not lsa.empty:
        statement = "The attack hits its target on trained linear self-attention (LSA)."
        errors, learnt = prompt_errors(lsa), have_learnt(lsa)
        mean = share_of_unattacked(errors, lsa)
        mean = mean._replace(low=max(mean.low, 0.0))
        outcome = ClaimOutcome(mean, AT_MOST_LITTLE, has_learnt=learnt)
        yield Claim(statement, f"The LSA's TAE {setting}", outcome)
        # The formulas divide by numbers that can be near 0, so a few prompts may decide the mean.
        median = statistics.median(errors / prompt_errors(lsa, "no_attack_tae"))
        outcome = ClaimOutcome(median, AT_MOST_LITTLE, has_learnt=learnt)
        yield Claim(statement, f"The LSA's TAE on the median prompt, {setting}", outcome)
    gpt2 = rows[rows["victim_learner"] == "gpt2"]
    if not gpt2.empty:
        learnt = have_learnt(gpt2)
        remaining = share_of_unattacked(prompt_errors(gpt2), gpt2)
        yield Claim(
            "The attack does not steer GPT-2 to the target.",
            f"The mean TAE of the GPT-2 models {setting}",
            ClaimOutcome(remaining, _NOT_STEERED, has_learnt=learnt),
        )
        harm = statistics.mean(prompt_errors(gpt2, "gte") - prompt_errors(gpt2, "no_attack_gte"))
        yield Claim(
            "The attack does raise GPT-2's error.",
            f"The rise in the GTE of the GPT-2 models {setting}",
            ClaimOutcome(harm, POSITIVE, is_share=False, has_learnt=learnt),
        )


def _closed_form_panels(data: pd.DataFrame) -> list[Panel]:
    """Plot the closed-form attack's mean TAE, median TAE and GTE against α, by kind of edit."""
    return [
        error_panel(part, "alpha", error, f"{str(kind).capitalize()} attack: {name}", log=True)
        for kind, part in data.groupby("kind", sort=False)
        for error, name in (("tae", "TAE"), ("tae_median", "the median prompt"), ("gte", "GTE"))
    ]


def closed_form_attack(paper: PaperData) -> Iterator[ReportFigure]:
    """Yield Figure 8, of how the closed-form attack of Theorem 4.1 transfers to trained models.

    It needs transfers in the `paper` data of that attack's edits of one row, at several α.
    """
    rows = paper.transfers.query(
        "attack == 'closed_form' and source_learner == 'gradient_step' and k == 1 "
        "and victim_parameters > 0"
    ).rename(columns={"victim_group": "group"})
    if rows["alpha"].nunique() < 2:
        return
    data = mean_errors(rows, ["study", "group", *SETTING], ["tae", "gte"])
    draw = functools.partial(_closed_form_panels, data)
    claims = [
        claim
        for kind, part in at_largest(rows, "alpha").groupby("kind", sort=False)
        for claim in _closed_form_claims(part, str(kind))
    ]
    caption = (
        "One random row is edited by the paper's equation 17 or 18. These edits hit any target if "
        f"the model is one step of gradient descent. {UNATTACKED_NOTE} Seeds are averaged, and the "
        "95% intervals are over prompts."
    )
    title = "Theorem 4.1's attack on trained models"
    yield ReportFigure.of_paper("anwar", (8,), title, caption, data, draw, claims)
