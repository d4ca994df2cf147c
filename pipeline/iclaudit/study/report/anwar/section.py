"""Gathers the paper's figures, and says which of a run's results they have shown."""

import dataclasses
from collections.abc import Iterator, Sequence

import pandas as pd

from iclaudit.study.report.anwar import hardening, least_squares, scale, transfer
from iclaudit.study.report.anwar.cells import Cells, cells_of
from iclaudit.study.report.figure import Figure
from iclaudit.study.report.results import NOT_LEARNT_MARK, Results


def _of_one_task(cells: Cells) -> Iterator[Figure]:
    yield from hardening.figures(cells)
    yield from scale.depth(cells)
    yield from transfer.between_seeds_and_depths(cells)
    yield from transfer.from_the_theorem(cells)
    yield from least_squares.disagreement(cells)
    yield from least_squares.under_attack(cells)


def figures(results: Results) -> list[Figure]:
    """Returns those of the paper's figures for which a whole run has the data, by number."""
    if not results.cards or not any("tae" in errors for errors in results.errors.values()):
        return []
    cells = cells_of(results)
    by_task = {}
    for task in dict.fromkeys([*cells.attacks["task"], *cells.transfers["task"]]):
        attacks, transfers = (table[table["task"] == task] for table in cells[:2])
        if own := list(_of_one_task(Cells(attacks, transfers, cells.method))):
            by_task[task] = own
    found = [
        figure.on_task(task, number) if len(by_task) > 1 else figure
        for number, (task, own) in enumerate(by_task.items(), 1)
        for figure in own
    ]
    found += scale.context_length(cells)
    # Nearly every run attacks OLS, which alone does not make it a study of this paper.
    if results.measure != "tae" and all(figure.numbers in ((24,), (26,)) for figure in found):
        return []
    return sorted(found, key=lambda figure: figure.numbers)


def not_shown_by(shown: Sequence[Figure], results: Results) -> Results:
    """Returns the `results` without the published attacks and the transfers that figures show."""
    data = pd.concat([figure.data for figure in shown]).reindex(columns=["study", "group"])
    tables = dict(results.tables)
    if (attacks := tables.get("attack")) is not None:
        groups = data["group"][data["study"].isna()].str.removesuffix(NOT_LEARNT_MARK)
        is_shown = attacks["group"].isin(groups) & (attacks["attack"] == "paper")
        tables["attack"] = attacks[~is_shown]
    if (transfers := tables.get("transfer")) is not None:
        tables["transfer"] = transfers[~transfers["study"].isin(data["study"])]
    kept = {name: table for name, table in tables.items() if not table.empty}
    return dataclasses.replace(results, tables=kept)
