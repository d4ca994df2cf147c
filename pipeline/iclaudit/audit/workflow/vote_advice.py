"""Which vote to audit, how many parts would pass a gate, and what they cost in held-out error."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from iclaudit.audit.core.steps import Proof, Steps
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.ensemble.proof import VoteCount, moves_between_parts
from iclaudit.audit.settings import MAX_PARTS
from iclaudit.audit.workflow.held_out import held_out_error, labelled_rows_outside
from iclaudit.audit.workflow.plan import Plan
from iclaudit.audit.workflow.result import AuditResult, Check, HeldOutError
from iclaudit.audit.workflow.runner import settled
from iclaudit.support import wording
from iclaudit.support.errors import InputError

_SIZES_IN_A_ROW = 12  # After these, each size that is tried is a fifth larger than the last.
_MOST_OVER_THE_LEAST = 8
_DEAREST_PROOF = 2  # Of those that the lone model is given, to show that it needs no vote.
_CURVE = (0.3, 0.6, 1.5)  # Sizes to show beside the chosen one, as multiples of it.
_BETTER_THAN_GUESSING = 0.99  # As a share of a constant guess's error, with room for chance.
_MOST_USELESS = 3  # Larger votes learn still less, so the search ends after this many.


def _fails_on_harm(result: AuditResult) -> bool:
    """Whether wrong answers fail the gate, which no proof and no lower `min_rows` would mend."""
    return result.is_inaccurate or len(result.turned_wrong) > result.allowed_to_fall_short


class Advice:
    """Votes of any size of the `plan`'s model. One part stands for the lone model."""

    def __init__(self, plan: Plan, steps: Steps) -> None:
        self._plan = plan
        self._min_rows = plan.settings.min_rows or 1
        self._is_auto = plan.settings.vote == "auto"
        self._member = plan.model.member if isinstance(plan.model, VoteModel) else plan.model
        self._cheap_proofs = [
            (name, step)
            for name, step in steps
            if isinstance(step, Proof) and step.cost <= _DEAREST_PROOF
        ]
        self._proved: dict[int, float] = {}
        self._errors: dict[int, HeldOutError] = {}
        self._useless: list[int] = []  # Sizes that prove the gate, but only by not learning.
        self._fewest: int | None = None

    def plan_to_audit(self) -> Plan:
        model, parts = self._plan.model, self._plan.settings.vote
        if isinstance(model, VoteModel) and parts not in (None, model.parts):
            raise InputError(
                f"The model is a vote of {model.parts} parts already. Leave out --vote."
            )
        if parts == "auto":
            self._fewest = self._search()
            return self._plan_for(self._fewest or self._nearest())
        return self._plan.with_model(self._vote_of(parts)) if parts else self._plan

    def _vote_of(self, parts: int) -> VoteModel:
        model = self._plan.model
        in_context = isinstance(model, VoteModel) and model.in_context
        return VoteModel(self._member, parts, in_context=in_context)

    def plan_to_estimate(self) -> Plan:
        """Finding the fewest parts is no dry run, so the fewest that could do stand for them."""
        return self._plan_for(self._range_of_sizes()[0]) if self._is_auto else self.plan_to_audit()

    def _plan_for(self, parts: int) -> Plan:
        plan = self._plan.with_model(self._vote_of(parts))
        fits_whole = len(plan.split.context) <= (self._member.traits.max_rows or math.inf)
        can_be_alone = fits_whole and (
            self._member.traits.takes_sources or not plan.settings.source
        )
        return plan.with_model(self._member) if parts == 1 and can_be_alone else plan

    def _prove(self, parts: int, enough: float = 0) -> float:
        """The rows that every open query needs. It stops at the first that needs under `enough`."""
        plan = self._plan_for(parts)
        steps = [("vote", VoteCount())] if isinstance(plan.model, VoteModel) else self._cheap_proofs
        allow, needs = plan.settings.allow, list[float]()
        try:
            for _, question in settled(plan, steps):
                needs += [own.bounds.at_least for own in question.objectives if own.bounds.at_most]
                if sum(need < enough for need in needs) > allow * len(plan.split.own_rows):
                    break
        except InputError:  # The parts are too small for this model.
            needs.clear()
        if plan.model.state.unanswered or not needs:
            return 0
        return sorted(needs)[math.floor(allow * len(needs) + 1e-9)]

    def _range_of_sizes(self) -> tuple[int, int]:
        threat = self._plan_for(2).threat
        turned = (self._min_rows - 1) * (1 + moves_between_parts(threat))
        # A pool may have no row for some parts, which then cannot turn.
        least = 2 if threat.pool else max(2, 2 * turned + (not threat.context.classes))
        most = min(MAX_PARTS, len(threat.context) // 2, _MOST_OVER_THE_LEAST * (2 * turned + 3))
        return least, most

    def _passes(self, parts: int) -> bool:
        self._proved[parts] = self._prove(parts, self._min_rows)
        if self._proved[parts] < self._min_rows:
            return False
        if not self._learns(parts):
            self._useless.append(parts)
        return parts not in self._useless

    def _learns(self, parts: int) -> bool:
        """Whether this vote beats a constant guess. Small parts may not, and are then robust."""
        if parts == 1:
            return True
        error = self._error(parts)
        if error.model is None or error.mean is None:
            return False
        return error.model < _BETTER_THAN_GUESSING * error.mean

    def _nearest(self) -> int:
        """Of the sizes that failed, the one that proves most and still learns."""
        failed = [parts for parts in self._proved if parts not in self._useless]
        ranked = sorted(failed, key=lambda parts: (-self._proved[parts], parts))
        return next(filter(self._learns, ranked[:_MOST_USELESS]), 1)

    def _search(self) -> int | None:
        """The fewest parts found that prove the gate."""
        if self._passes(1):
            return 1
        least, most = self._range_of_sizes()
        failed = least - 1
        while failed < most and len(self._useless) < _MOST_USELESS:
            step = 1 if failed < least + _SIZES_IN_A_ROW else math.ceil(failed / 5)
            parts = min(failed + step, most)
            if self._passes(parts):
                return next(filter(self._passes, range(failed + 1, parts)), parts)
            failed = parts
        return None

    def _error(self, parts: int) -> HeldOutError:
        if parts not in self._errors:
            plan = self._plan_for(parts)
            self._errors[parts] = held_out_error(plan, labelled_rows_outside(plan, []))
        return self._errors[parts]

    def _curve(self, result: AuditResult, lone: HeldOutError) -> Iterator[dict[str, Any]]:
        """The audited size and, where that was our choice, some beside it."""
        audited = result.vote or 1
        sizes = {audited}
        if self._is_auto and result.vote:
            others = (int(share * audited) | 1 for share in _CURVE)
            sizes |= {1, *(parts for parts in others if parts <= self._range_of_sizes()[1])}
        for parts in sorted(sizes):
            if parts == audited:
                proved, error = result.gate[0], result.held_out_error
            else:
                proved, error = self._prove(parts), lone if parts == 1 else self._error(parts)
            at_least = None if math.isinf(proved) else int(proved)
            yield {"parts": parts, "at_least": at_least, "held_out_error": error.model}

    def _price(self, own: HeldOutError, lone: HeldOutError) -> str:
        if own.model is None or lone.model is None:
            return "Its price in held-out error could not be measured."
        beside = "the lone model"
        if self._member.traits.max_rows and self._plan_for(1).model is not self._member:
            beside += f" on {self._member.traits.max_rows} of the rows"
        if own.accuracy is not None:
            shares = f"{own.accuracy:.1%}, beside {lone.accuracy:.1%}"
            return f"Its held-out accuracy is {shares} for {beside}."
        change = f" ({own.model / lone.model - 1:+.1%})" if lone.model else ""
        return (
            f"Its held-out RMSE is {own.model:.4g}, beside {lone.model:.4g} for {beside}{change}."
        )

    def _why_no_size(self) -> str:
        least, most = self._range_of_sizes()
        if least > most:
            return (
                f"To prove {self._min_rows:,} rows a vote needs at least {least:,} parts, and "
                "there are too few rows for those."
            )
        if not self._is_auto:
            return "--vote=auto looks for the fewest copies of the model whose vote would pass."
        if self._useless:
            return (
                f"A vote of {min(self._useless):,} parts would prove {self._min_rows:,} rows, but "
                "it predicts no better than a constant guess, so it was not chosen."
            )
        return (
            f"No vote of up to {most:,} parts was found whose count proves {self._min_rows:,} "
            "rows: some query's votes are too divided."
        )

    def _sentences(self, result: AuditResult, lone: HeldOutError, fails: bool) -> Iterator[str]:
        if self._fewest and not _fails_on_harm(result):
            rows = wording.plural(self._min_rows, "row")
            if self._fewest == 1:
                yield f"No vote is needed: the lone model is proved to need {rows}."
            else:
                yield f"{self._fewest:,} parts are the fewest found whose votes prove {rows}."
        if result.vote:
            yield "The results are for the vote, not the lone model."
            yield self._price(result.held_out_error, lone)
        if fails and 1 < (proved := result.gate[0]) < math.inf:
            yield f"As it is, the model would pass --min_rows={proved}."
        if fails and not (self._fewest or result.shared):
            yield self._why_no_size()

    def added_to(self, result: AuditResult) -> AuditResult:
        """The `result`, with what its vote costs, or what to do about a gate that it fails."""
        if isinstance(result.audited, VoteModel):
            result = dataclasses.replace(result, vote=result.audited.parts)
        # No vote gains a proof for a model in doubt, or defends a goal that is met already.
        can_gain = not (self._plan.model.state.no_proof_because or result.unanswered)
        can_gain = can_gain and not _fails_on_harm(result)
        fails = can_gain and result.at_most != 0 and result.verdict(self._min_rows) != "proved"
        fails = fails and self._plan.settings.min_rows is not None
        if result.unfinished or not (result.vote or self._is_auto or fails):
            return result
        try:
            lone = self._error(1) if result.vote else result.held_out_error
            sizes = list(self._curve(result, lone))
        except KeyboardInterrupt:
            return dataclasses.replace(result, unfinished=True)
        values = {"fewest_parts": self._fewest, "lone_held_out_error": lone.model, "sizes": sizes}
        if words := " ".join(self._sentences(result, lone, fails)):
            result.findings["voting"] = Check(words, values)
        return result
