"""All that changes while an audit runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class AuditState:
    """The failures, the reasons to withhold a proof, and the caches of one audit."""

    def __init__(self) -> None:
        self.failures: list[str] = []  # The cause of each refit that failed.
        self.unanswered: dict[int, str] = {}  # The cause for each query that has no answer.
        self.no_proof_because: str | None = None
        self.is_nondeterministic = False  # Whether the model has answered one question in two ways.
        self._for_the_audit: dict[Any, Any] = {}
        self._for_the_question: dict[Any, Any] = {}

    def withhold_proofs(self, reason: str) -> None:
        """Takes back every proof of this audit. The first `reason` given is shown."""
        self.no_proof_because = self.no_proof_because or reason

    def begin_question(self) -> None:
        """Forget what was kept for the previous question, since an audit asks several in turn."""
        self._for_the_question.clear()

    def keep(self, make: Callable[[], T]) -> T:
        """What `make()` returned when it was first asked for in this audit."""
        if make not in self._for_the_audit:
            self._for_the_audit[make] = make()
        return self._for_the_audit[make]  # type: ignore[no-any-return]

    def keep_for(self, question: Any, make: Callable[[Any], T]) -> T:
        """What `make(question)` returned when it was first asked for in the present question."""
        if make not in self._for_the_question:
            self._for_the_question[make] = make(question)
        return self._for_the_question[make]  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def on_another_table(self, context: Any) -> Iterator[None]:
        """Meanwhile, what was kept of the audited table gives way to its `for_table(context)`."""
        kept = self._for_the_audit
        own = {make: each for make, each in kept.items() if hasattr(each, "for_table")}
        kept.update({make: each.for_table(context) for make, each in own.items()})
        try:
            yield
        finally:
            kept.update(own)

    def for_one_call(self) -> "AuditState":
        """A new state, with only those things that give a `for_one_call()` of themselves."""
        state = AuditState()
        state._for_the_audit = {
            make: each.for_one_call()
            for make, each in self._for_the_audit.items()
            if hasattr(each, "for_one_call")
        }
        return state

    def __getstate__(self) -> dict[str, Any]:
        """Another process needs only what was learnt of the model."""
        return vars(AuditState()) | {"_for_the_audit": self._for_the_audit}
