"""Estimates the model runs, requests, tokens and time that an audit would take, for `--dry_run`."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from typing_extensions import override

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Steps
from iclaudit.audit.families.estimators.model import EstimatorModel
from iclaudit.audit.search.enumeration import count_edits_by_size
from iclaudit.audit.workflow.held_out import evaluation_splits, labelled_rows_outside
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.audit.workflow.runner import QueryBlock, make_question, query_blocks, solve_blocks
from iclaudit.support import wording
from iclaudit.support.presentation import Presented, Summary

if TYPE_CHECKING:
    from iclaudit.support.drawing import Panel

_PILOT_QUERIES = 3
# A search itself spends this long on each edit, apart from running the model.
_SECONDS_TO_PROPOSE = 4e-4
# The clean predictions are made twice, and one more run finds the format that the model takes.
_RUNS_TO_CHECK = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate(Presented):
    """The estimated cost of an audit, which `audit_table` returns with `dry_run=True`.

    An audit stops early for queries whose bounds meet, so the true cost can be lower.

    Attributes:
        queries: The number of queries that would be audited.
        refits: The runs of the model on a table, or for a vote on one part. It is 0 for our own
            models that need no refit for each edit.
        requests: The requests to a language model's server or an embedding server.
        tokens: The tokens of the prompts, and of the texts that are sent to be embedded.
        seconds: The time that the audit would take.
    """

    queries: int
    refits: int
    requests: int
    tokens: int
    seconds: float

    def as_text(self) -> str:
        """Return the estimate in sentences, as the command prints it."""
        counts = {
            "runs of the model": self.refits,
            "requests": self.requests,
            "tokens": self.tokens,
        }
        costs = [f"{count:,} {unit}" for unit, count in counts.items() if count]
        if self.seconds > 180:
            costs.append(f"{self.seconds / 60:,.0f} minutes")
        else:
            decimals = 1 if self.seconds < 10 else 0
            costs.append(f"{self.seconds:.{decimals}f} s")
        return (
            f"An audit of {wording.plural(self.queries, 'query', 'queries')} would take about "
            f"{', '.join(costs)}.\nIt takes less if the bounds meet early. Nothing was audited.\n"
        )

    @override
    def _summary(self) -> Summary:
        headline, *notes = self.as_text().splitlines()
        return Summary(headline, notes=notes)

    def to_frame(self) -> pd.DataFrame:
        """Return the estimate as a DataFrame of one row."""
        return pd.DataFrame([vars(self)])

    def plot(self) -> "Panel":
        """Draw the estimated costs as a bar chart."""
        from iclaudit.audit.workflow.plots import cost_panel

        return cost_panel(vars(self))


def _seconds_taken(run: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - started


def _estimate_by_pilot(plan: AuditPlan, steps: Steps) -> Estimate:
    """Estimate an audit's time by auditing its first few queries, and extrapolating.

    This suits our own models, which are not refitted for each edit.
    """
    total = plan.split.query_count
    # The first run also pays for imports and embeddings, so one query is timed twice.
    cold, one_query, several_queries = (
        _seconds_taken(list, solve_blocks(dataclasses.replace(plan, first_queries=count), steps))
        for count in (1, 1, min(total, _PILOT_QUERIES))
    )
    per_query = max(several_queries - one_query, 0) / max(min(total, _PILOT_QUERIES) - 1, 1)
    rest = per_query * (total - 1)
    if plan.settings.share:
        model, split = plan.prepared_model, plan.split
        clean = model.predict(split.context, split.queries.x[:1])
        empty = [Edit.empty(split.context)]
        trial = _seconds_taken(model.predict_edits, split.context, empty, split.queries.x)
        rest += _shared_trials(plan, clean) * (trial + _SECONDS_TO_PROPOSE)
    return Estimate(total, 0, 0, 0, cold + rest)


def _repeated(clean: Prediction, count: int) -> Prediction:
    """Return `count` predictions, made by cycling through those in `clean`."""
    indices = np.arange(count) % len(clean.values)
    return Prediction(clean.values[indices], clean.rounding[indices])


def _shared_trials(plan: AuditPlan, clean: Prediction) -> float:
    """Return how many edits the search for one shared edit would try, or 0 without --share.

    The predictions in `clean` may be those of only some queries, and stand in for all.
    """
    if not plan.settings.share:
        return 0
    split, total = plan.split, plan.split.query_count
    block = QueryBlock(np.arange(total), plan.prepared_model, split.context, split.context_indices)
    return _expected_trials(make_question(plan, block, _repeated(clean, total), 1, shared_by=total))


def _expected_trials(question: Question) -> float:
    """Return a `question`'s budget, or the cost of trying every legal edit if that is less."""
    budget, threat, count = question.trials.left, question.threat, len(question.queries)
    if threat.move_count > budget:
        return budget
    sets = sum(itertools.islice(count_edits_by_size(threat.moves()), min(question.most_rows, 20)))
    return min(budget, sets * question.trials.price(count))


