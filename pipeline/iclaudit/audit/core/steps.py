"""The base classes of searches and proofs, and the loop that runs them on a question."""

import abc
from collections.abc import Iterator, Sequence

from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.threat import Threat


class Step(abc.ABC):
    """A search or a proof: one way to narrow the bounds on the poisoned rows that are needed.

    Attributes:
        cost: The step's rank in the running order. Cheaper steps run first, and later ones are
            skipped once the bounds meet. The built-in steps range from 0 to 6.
        is_for_shared: Whether the step works on one objective that several queries share.
            Otherwise it works on one objective for each query, so that objective 3 is query 3.
    """

    cost: float = 4
    is_for_shared = False

    def applies(self, question: Question) -> bool:
        """Return whether this step can work on the `question`'s model, threat and goal."""
        return True

    @abc.abstractmethod
    def run(self, question: Question, name: str) -> None:
        """Tighten the `question`'s bounds if this step applies, and credit them to its `name`."""


class Search(Step):
    """A poisoning attack, which proposes edits and so gives the upper bound ("at most").

    A subclass defines `search`, and may define `applies`. A search need not be right: each edit
    that it proposes is checked against the threat and run on the model before it counts.

    To try edits out, call `question.trials.run`, and stop when `question.trials.left` reaches 0.
    An edit that succeeds there is verified after the search, even if it is never yielded.

    Attributes:
        cost: The search's rank in the running order, cheapest first. Built-in ones are 0 to 6.
        is_for_shared: Whether it looks for one edit against many queries, in place of an edit for
            each query.

    Example:
        class DropFirstRow(Search):
            def applies(self, question):
                return question.threat.drops

            def search(self, question):
                for objective in question.unsettled():
                    yield objective, Edit.dropping(question.context, np.array([0]))

        iclaudit.audit.register("drop_first_row", DropFirstRow)
    """

    @abc.abstractmethod
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        """Propose edits that may meet the `question`'s objectives.

        Yields:
            An objective's index from `question.unsettled()`, and an edit for it. An objective may
            get any number of edits, and each is verified before the search resumes.
        """

    @override
    def run(self, question: Question, name: str) -> None:
        if self.applies(question):
            for objective, edit in self.search(question):
                question.verify(objective, edit, name)


class Proof(Step):
    """A certificate against poisoning, which gives the lower bound ("at least").

    A subclass sets `threats` and defines `prove`, and may define `applies`. Its bounds are trusted,
    so it must count every rounding error in the attacker's favour. Test it against brute force.

    Attributes:
        threats: The threat classes for which the proof holds. Their subclasses are not covered,
            since those may allow other edits. A threat may also name the proof in `covered_by`.
        counts_sources: Whether the bound also holds when it counts whole sources of rows. If not,
            the proof is skipped for a context with sources.
        cost: The proof's rank in the running order, cheapest first. Built-in ones are 0 to 6.
        is_for_shared: Whether it bounds one edit against many queries, in place of an edit for
            each query.
    """

    threats: Sequence[type[Threat]] = ()
    counts_sources = False

    @abc.abstractmethod
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        """Certify lower bounds on the rows that the `question`'s objectives need.

        Yields:
            An objective's index from `question.unsettled()`, and a number k such that no legal
            edit of fewer than k rows meets it. Infinity says that no legal edit does at all.
        """

    @override
    def run(self, question: Question, name: str) -> None:
        kind = type(question.threat)
        # `vars` skips an inherited `covered_by`, which was a promise about the parent's edits.
        covers_threat = kind in self.threats or name in vars(kind).get("covered_by", ())
        covers_sources = self.counts_sources or question.context.sources is None
        if covers_threat and covers_sources and self.applies(question):
            for objective, at_least in self.prove(question):
                question.accept(objective, at_least, name)


Steps = Sequence[tuple[str, Step]]
"""Searches and proofs, each with its registered name."""


def settle(question: Question, steps: Steps) -> None:
    """Run the `steps` on a `question`, cheapest first, until none of its bounds can improve."""
    for name, step in sorted(steps, key=lambda named: named[1].cost):
        if not len(question.unsettled()):
            return
        if step.is_for_shared == question.is_shared:
            step.run(question, name)
            # Any edit on which the step ran the model may have met some objective.
            for objective, edit in question.trials.proposals():
                question.verify(objective, edit, name)
