"""The assembly of a run's report from its sections: main findings, figures, tables and set-up."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import pandas as pd

from iclaudit.study.report import (
    distribution_shift,
    experiment,
    hardening,
    hijacking,
    laws,
    leaderboard,
    learning_curves,
    prompt_outcomes,
    transfer,
    warnings,
    zhang,
)
from iclaudit.study.report.anwar import section as anwar
from iclaudit.study.report.figure import ReportFigure
from iclaudit.study.report.results import Finding, Results
from iclaudit.support.wording import plural

PAPERS = {"anwar": "Anwar et al.", "zhang": "Zhang"}
Section = Callable[[Results], Iterable[ReportFigure | Finding]]
# These sections compare models with each other, so each is given one task's results at a time.
SECTIONS: tuple[Section, ...] = (
    hijacking.section,
    hardening.section,
    transfer.section,
    distribution_shift.section,
    zhang.section,
    learning_curves.section,
)
_MAX_HEADLINES = 5


@dataclasses.dataclass(frozen=True)
class ReportContent:
    """The text, figures and tables of a run's report, before they are rendered.

    Attributes:
        headlines: The main findings in short sentences, at most one on each topic.
        experiment: Paragraphs that describe the tasks and the attacks.
        models: A table of text that describes each model and its training.
        findings: Every finding in full, the largest effect first.
        warnings: A paragraph for each kind of warning that the run raised.
        figures: The reproductions of papers' figures, and then all other figures.
        tables: The tables that compare across jobs, by the name of their CSV file.
        leaderboard_caption: The text that explains the leaderboard's columns.
    """

    headlines: list[str]
    experiment: list[str]
    models: pd.DataFrame
    findings: list[str]
    warnings: list[str]
    figures: list[ReportFigure]
    tables: dict[str, pd.DataFrame]
    leaderboard_caption: str

    @property
    def lead_figure(self) -> ReportFigure | None:
        """The figure shown at the top of the report, or None if the report has no figures.

        A paper's Figure 3 is preferred, then robustness against clean error, then the first figure.
        """
        for prefix in ("anwar_figure3", "zhang_figure3", "trade_off", ""):
            for figure in self.figures:
                if figure.name.startswith(prefix):
                    return figure
        return None


def _run_sections(results: Results, sections: Sequence[Section]) -> list[ReportFigure | Finding]:
    """Return the figures and findings that the `sections` produce from the `results`.

    The figures show every model, but the findings leave out models that have not learnt the task.
    """
    items = [item for section in sections for item in section(results.with_unlearnt_marked())]
    if not results.not_learnt:
        return items
    learnt = [item for section in sections for item in section(results.only_learnt())]
    return [*_figures(items), *_findings(learnt)]


def _figures(items: Iterable[ReportFigure | Finding]) -> list[ReportFigure]:
    return [item for item in items if isinstance(item, ReportFigure)]


def _findings(items: Iterable[ReportFigure | Finding]) -> list[Finding]:
    return [item for item in items if isinstance(item, Finding)]


def _figures_and_findings(results: Results) -> Iterator[ReportFigure | Finding]:
    """Yield a whole run's figures and findings, except the figures of Anwar et al.

    If the run has several tasks, each figure and finding of one task is labelled with that task.
    """
    by_task = results.by_task()
    compared_tasks = [task for task, part in by_task.items() if len(part.tables["train"]) > 1]
    for number, (task, part) in enumerate(by_task.items(), 1):
        items = _run_sections(part, SECTIONS)
        items += distribution_shift.law_findings(part.with_unlearnt_marked())
        for item in items:
            if len(by_task) == 1:
                yield item
            elif isinstance(item, ReportFigure):
                yield item.on_task(task, number)
            elif compared_tasks == [task]:
                # Only this task has models to compare. The headlines are then about it alone, and
                # need not name it.
                yield item.on_task(task)._replace(headline=item.headline_text)
            elif len(compared_tasks) == 1:
                # The headlines are about another task. A finding without a topic is never one.
                yield item.on_task(task)._replace(topic="")
            else:
                yield item.on_task(task)
    yield from _run_sections(results.on_own_tasks(), [hijacking.against_length])
    yield from distribution_shift.text_section(results)
    yield from learning_curves.training_section(results)


def _claims_table(figures: Sequence[ReportFigure]) -> pd.DataFrame:
    """Return the table of claims.csv, with a row for each test of a paper's claim."""
    return pd.DataFrame(
        {"paper": figure.paper, "figure": figure.name, **row}
        for figure in figures
        for claim in figure.claims
        for row in claim.rows()
    )


