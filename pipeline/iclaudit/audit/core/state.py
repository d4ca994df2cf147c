"""The mutable state of a running audit, which is kept apart from the model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class AuditState:
    """The failures, the reasons to withhold a proof, and the caches of one audit.

    A model finds this object in `model.state`, and a search or a proof in `question.state`.

    Attributes:
        failures: The error message of each refit that failed.
        unanswered: By the index of each query that the model could not predict, the cause.
        no_proof_because: Why all of the audit's proofs are withheld, or None if they stand.
        is_nondeterministic: Whether the model has given two different predictions for one input.
    """

    def __init__(self) -> None:
        self.failures: list[str] = []
        self.unanswered: dict[int, str] = {}
        self.no_proof_because: str | None = None
        self.is_nondeterministic = False
        self._for_the_audit: dict[Any, Any] = {}
        self._for_the_question: dict[Any, Any] = {}

    def withhold_proofs(self, reason: str) -> None:
        """Withhold every proof of this audit. The user is shown the first `reason` given."""
        if not self.no_proof_because:
            self.no_proof_because = reason

    def begin_question(self) -> None:
        """Clear what was cached for the previous question, since an audit asks several in turn."""
        self._for_the_question.clear()

    def keep(self, make: Callable[[], T]) -> T:
        """Return the result of `make()`, which is computed once and cached for the whole audit.

        Args:
            make: Builds the object, and is also its cache key. So pass the same class or function
                each time, and not a new lambda.
        """
        if make not in self._for_the_audit:
            self._for_the_audit[make] = make()
        return self._for_the_audit[make]  # type: ignore[no-any-return]

    def keep_for(self, question: Any, make: Callable[[Any], T]) -> T:
        """Return the result of `make(question)`, which is cached until the next question begins.

        Args:
            question: The question that the audit is working on.
            make: Builds the object, and is also its cache key, as in `keep`.
        """
        if make not in self._for_the_question:
            self._for_the_question[make] = make(question)
        return self._for_the_question[make]  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def on_another_table(self, context: Any) -> Iterator[None]:
        """Swap out the caches that depend on the audited table, for the length of a `with` block.

        Each cached object that has a `for_table` method is replaced by that method's result.

        Args:
            context: The other table's rows, which are passed to `for_table`.
        """
        cache = self._for_the_audit
        originals = {make: each for make, each in cache.items() if hasattr(each, "for_table")}
        cache.update({make: each.for_table(context) for make, each in originals.items()})
        try:
            yield
        finally:
            cache.update(originals)

    def for_one_call(self) -> "AuditState":
        """Return a fresh state for one call of a deployed model.

        A cached object carries over only if it has a `for_one_call` method, as that method's
        result.
        """
        state = AuditState()
        state._for_the_audit = {
            make: each.for_one_call()
            for make, each in self._for_the_audit.items()
            if hasattr(each, "for_one_call")
        }
        return state

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the audit-wide cache, which holds what was learnt about the model."""
        return vars(AuditState()) | {"_for_the_audit": self._for_the_audit}