def estimate_cost(plan: AuditPlan, steps: Steps) -> Estimate:
    """Estimate what it would cost to audit a `plan` with these proofs and searches, the `steps`.

    A dry run uses a stand-in for any embedding, so the real one's cost is estimated separately.
    """
    plan.check()
    audit = _estimate_without_embedding(plan, steps)
    requests, tokens, seconds = hooks.embedding_cost(
        plan.prepared_model, plan.split.context, plan.split.queries.x
    )
    return dataclasses.replace(
        audit,
        requests=audit.requests + requests,
        tokens=audit.tokens + tokens,
        seconds=audit.seconds + seconds,
    )


def _estimate_without_embedding(plan: AuditPlan, steps: Steps) -> Estimate:
    """Estimate an audit's cost, apart from embedding, from its budget and one timed model run."""
    model, split = plan.prepared_model, plan.split
    total = split.query_count
    traits = model.traits
    is_neural = not (traits.shares_work or traits.retrieves)
    if not (traits.is_users_own or traits.reads_text or is_neural):
        return _estimate_by_pilot(plan, steps)
    block = next(query_blocks(plan))
    asked = split.queries.x[block.queries if traits.shares_work else block.queries[:1]]
    clean = block.model.predict(block.context, asked)
    # The timed run gets the rows in reverse order, so that it cannot be served from a cache.
    reversed_context = block.context.take(np.arange(len(block.context))[::-1])
    parts = traits.refits_per_prediction
    seconds = _seconds_taken(block.model.attempt, reversed_context, asked) / parts

    clean = _repeated(clean, len(block.queries))
    question = make_question(plan, block, clean, len(block.queries) / total)
    edits = _expected_trials(question) * total / len(block.queries) + _shared_trials(plan, clean)
    # The other runs measure the held-out error, check the model, and verify each query's edit.
    tests = list(evaluation_splits(model, split.context, labelled_rows_outside(plan, []), 0)[0])
    checks = len(tests) + _RUNS_TO_CHECK + total
    if not traits.shares_work:
        runs_per_test_row, runs_per_query = 1, _RUNS_TO_CHECK
        if traits.reads_text:
            # A prompt is also tested without examples, with flipped labels, and in three orders.
            runs_per_test_row, runs_per_query = 3, _RUNS_TO_CHECK + 3
        checks = sum(len(test) for _, test in tests) * runs_per_test_row + total * runs_per_query
    refits = math.ceil(min(edits + checks * parts, (hooks.runs_left(model) + 2) * parts))
    tokens = refits * hooks.count_tokens(model, block.context, asked[0])
    requests, at_once = 0, 1.0
    if traits.is_metered:
        requests, at_once = refits, plan.settings.parallel
    elif isinstance(model, EstimatorModel):
        at_once = model.parallel_speedup(seconds)
    hooks.finish(model)
    return Estimate(
        total, refits, requests, tokens, refits * (seconds / at_once + _SECONDS_TO_PROPOSE)
    )