def _verdict_counts(figures: Sequence[ReportFigure]) -> Iterator[str]:
    """Yield sentences that count how many of each paper's claims hold, fail or are undecided.

    A further sentence counts the claims that still hold under the attack `strong`.
    """
    for paper, authors in PAPERS.items():
        claims = [claim for each in figures if each.paper == paper for claim in each.claims]
        if claims:
            count = collections.Counter(claim.outcome.verdict for claim in claims)
            hold = plural(count["Holds"], "holds", "hold")
            fail = plural(count["Fails"], "fails", "fail")
            undecided = plural(count["Undecided"], "is", "are")
            yield (
                f"Of the claims of {authors} that this run tests, {hold}, {fail} and {undecided} "
                "undecided."
            )
        held = [claim for claim in claims if claim.outcome.verdict == "Holds"]
        retested = [claim.under_strong.verdict for claim in held if claim.under_strong]
        if retested:
            yield (
                f"We retested {len(retested)} of the claims that hold with our stronger attack, "
                f"and {retested.count('Holds')} of them held again."
            )


def _headlines(findings: Sequence[Finding]) -> list[str]:
    """Return the short wording of the first finding on each topic."""
    by_topic: dict[str, str] = {}
    for finding in findings:
        if finding.topic:
            by_topic.setdefault(finding.topic, finding.headline_text)
    return list(by_topic.values())


def _table_of_all_tasks(
    by_task: Mapping[str, Results], make_table: Callable[[Results], pd.DataFrame]
) -> pd.DataFrame:
    """Call `make_table` on each task's results, and concatenate the tables.

    Each row gains its task's name, and its model's value for each key of the config's grid.
    """
    tables = []
    for task, part in by_task.items():
        table = make_table(part)
        if not table.empty:
            key = "model" if "model" in table else "group"
            grid_values = part.tables["train"].filter([key, *part.grid]).drop_duplicates(key)
            tables.append(table.merge(grid_values, on=key, how="left").assign(task=task))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def compose(results: Results) -> ReportContent:
    """Build a report with every figure, finding and table for which `results` has the data."""
    items = list(_figures_and_findings(results))
    findings = sorted(_findings(items), key=lambda finding: -finding.effect_size)
    anwar_figures = anwar.figures(results)
    # A run that judges attacks by TAE, the metric of Anwar et al., is taken to be about that paper.
    judges_by_tae = results.measure == "tae"
    if anwar_figures and judges_by_tae:
        # The other figures leave out the data that the paper's figures already show.
        items = list(_figures_and_findings(anwar.not_shown_by(anwar_figures, results)))
    figures = sorted([*anwar_figures, *_figures(items)], key=lambda figure: not figure.paper)
    by_task = results.by_task()
    warnings_table = _table_of_all_tasks(by_task, warnings.warnings_table)
    board = _table_of_all_tasks(by_task, leaderboard.leaderboard)
    headlines = _headlines(findings)
    if judges_by_tae or not anwar_figures:
        # A run that is about a paper leads with the verdicts on that paper's claims.
        headlines = [*_verdict_counts(figures), *headlines]
    return ReportContent(
        headlines=headlines[:_MAX_HEADLINES],
        experiment=list(experiment.paragraphs(results)),
        models=experiment.models_table(results),
        findings=[finding.text for finding in findings],
        warnings=list(warnings.paragraphs(warnings_table, name_tasks=len(by_task) > 1)),
        figures=figures,
        tables={
            "leaderboard": board,
            "warnings": warnings_table,
            "laws": _table_of_all_tasks(by_task, laws.laws_table),
            "paired": _table_of_all_tasks(by_task, prompt_outcomes.paired_differences),
            "claims": _claims_table(figures),
        },
        leaderboard_caption=leaderboard.caption(board, by_task.values()),
    )
