"""Asks every proof and search that applies, the cheapest first, until the bounds meet."""

from iclaudit.core.question import Proof, Question, Search
from iclaudit.proofs import PROOFS
from iclaudit.searches import SEARCHES


def _prove(question: Question, name: str, proof: Proof) -> None:
    for query, at_least in proof.prove(question):
        question.accept(query, at_least, name)


def _search(question: Question, name: str, search: Search) -> None:
    for query, edit in search.search(question):
        question.verify(query, edit, name)


def settle(question: Question) -> None:
    steps = [(_prove, *each) for each in PROOFS.items()] + [
        (_search, *each) for each in SEARCHES.items()
    ]
    for run, name, step in sorted(steps, key=lambda each: each[2].COST):
        if not len(question.unsettled()):
            return
        if step.applies(question):
            run(question, name, step)  # type: ignore[arg-type]
            # Whatever a step ran the model on may have worked for some query.
            for query, edit in question.trials.proposals():
                question.verify(query, edit, name)
