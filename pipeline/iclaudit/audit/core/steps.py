"""Searches and proofs, and the one loop that asks them."""

import abc
from collections.abc import Iterator, Sequence

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.threat import Threat


class Step(abc.ABC):
    """Steps are asked in order of `cost`, until the bounds meet. Ours cost from 0 to 6.

    A step is for objectives of one query each, so that objective 3 is query 3, or else for one
    objective that several queries share.
    """

    cost: float = 4
    is_for_shared = False

    def applies(self, question: Question) -> bool:
        """Whether it can work on this `question`'s model and goal."""
        return True

    @abc.abstractmethod
    def run(self, question: Question, name: str) -> None: ...


class Search(Step):
    """Proposes edits, and so gives "at most". It is not believed: each edit is verified."""

    @abc.abstractmethod
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        """Yields one of `question.unsettled()`, with an edit that may meet that objective."""

    def run(self, question: Question, name: str) -> None:
        if self.applies(question):
            for objective, edit in self.search(question):
                question.verify(objective, edit, name)


class Proof(Step):
    """Gives "at least". It is asked only about the very classes in `threats`.

    A subclass of one of those may allow other edits, so it is not covered. A threat may also name
    the proofs that hold for it, in `covered_by`.
    """

    threats: Sequence[type[Threat]] = ()
    counts_sources = False  # Whether its bound also holds for whole sources of rows.

    @abc.abstractmethod
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        """Yields one of `question.unsettled()`, with the rows that it needs; inf if none do."""

    def run(self, question: Question, name: str) -> None:
        kind = type(question.threat)
        covers = kind in self.threats or name in vars(kind).get("covered_by", ())
        covers &= self.counts_sources or question.context.sources is None
        if covers and self.applies(question):
            for objective, at_least in self.prove(question):
                question.accept(objective, at_least, name)


Steps = Sequence[tuple[str, Step]]


def settle(question: Question, steps: Steps) -> None:
    """Narrows the bounds of `question` by these named `steps`."""
    for name, step in sorted(steps, key=lambda named: named[1].cost):
        if not len(question.unsettled()):
            return
        if step.is_for_shared == question.is_shared:
            step.run(question, name)
            # Whatever a step ran the model on may have met some objective.
            for objective, edit in question.trials.proposals():
                question.verify(objective, edit, name)
