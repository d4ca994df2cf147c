"""The state of a hill climb, and the loop in which the climbs of several queries take turns."""

import collections
import contextlib
import math
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question

Candidate = TypeVar("Candidate")
Reply = TypeVar("Reply")


class HillClimb(Generic[Candidate]):
    """The best candidate of a local search so far, and how long the search has been stuck.

    Attributes:
        current: The candidate with the lowest loss, or None before the first offer.
        loss: That candidate's loss.
        stale_steps: The number of steps since the last one that made progress.
    """

    def __init__(self) -> None:
        self.current: Candidate | None = None
        self.loss = math.inf
        self.stale_steps = 0

    def offer(self, candidate: Candidate, loss: float) -> bool:
        """Move to a `candidate` unless its `loss` is higher, and return whether it was lower.

        An equal loss is accepted, which lets the search cross a plateau.
        """
        is_better = self.current is not None and loss < self.loss
        if loss <= self.loss:
            self.current, self.loss = candidate, loss
        return is_better

    def restart(self, candidate: Candidate | None = None, loss: float = math.inf) -> None:
        """Go on from a `candidate` with this `loss`, however bad, or by default from nothing."""
        self.current, self.loss = candidate, loss

    def count_step(self, *, made_progress: bool) -> None:
        """Count a step of the search, which resets `stale_steps` if it `made_progress`."""
        self.stale_steps = 0 if made_progress else self.stale_steps + 1


def take_turns(
    question: Question,
    climbers: dict[int, Generator[Edit, Reply, None]],
    run: Callable[[dict[int, Edit], list[int]], dict[int, Reply]],
    at_once: int,
) -> None:
    """Advance one search for each query in rotation, until all end or the budget is spent.

    The edits of several queries go to the model as one batch, so that they can be refitted side by
    side.

    Args:
        question: The question whose queries are attacked.
        climbers: By query, a generator that yields edits to try, and is sent the reply to each.
        run: Tries a batch. It gets each edit by its query, and the queries that are waiting their
            turn. It returns the replies by query, and leaves out a query to end its search.
        at_once: The most edits in a batch.
    """
    trials = question.trials
    replies: dict[int, Any] = dict.fromkeys(climbers)
    waiting = collections.deque(climbers)
    while waiting and trials.left > 0:
        edits: dict[int, Edit] = {}
        while waiting and len(edits) < min(at_once, trials.left):
            query = waiting.popleft()
            with contextlib.suppress(StopIteration):
                edit = climbers[query].send(replies[query])
                if question.rows_to_try(query):
                    edits[query] = edit
        if edits:
            new_replies = run(edits, list(waiting))
            replies.update(new_replies)
            waiting.extend(new_replies)
