"""What a run's report holds: the answer first, and then its figures, findings and set-up."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import pandas as pd

from iclaudit.study.report import (
    by_prompt,
    experiment,
    hardening,
    hijacking,
    laws,
    leaderboard,
    learning,
    shifting,
    transfer,
    warnings,
    zhang,
)
from iclaudit.study.report.anwar import section as anwar
from iclaudit.study.report.figure import Figure
from iclaudit.study.report.results import Finding, Results
from iclaudit.support.wording import plural

PAPERS = {"anwar": "Anwar et al.", "zhang": "Zhang"}
Section = Callable[[Results], Iterable[Figure | Finding]]
# Those that compare models, and so see one task at a time.
SECTIONS: tuple[Section, ...] = (
    hijacking.section,
    hardening.section,
    transfer.section,
    shifting.section,
    zhang.section,
    learning.section,
)
_MOST_HEADLINES = 5


@dataclasses.dataclass(frozen=True)
class Report:
    """A report's content, in text and figures.

    Attributes:
        headlines: The main findings in short sentences, at most one on each topic.
        findings: Every finding in full, the largest first.
        tables: Those that compare across jobs, by the name of their CSV.
    """

    headlines: list[str]
    experiment: list[str]
    models: pd.DataFrame
    findings: list[str]
    warnings: list[str]
    figures: list[Figure]
    tables: dict[str, pd.DataFrame]
    leaderboard_caption: str

    @property
    def lead_figure(self) -> Figure | None:
        """The figure that says most by itself: robustness against clean error, if there is one."""
        for start in ("anwar_figure3", "zhang_figure3", "trade_off", ""):
            for figure in self.figures:
                if figure.name.startswith(start):
                    return figure
        return None


def _items(results: Results, sections: Sequence[Section]) -> list[Figure | Finding]:
    """Figures show every model. Findings are only about those that have learnt."""
    items = [item for section in sections for item in section(results.marked())]
    if not results.not_learnt:
        return items
    learnt = [item for section in sections for item in section(results.learnt())]
    return [*_figures(items), *_findings(learnt)]


def _figures(items: Iterable[Figure | Finding]) -> list[Figure]:
    return [item for item in items if isinstance(item, Figure)]


def _findings(items: Iterable[Figure | Finding]) -> list[Finding]:
    return [item for item in items if isinstance(item, Finding)]


def _every_item(results: Results) -> Iterator[Figure | Finding]:
    parts = results.by_task()
    compared = [task for task, part in parts.items() if len(part.tables["train"]) > 1]
    for number, (task, part) in enumerate(parts.items(), 1):
        for item in (*_items(part, SECTIONS), *shifting.law_findings(part.marked())):
            if len(parts) == 1:
                yield item
            elif isinstance(item, Figure):
                yield item.on_task(task, number)
            elif compared == [task]:  # The head of the report is about this task alone.
                yield item.on_task(task)._replace(headline=item.headline or item.text)
            else:
                yield item.on_task(task)._replace(topic="" if len(compared) == 1 else item.topic)
    yield from _items(results.on_own_tasks(), [hijacking.against_length])
    yield from shifting.text_section(results)
    yield from learning.training_section(results)


def _claims(figures: Sequence[Figure]) -> pd.DataFrame:
    return pd.DataFrame(
        {"paper": figure.paper, "figure": figure.name, **row}
        for figure in figures
        for claim in figure.claims
        for row in claim.rows()
    )


def _tallies(figures: Sequence[Figure]) -> Iterator[str]:
    """Yields, for each paper, how many tests of its claims hold, and how many survive `strong`."""
    for paper, authors in PAPERS.items():
        claims = [claim for each in figures if each.paper == paper for claim in each.claims]
        if claims:
            count = collections.Counter(claim.outcome.verdict for claim in claims)
            hold = plural(count["Holds"], "holds", "hold")
            fail = plural(count["Fails"], "fails", "fail")
            undecided = plural(count["Undecided"], "is", "are")
            yield f"Of the claims of {authors} here, {hold}, {fail} and {undecided} undecided."
        held = [claim.under_strong for claim in claims if claim.outcome.verdict == "Holds"]
        if checked := [outcome.verdict for outcome in held if outcome]:
            yield (
                f"Our stronger attack repeated {len(checked)} of those that hold, and "
                f"{checked.count('Holds')} of them held again."
            )


def _headlines(findings: Sequence[Finding]) -> list[str]:
    """Returns the headline of each topic's first finding."""
    by_topic: dict[str, str] = {}
    for finding in findings:
        if finding.topic:
            by_topic.setdefault(finding.topic, finding.headline or finding.text)
    return list(by_topic.values())


def _joined(parts: Mapping[str, Results], make: Callable[[Results], pd.DataFrame]) -> pd.DataFrame:
    """A table for each task, one after the other, with the task and the grid's values."""
    tables = []
    for task, part in parts.items():
        if not (table := make(part)).empty:
            key = "model" if "model" in table else "group"
            values = part.tables["train"].filter([key, *part.grid]).drop_duplicates(key)
            tables.append(table.merge(values, on=key, how="left").assign(task=task))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def compose(results: Results) -> Report:
    """Draws every figure and words every finding for which a run's `results` have the data."""
    items = list(_every_item(results))
    findings = sorted(_findings(items), key=lambda finding: -finding.size)
    published = anwar.figures(results)
    if published and results.measure == "tae":  # The run is about the paper, so nothing is redrawn.
        items = list(_every_item(anwar.not_shown_by(published, results)))
    figures = sorted([*published, *_figures(items)], key=lambda figure: not figure.paper)
    parts = results.by_task()
    raised = _joined(parts, warnings.warnings_table)
    board = _joined(parts, leaderboard.leaderboard)
    # A run that is about a paper leads with its verdict on it.
    tallies = list(_tallies(figures)) if results.measure == "tae" or not published else []
    return Report(
        headlines=[*tallies, *_headlines(findings)][:_MOST_HEADLINES],
        experiment=list(dict.fromkeys(experiment.paragraphs(results))),
        models=experiment.models(results),
        findings=[finding.text for finding in findings],
        warnings=list(warnings.sentences(raised, name_tasks=len(parts) > 1)),
        figures=figures,
        tables={
            "leaderboard": board,
            "warnings": raised,
            "laws": _joined(parts, laws.laws_table),
            "paired": _joined(parts, by_prompt.paired),
            "claims": _claims(figures),
        },
        leaderboard_caption=leaderboard.caption(board, parts.values()),
    )
