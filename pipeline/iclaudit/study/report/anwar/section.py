"""The entry point that builds all the figures of Anwar et al. for which a run has the data."""

import dataclasses
from collections.abc import Iterator, Sequence

import pandas as pd

from iclaudit.study.report.anwar import hardening, least_squares, scale, transfer
from iclaudit.study.report.anwar.data import PaperData, gather
from iclaudit.study.report.figure import ReportFigure
from iclaudit.study.report.results import NOT_LEARNT_MARK, Results


def _figures_of_one_task(paper: PaperData) -> Iterator[ReportFigure]:
    yield from hardening.figures(paper)
    yield from scale.depth(paper)
    yield from transfer.between_seeds_and_depths(paper)
    yield from transfer.closed_form_attack(paper)
    yield from least_squares.disagreement(paper)
    yield from least_squares.under_attack(paper)


def figures(results: Results) -> list[ReportFigure]:
    """Return the figures of Anwar et al. that a whole run's `results` can reproduce, by number."""
    if not results.cards or not any("tae" in errors for errors in results.errors.values()):
        return []
    paper = gather(results)
    by_task = {}
    for task in dict.fromkeys([*paper.attacks["task"], *paper.transfers["task"]]):
        attacks = paper.attacks[paper.attacks["task"] == task]
        transfers = paper.transfers[paper.transfers["task"] == task]
        of_task = list(_figures_of_one_task(PaperData(attacks, transfers, paper.method_note)))
        if of_task:
            by_task[task] = of_task
    found = [
        figure.on_task(task, number) if len(by_task) > 1 else figure
        for number, (task, of_task) in enumerate(by_task.items(), 1)
        for figure in of_task
    ]
    found += scale.context_length(paper)
    # Nearly every run attacks OLS, so Figures 24 and 26 alone do not make it a study of this paper.
    if results.measure != "tae" and all(figure.numbers in ((24,), (26,)) for figure in found):
        return []
    return sorted(found, key=lambda figure: figure.numbers)


def not_shown_by(shown: Sequence[ReportFigure], results: Results) -> Results:
    """Return the `results` without the data that the paper's figures in `shown` already plot.

    This drops the attack `paper` on every learner in those figures, and their transfer studies.
    """
    data = pd.concat([figure.data for figure in shown]).reindex(columns=["study", "group"])
    tables = dict(results.tables)
    if "attack" in tables:
        attacks = tables["attack"]
        groups = data["group"][data["study"].isna()].str.removesuffix(NOT_LEARNT_MARK)
        is_shown = attacks["group"].isin(groups) & (attacks["attack"] == "paper")
        tables["attack"] = attacks[~is_shown]
    if "transfer" in tables:
        transfers = tables["transfer"]
        tables["transfer"] = transfers[~transfers["study"].isin(data["study"])]
    kept = {name: table for name, table in tables.items() if not table.empty}
    return dataclasses.replace(results, tables=kept)
