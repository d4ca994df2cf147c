"""Chooses the size of a voting ensemble for `--vote`, and advises on a gate that has failed."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from iclaudit.audit.core.steps import Proof, Steps
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.ensemble.proof import VoteCount, moves_between_parts
from iclaudit.audit.settings import MAX_PARTS
from iclaudit.audit.workflow.held_out import held_out_error, labelled_rows_outside
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.audit.workflow.result import AuditResult, Check, HeldOutError
from iclaudit.audit.workflow.runner import solve_blocks
from iclaudit.support import wording
from iclaudit.support.errors import InputError

# After this many consecutive sizes, each size that is tried is a fifth larger than the last.
_CONSECUTIVE_SIZES = 12
# The largest size that is tried is about this multiple of the smallest that could work.
_MAX_SIZE_FACTOR = 8
# Only proofs up to this cost are tried on the single model, to show that it needs no vote.
_MAX_PROOF_COST = 2
# Sizes that are these multiples of the chosen one are measured too, for comparison.
_COMPARED_SIZE_FACTORS = (0.3, 0.6, 1.5)
# A vote's error must be below this share of a constant guess's, which leaves room for chance.
_BETTER_THAN_GUESSING = 0.99
# Larger votes learn still less, so the search ends after this many that do not beat a guess.
_MAX_USELESS_SIZES = 3


def _fails_on_harm(result: AuditResult) -> bool:
    """Return whether the gate fails because too many predictions are wrong without any attack.

    No proof and no lower `min_rows` would mend that.
    """
    return result.is_inaccurate or len(result.turned_wrong) > result.allowed_to_fall_short


class VoteAdvisor:
    """A helper that picks the size of the voting ensemble to audit, and reports what it costs.

    A vote fits one copy of the model to each part of the rows. More parts can certify more poisoned
    rows, but each copy learns from fewer. A size of 1 stands for the single model, without a vote.

    Args:
        plan: The plan with the model as the user gave it.
        steps: All the proofs and searches, with their names.
    """

    def __init__(self, plan: AuditPlan, steps: Steps) -> None:
        self._plan = plan
        self._min_rows = plan.settings.min_rows or 1
        self._is_auto = plan.settings.vote == "auto"
        self._member = plan.model.member if isinstance(plan.model, VoteModel) else plan.model
        self._cheap_proofs = [
            (name, step)
            for name, step in steps
            if isinstance(step, Proof) and step.cost <= _MAX_PROOF_COST
        ]
        self._proved_by_size: dict[int, float] = {}
        self._error_by_size: dict[int, HeldOutError] = {}
        self._useless_sizes: list[int] = []  # These pass the gate, but only by not learning.
        self._fewest_parts: int | None = None

    def plan_to_audit(self) -> AuditPlan:
        """Return the plan with its model wrapped in the vote that --vote asks for, if any.

        With --vote=auto, this searches for the fewest parts that pass the gate.

        Raises:
            InputError: If --vote asks for another size than the user's own `Vote` has.
        """
        model, parts = self._plan.model, self._plan.settings.vote
        if isinstance(model, VoteModel) and parts not in (None, model.parts):
            raise InputError(
                f"The model is a vote of {model.parts} parts already. Leave out --vote."
            )
        if parts == "auto":
            self._fewest_parts = self._find_fewest_parts()
            return self._plan_for(self._fewest_parts or self._best_failed_size())
        return self._plan.with_model(self._vote_of(parts)) if parts else self._plan

    def _vote_of(self, parts: int) -> VoteModel:
        model = self._plan.model
        in_context = isinstance(model, VoteModel) and model.in_context
        return VoteModel(self._member, parts, in_context=in_context)

    def plan_to_estimate(self) -> AuditPlan:
        """Return the plan whose cost a dry run estimates.

        The search of --vote=auto is too costly for a dry run, so the smallest vote that could pass
        stands in for its outcome.
        """
        return self._plan_for(self._size_range()[0]) if self._is_auto else self.plan_to_audit()

    def _plan_for(self, parts: int) -> AuditPlan:
        """Return the plan for a vote of this many `parts`, or for 1 that of the single model.

        One part stays a vote if the single model cannot hold all the rows, or cannot count sources.
        """
        plan = self._plan.with_model(self._vote_of(parts))
        fits_whole = len(plan.split.context) <= (self._member.traits.max_rows or math.inf)
        can_be_alone = fits_whole and (
            self._member.traits.takes_sources or not plan.settings.source
        )
        return plan.with_model(self._member) if parts == 1 and can_be_alone else plan

    def _proved_rows(self, parts: int, required: float = 0) -> float:
        """Return the certified lower bound on poisoned rows for a vote, by cheap proofs alone.

        Args:
            parts: The size of the vote.
            required: The work stops early once too many queries have a bound below this.

        Returns:
            The bound of the weakest query that --allow does not excuse, or 0 if the model fails.
        """
        plan = self._plan_for(parts)
        steps = [("vote", VoteCount())] if isinstance(plan.model, VoteModel) else self._cheap_proofs
        allow, lower_bounds = plan.settings.allow, list[float]()
        try:
            for _, question in solve_blocks(plan, steps):
                bounds = (objective.bounds for objective in question.objectives)
                lower_bounds += [each.at_least for each in bounds if each.at_most]
                if sum(each < required for each in lower_bounds) > allow * plan.split.query_count:
                    break
        except InputError:  # The parts are too small for this model.
            lower_bounds.clear()
        if plan.model.state.unanswered or not lower_bounds:
            return 0
        return sorted(lower_bounds)[math.floor(allow * len(lower_bounds) + 1e-9)]

    def _size_range(self) -> tuple[int, int]:
        """Return the fewest parts that could certify --min_rows, and the most that are tried.

        An edit of min_rows - 1 rows corrupts t parts: one for each row, or two if a row can move
        between parts. A median withstands that only with 2t + 1 parts. A majority of classes may do
        with 2t, by winning the tie.
        """
        threat = self._plan_for(2).threat
        parts_per_row = 2 if moves_between_parts(threat) else 1
        corrupted = (self._min_rows - 1) * parts_per_row
        if threat.pool:  # A pool may have no row for some parts, which then cannot be corrupted.
            least = 2
        elif threat.context.classes:
            least = max(2, 2 * corrupted)
        else:
            least = max(2, 2 * corrupted + 1)
        most = min(MAX_PARTS, len(threat.context) // 2, _MAX_SIZE_FACTOR * (2 * corrupted + 3))
        return least, most

    def _passes(self, parts: int) -> bool:
        """Return whether a vote of this many `parts` certifies --min_rows, and beats a guess."""
        self._proved_by_size[parts] = self._proved_rows(parts, self._min_rows)
        if self._proved_by_size[parts] < self._min_rows:
            return False
        if not self._beats_guessing(parts):
            self._useless_sizes.append(parts)
        return parts not in self._useless_sizes

    def _beats_guessing(self, parts: int) -> bool:
        """Return whether a vote of this many `parts` predicts better than a constant guess.

        Very small parts may learn nothing, which makes the vote robust and useless.
        """
        if parts == 1:
            return True
        error = self._held_out_error(parts)
        if error.model is None or error.mean is None:
            return False
        return error.model < _BETTER_THAN_GUESSING * error.mean

    def _best_failed_size(self) -> int:
        """Return the size of vote that certified most rows and beats a guess, when none passed."""
        failed = [parts for parts in self._proved_by_size if parts not in self._useless_sizes]
        ranked = sorted(failed, key=lambda parts: (-self._proved_by_size[parts], parts))
        return next(filter(self._beats_guessing, ranked[:_MAX_USELESS_SIZES]), 1)

    def _find_fewest_parts(self) -> int | None:
        """Return the fewest parts found for which an ensemble certifies --min_rows, or None."""
        if self._passes(1):
            return 1
        least, most = self._size_range()
        failed = least - 1
        while failed < most and len(self._useless_sizes) < _MAX_USELESS_SIZES:
            step = 1 if failed < least + _CONSECUTIVE_SIZES else math.ceil(failed / 5)
            parts = min(failed + step, most)
            if self._passes(parts):
                return next(filter(self._passes, range(failed + 1, parts)), parts)
            failed = parts
        return None

    def _held_out_error(self, parts: int) -> HeldOutError:
        if parts not in self._error_by_size:
            plan = self._plan_for(parts)
            self._error_by_size[parts] = held_out_error(plan, labelled_rows_outside(plan, []))
        return self._error_by_size[parts]

    def _trade_off(self, result: AuditResult, lone: HeldOutError) -> Iterator[dict[str, Any]]:
        """Yield the certified rows and the held-out error of the audited vote and of other sizes.

        Other sizes are measured only if --vote=auto chose the audited one.

        Args:
            result: The finished audit.
            lone: The held-out error of the single model.
        """
        audited = result.vote or 1
        sizes = {audited}
        if self._is_auto and result.vote:
            odd_sizes = (int(factor * audited) | 1 for factor in _COMPARED_SIZE_FACTORS)
            sizes |= {1, *(parts for parts in odd_sizes if parts <= self._size_range()[1])}
        for parts in sorted(sizes):
            if parts == audited:
                proved, error = result.gate[0], result.held_out_error
            else:
                proved = self._proved_rows(parts)
                error = lone if parts == 1 else self._held_out_error(parts)
            at_least = None if math.isinf(proved) else int(proved)
            yield {"parts": parts, "at_least": at_least, "held_out_error": error.model}

    def _describe_cost(self, vote: HeldOutError, lone: HeldOutError) -> str:
        """Return a sentence that compares a `vote`'s held-out error with the `lone` model's."""
        if vote.model is None or lone.model is None:
            return "The vote's cost in held-out error could not be measured."
        baseline = "the model without a vote"
        if self._member.traits.max_rows and self._plan_for(1).model is not self._member:
            baseline += f", on {self._member.traits.max_rows} of the rows"
        if vote.accuracy is not None:
            return (
                f"Its held-out accuracy is {vote.accuracy:.1%}, compared with {lone.accuracy:.1%} "
                f"for {baseline}."
            )
        change = f" ({vote.model / lone.model - 1:+.1%})" if lone.model else ""
        return (
            f"Its held-out RMSE is {vote.model:.4g}, compared with {lone.model:.4g} for "
            f"{baseline}{change}."
        )

    def _explain_no_passing_size(self) -> str:
        """Return a sentence on why no vote passes the gate, or else on how to look for one."""
        least, most = self._size_range()
        if least > most:
            return (
                f"To pass --min_rows={self._min_rows}, a vote needs at least {least:,} parts, and "
                "the table has too few rows for that many."
            )
        if not self._is_auto:
            return "--vote=auto looks for the fewest copies of the model whose vote would pass."
        if self._useless_sizes:
            return (
                f"A vote of {min(self._useless_sizes):,} parts would pass "
                f"--min_rows={self._min_rows}, but it predicts no better than a constant guess, so "
                "it was not chosen."
            )
        return (
            f"No vote of up to {most:,} parts was found to pass --min_rows={self._min_rows}, since "
            "the parts disagree too much on some query."
        )

    def _advice(self, result: AuditResult, lone: HeldOutError, may_improve: bool) -> Iterator[str]:
        """Yield the sentences on the vote that was audited, and on how a failed gate could pass.

        Args:
            result: The finished audit.
            lone: The held-out error of the single model.
            may_improve: Whether the gate failed in a way that a vote might mend.
        """
        if self._fewest_parts and not _fails_on_harm(result):
            rows = wording.plural(self._min_rows, "row")
            if self._fewest_parts == 1:
                yield f"No vote is needed: even without one, an attacker provably needs {rows}."
            else:
                yield (
                    f"{self._fewest_parts:,} parts are the fewest found whose vote provably takes "
                    f"{rows} to change."
                )
        if result.vote:
            yield "The results are for the vote, and not for a single copy of the model."
            yield self._describe_cost(result.held_out_error, lone)
        if not may_improve:
            return
        proved = result.gate[0]
        if 1 < proved < math.inf:
            yield f"As it is, the model would pass --min_rows={proved}."
        if not (self._fewest_parts or result.shared):
            yield self._explain_no_passing_size()

    def _may_improve(self, result: AuditResult) -> bool:
        """Return whether the `result` fails its gate in a way that a vote might mend."""
        if self._plan.settings.min_rows is None:
            return False
        # No vote gains a proof for a model in doubt, or defends a goal that is met already.
        is_in_doubt = self._plan.model.state.no_proof_because or result.unanswered
        if is_in_doubt or _fails_on_harm(result) or result.at_most == 0:
            return False
        return result.verdict(self._min_rows) != "proved"

    def with_advice(self, result: AuditResult) -> AuditResult:
        """Return the `result` with what its vote costs in accuracy, and how a failed gate may pass.

        Both go in `result.findings["voting"]`.
        """
        if isinstance(result.audited, VoteModel):
            result = dataclasses.replace(result, vote=result.audited.parts)
        may_improve = self._may_improve(result)
        if result.unfinished or not (result.vote or self._is_auto or may_improve):
            return result
        try:
            lone = self._held_out_error(1) if result.vote else result.held_out_error
            sizes = list(self._trade_off(result, lone))
        except KeyboardInterrupt:
            return dataclasses.replace(result, unfinished=True)
        values = {
            "fewest_parts": self._fewest_parts,
            "lone_held_out_error": lone.model,
            "sizes": sizes,
        }
        if words := " ".join(self._advice(result, lone, may_improve)):
            result.findings["voting"] = Check(words, values)
        return result
