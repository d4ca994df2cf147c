"""What an audit would cost, for `--dry_run`."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Steps
from iclaudit.audit.families.estimators.model import EstimatorModel
from iclaudit.audit.search.enumeration import count_edits_by_size
from iclaudit.audit.workflow.held_out import labelled_rows_outside, trials_for
from iclaudit.audit.workflow.plan import Plan
from iclaudit.audit.workflow.runner import Block, blocks, question_of, settled
from iclaudit.support import wording
from iclaudit.support.presentation import Presented, Summary

if TYPE_CHECKING:
    from iclaudit.support.drawing import Panel

_PILOT_QUERIES = 3
_SECONDS_TO_PROPOSE = 4e-4  # What a search itself spends on each edit.
_RUNS_TO_CHECK = 3  # The unedited answers twice, and one to learn the form that the model takes.


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate(Presented):
    """What an audit would cost.

    `refits` are runs of the model on a table; for a vote, on a part. `tokens` are those sent.

    An audit stops early for queries whose bounds meet, so the true cost can be lower.
    """

    queries: int
    refits: int
    requests: int
    tokens: int
    seconds: float

    def as_text(self) -> str:
        costs = [f"{self.refits:,} runs of the model"] if self.refits else []
        costs += [f"{self.requests:,} requests"] if self.requests else []
        costs += [f"{self.tokens:,} tokens"] if self.tokens else []
        seconds = f"{self.seconds:.{int(self.seconds < 10)}f} s"
        costs.append(f"{self.seconds / 60:,.0f} minutes" if self.seconds > 180 else seconds)
        return (
            f"An audit of {wording.plural(self.queries, 'query', 'queries')} would take about "
            f"{', '.join(costs)}.\nIt takes less if the bounds meet early. Nothing was audited.\n"
        )

    def _summary(self) -> Summary:
        headline, *notes = self.as_text().splitlines()
        return Summary(headline, notes=notes)

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame of one row."""
        return pd.DataFrame([vars(self)])

    def plot(self) -> "Panel":
        """Draws the costs as bars."""
        from iclaudit.audit.workflow.plots import cost_panel

        return cost_panel(vars(self))


def _timed(run: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - started


def _by_pilot(plan: Plan, steps: Steps) -> Estimate:
    """Our own models are not refitted for each edit, so a few queries are simply audited."""
    total = len(plan.split.own_rows)
    seconds = [
        _timed(list, settled(dataclasses.replace(plan, first_queries=count), steps))
        for count in (1, 1, min(total, _PILOT_QUERIES))  # The first also imports and embeds.
    ]
    each = max(seconds[2] - seconds[1], 0) / (_PILOT_QUERIES - 1)
    rest = each * (total - 1)
    if plan.settings.share:
        model, split = plan.bound_model, plan.split
        clean = model.predict(split.context, split.queries.x[:1])
        empty = [Edit.empty(split.context)]
        trial = _timed(model.predict_edits, split.context, empty, split.queries.x)
        rest += _shared_edits(plan, clean) * (trial + _SECONDS_TO_PROPOSE)
    return Estimate(total, 0, 0, 0, seconds[0] + rest)


def _repeated(clean: Prediction, count: int) -> Prediction:
    everyone = np.arange(count) % len(clean.values)
    return Prediction(clean.values[everyone], clean.rounding[everyone])


def _shared_edits(plan: Plan, clean: Prediction) -> float:
    """Those that `--share` adds. `clean` is of some queries, and stands in for all."""
    if not plan.settings.share:
        return 0
    split, total = plan.split, len(plan.split.own_rows)
    block = Block(np.arange(total), plan.bound_model, split.context, split.inside)
    return _edits(question_of(plan, block, _repeated(clean, total), 1, shared_by=total))


def _edits(question: Question) -> float:
    """The budget, unless there are fewer edits than that."""
    budget, threat, count = question.trials.left, question.threat, len(question.queries)
    if threat.move_count > budget:
        return budget
    sets = sum(itertools.islice(count_edits_by_size(threat.moves()), min(question.most_rows, 20)))
    return min(budget, sets * question.trials.price(count))


def estimate(plan: Plan, steps: Steps) -> Estimate:
    """Estimates the whole audit, in which any embedding is stood in for and counted apart."""
    plan.check()
    own = _without_embedding(plan, steps)
    requests, tokens, seconds = hooks.embedding_cost(
        plan.bound_model, plan.split.context, plan.split.queries.x
    )
    return dataclasses.replace(
        own,
        requests=own.requests + requests,
        tokens=own.tokens + tokens,
        seconds=own.seconds + seconds,
    )


def _without_embedding(plan: Plan, steps: Steps) -> Estimate:
    model, split = plan.bound_model, plan.split
    total = len(split.own_rows)
    traits = model.traits
    is_neural = not (traits.shares_work or traits.retrieves)
    if not (traits.is_users_own or traits.reads_text or is_neural):
        return _by_pilot(plan, steps)
    block = next(blocks(plan))
    asked = split.queries.x[block.queries[: None if model.traits.shares_work else 1]]
    clean = block.model.predict(block.context, asked)
    # On rows that it has not seen in this order, so that no kept answer is timed.
    other = block.context.take(np.arange(len(block.context))[::-1])
    parts = traits.refits_per_prediction
    seconds = _timed(block.model.attempt, other, asked) / parts

    clean = _repeated(clean, len(block.queries))
    question = question_of(plan, block, clean, len(block.queries) / total)
    edits = _edits(question) * total / len(block.queries) + _shared_edits(plan, clean)
    tests = list(trials_for(model, split.context, labelled_rows_outside(plan, []), 0)[0])
    checks = len(tests) + _RUNS_TO_CHECK + total
    if not model.traits.shares_work:
        tested = sum(len(test) for _, test in tests) * (3 if model.traits.reads_text else 1)
        checks = tested + total * (_RUNS_TO_CHECK + 3 * model.traits.reads_text)
    refits = math.ceil(min(edits + checks * parts, (hooks.runs_left(model) + 2) * parts))
    tokens = refits * hooks.count_tokens(model, block.context, asked[0])
    requests, at_once = 0, 1.0
    if traits.is_metered:
        requests, at_once = refits, plan.settings.parallel
    elif isinstance(model, EstimatorModel):
        at_once = model.refits_at_once(seconds)
    hooks.finish(model)
    return Estimate(
        total, refits, requests, tokens, refits * (seconds / at_once + _SECONDS_TO_PROPOSE)
    )
