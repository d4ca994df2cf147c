"""What a vote costs in held-out error, and how many parts would pass a gate."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from iclaudit.audit.asking import Asking
from iclaudit.audit.result import AuditResult, Finding, HeldOutError
from iclaudit.config.audit import MAX_PARTS
from iclaudit.core import wording
from iclaudit.core.model import Model
from iclaudit.core.question import Question
from iclaudit.defences.voting import Voting
from iclaudit.proofs import PROOFS, vote
from iclaudit.support.errors import InputError

_SIZES_IN_A_ROW = 12  # After these, each size that is tried is a fifth larger than the last.
_MOST_OVER_THE_LEAST = 8
_DEAREST_PROOF = 2  # Of those that the lone model is given, to show that it needs no vote.
_RUNS_FOR_AN_ERROR = 5
_CURVE = (0.3, 0.6, 1.5)  # Sizes to show beside the chosen one, as multiples of it.


def _count_votes(question: Question) -> None:
    for query in question.unsettled():
        question.accept(query, vote.rows_needed(question, query), "vote")


def _prove_cheaply(question: Question) -> None:
    for name, proof in PROOFS.items():
        if proof.COST <= _DEAREST_PROOF and proof.applies(question):
            for query, at_least in proof.prove(question):
                question.accept(query, at_least, name)


def _proved(asking: Asking, enough: float = 0) -> float:
    """The rows that every open query needs. It stops at the first that needs under `enough`."""
    fewest, any_open = math.inf, False
    for _, question, _ in asking.answers():
        needs = [bounds.at_least for bounds in question.bounds if bounds.at_most]
        fewest, any_open = min([fewest, *needs]), any_open or bool(needs)
        if fewest < enough:
            break
    return fewest if any_open else 0


@dataclasses.dataclass(eq=False)
class Sizing:
    """Votes of `member` of any size, on the rows and the question of `asking`.

    `refits` is how many more it may run.
    """

    member: Model
    asking: Asking
    error_of: Callable[[Model], HeldOutError]
    refits: float = math.inf

    def __post_init__(self) -> None:
        self.errors: dict[int, HeldOutError] = {}
        self.proofs: dict[int, float] = {}
        self.fewest: int | None = None  # The parts that prove the gate; 1 for the lone model.
        self._context = context = self.asking.split.context
        self._whole_proofs: set[int] = set()
        threat, wanted = self.asking.threat(context), self.asking.settings.min_rows or 1
        turned = (wanted - 1) * (1 + threat.changes_features)
        # A pool may have no row for some parts, which then cannot turn.
        self.least = 2 if threat.pool else max(2, 2 * turned + (not context.classes))
        self.most = min(MAX_PARTS, len(context) // 2, _MOST_OVER_THE_LEAST * (2 * turned + 3))

    def model(self, parts: int) -> Model:
        fits_whole = len(self._context) <= (self.member.max_rows or math.inf)
        return self.member if parts == 1 and fits_whole else Voting(self.member, parts)

    def _affords(self, refits: float) -> bool:
        if affordable := refits <= self.refits:
            self.refits -= refits
        return affordable

    def _prove(self, parts: int, enough: float = 0) -> float:
        model = self.model(parts).on(self._context)
        settle = _prove_cheaply if model.name == self.member.name else _count_votes
        asking = dataclasses.replace(self.asking, model=model, settle=settle)
        try:
            proved = _proved(asking, enough)
        except InputError:  # The parts are too small for this model.
            proved = 0
        self.proofs[parts] = 0 if asking.unanswered else proved
        if proved >= enough:
            self._whole_proofs.add(parts)
        return self.proofs[parts]

    def _price(self, parts: int) -> int:
        return parts + 2 * int((self.asking.split.own_rows >= 0).sum())

    def _sizes(self) -> Iterator[int]:
        parts = self.least
        while parts <= self.most:
            yield parts
            step = 1 if parts < self.least + _SIZES_IN_A_ROW else math.ceil(parts / 5)
            parts = min(parts + step, self.most + (parts == self.most))

    def find(self, min_rows: int) -> None:
        if not self._affords(self._price(1)):
            return
        if self._prove(1, min_rows) >= min_rows:
            self.fewest = 1
            return
        failed = self.least - 1
        for size in self._sizes():
            if not self._affords(self._price(size)):
                return
            if self._prove(size, min_rows) >= min_rows:
                skipped = (p for p in range(failed + 1, size) if self._affords(self._price(p)))
                proving = (p for p in skipped if self._prove(p, min_rows) >= min_rows)
                self.fewest = next(proving, size)
                return
            failed = size

    @property
    def best(self) -> int:
        """The fewest parts that prove the gate, or else those that came nearest."""
        return self.fewest or min(self.proofs, key=lambda parts: (-self.proofs[parts], parts))

    def measure(self, parts: int, *, always: bool = False) -> None:
        price = _RUNS_FOR_AN_ERROR * parts + self._price(parts) * (parts not in self._whole_proofs)
        if parts not in self.errors and (self._affords(price) or always):
            self.errors[parts] = self.error_of(self.model(parts).on(self._context))
            if parts not in self._whole_proofs:
                self._prove(parts)

    def note(self, parts: int, result: AuditResult) -> None:
        """Takes the figures for this size from its full audit."""
        self.errors[parts] = result.held_out_error
        self.proofs[parts] = math.inf if result.at_least is None else result.at_least
        self._whole_proofs.add(parts)

    def draw_curve(self, around: int) -> None:
        self.measure(1, always=True)
        self.measure(around, always=True)
        for share in _CURVE:
            if 1 < (parts := int(share * around) | 1) <= self.most:
                self.measure(parts)

    def curve(self) -> list[dict[str, Any]]:
        return [
            {
                "parts": parts,
                "at_least": None if math.isinf(self.proofs[parts]) else int(self.proofs[parts]),
                "held_out_error": self.errors[parts].model,
            }
            for parts in sorted(self.errors)
            if parts in self.proofs
        ]

    def price_in_words(self, parts: int) -> str:
        own, lone = self.errors[parts], self.errors[1]
        if own.model is None or lone.model is None:
            return "Its price in held-out error could not be measured."
        cut = self.model(1) is not self.member
        beside = f"the lone model{f' on {self.member.max_rows} of the rows' if cut else ''}"
        if own.accuracy is not None:
            shares = f"{own.accuracy:.1%}, beside {lone.accuracy:.1%}"
            return f"Its held-out accuracy is {shares} for {beside}."
        change = f" ({own.model / lone.model - 1:+.1%})" if lone.model else ""
        return (
            f"Its held-out RMSE is {own.model:.4g}, beside {lone.model:.4g} for {beside}{change}."
        )


def _no_size(sizing: Sizing, min_rows: int) -> str:
    tried = sorted(set(sizing.proofs) - {1})
    if sizing.least > sizing.most:
        return (
            f"To prove {min_rows:,} rows a vote needs at least {sizing.least:,} parts, and there "
            "are too few rows for those."
        )
    if math.isfinite(sizing.refits) and sizing.most not in tried:
        return (
            f"A vote of {max([sizing.least - 1, *tried]) + 1:,} or more copies of the model may "
            "prove it: --vote=auto looks for the fewest."
        )
    return (
        f"None of the {wording.plural(len(tried), 'vote')} tried, of {tried[0]:,} to "
        f"{tried[-1]:,} parts, proves {min_rows:,} rows by its count: some query's votes are "
        "too divided."
    )


def _sentences(sizing: Sizing, result: AuditResult, min_rows: int | None) -> Iterator[str]:
    parts, chosen = result.vote, sizing.asking.settings.vote == "auto"
    if min_rows and chosen and sizing.fewest == 1:
        yield f"No vote is needed: the lone model is proved to need {min_rows:,} rows."
    elif min_rows and chosen and sizing.fewest:
        yield f"{parts:,} parts are the fewest found whose votes prove {min_rows:,} rows."
    if parts:
        yield f"The results are for the vote, not the lone model. {sizing.price_in_words(parts)}"
        yield (
            f"To deploy it, fit iclaudit.Vote(model, {parts}) on the same features in the same "
            f"order ({wording.listing(result.features, 30)}), or take `fitted()` from the result "
            "of `audit_table`."
        )
    if min_rows is None or result.verdict(min_rows) == "proved":
        return
    if (result.at_least or 0) > 1:
        yield f"As it is, the model would pass --min_rows={result.at_least}."
    if sizing.fewest and sizing.fewest > 1 and not chosen:
        yield (
            f"A vote of {sizing.fewest:,} copies of {sizing.member.name}, each fitted on its own "
            f"part of the rows, would pass --min_rows={min_rows} with a proof: add "
            f"--vote={sizing.fewest}. {sizing.price_in_words(sizing.fewest)}"
        )
    elif sizing.fewest == 1 and not chosen:
        yield f"The lone model would pass --min_rows={min_rows}."
    elif not sizing.fewest:
        yield _no_size(sizing, min_rows)


def voting_finding(sizing: Sizing, result: AuditResult, min_rows: int | None) -> Finding:
    """For the audit of a vote, or of a model that has not passed its gate."""
    if result.vote or len(result.context_rows) == len(sizing.asking.split.context):
        sizing.note(result.vote or 1, result)
    audited = dict(sizing.proofs)
    if min_rows and sizing.asking.settings.vote != "auto" and result.verdict(min_rows) != "proved":
        sizing.find(min_rows)
        sizing.proofs |= audited
    if sizing.fewest and sizing.fewest > 1:
        sizing.draw_curve(sizing.fewest)
    elif result.vote and sizing.asking.settings.vote == "auto":
        sizing.draw_curve(result.vote)
    if result.vote and 1 not in sizing.errors:
        sizing.errors[1] = sizing.error_of(sizing.model(1).on(sizing.asking.split.context))
    lone = sizing.errors.get(1)
    values = {
        "fewest_parts": sizing.fewest,
        "lone_held_out_error": lone and lone.model,
        "sizes": sizing.curve(),
    }
    return Finding(" ".join(_sentences(sizing, result, min_rows)), values)
