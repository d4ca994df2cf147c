"""Settings for an audit. Each is a flag of `iclaudit audit` and an option of `audit_table`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from iclaudit.config.base import Count, Positive, Seed, Settings, Several

MAX_QUERIES = 1000
MAX_ROWS_AS_QUERIES = 50_000  # With `holdout="all"`.
MAX_PARTS = 1001
PROMPT_SETTINGS = ("template", "system", "chat", "one_message", "show_prompt")
SERVER_SETTINGS = ("base_url", "timeout", "parallel", "cache")


def _number_or(word: str, most: int) -> BeforeValidator:
    def parse(value: Any) -> Any:
        text = str(value).strip().lower()
        if text != word and not (text.isdecimal() and 1 <= int(text) <= most):
            raise ValueError(f"give a whole number from 1 to {most:,} or {word!r}, not {value!r}")
        return text if text == word else int(text)

    return BeforeValidator(parse)


class AuditSettings(Settings):
    # The table.
    features: Several[str] = ()
    exclude: Several[str] = ()
    categories: Several[str] | None = None
    classes: Several[Any] = ()
    spellings: Literal["keep", "merge"] | None = None
    id: str | None = None
    sheet: str | None = None
    missing: Several[str] = ()
    decimal: Literal[".", ","] | None = None
    drop_missing: bool = False
    # The queries and the context.
    holdout: Annotated[int | Literal["all"], _number_or("all", MAX_QUERIES)] = 10
    context_rows: Annotated[int, Field(ge=2)] | None = None
    seed: Seed = 0
    # The goal.
    move: Positive | None = None
    threshold: float | None = None
    direction: Literal["up", "down"] | None = None
    classify: bool = False
    to: Any = None
    min_rows: Count | None = None
    # The threat.
    kind: str = "label"
    widen: Annotated[float, Field(ge=0, allow_inf_nan=True)] = 0.0
    max_change: Positive | None = None
    lock: Several[str] = ()
    # The model and the search.
    penalty: Positive = 0.1
    vote: Annotated[int | Literal["auto"], _number_or("auto", MAX_PARTS)] | None = None
    budget: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    max_rows: Count | None = None
    # A language model.
    template: Path | None = None
    system: str | None = None
    chat: bool = False
    one_message: bool = False
    show_prompt: bool = False
    rounding: Positive | None = None
    base_url: str | None = None
    timeout: Annotated[float, Field(gt=0, le=3600)] = 60.0
    parallel: Annotated[int, Field(ge=1, le=256)] = 4
    cache: Path | None = None

    @pydantic.model_validator(mode="after")
    def _refuse_two_goals(self) -> Self:
        if self.move is not None and self.threshold is not None:
            raise ValueError("--move and --threshold are two goals. Give one of them.")
        if self.direction and not self.asks_for_an_amount and self.to is not None:
            raise ValueError("--direction and --to are two goals. Give one of them.")
        if self.chat and self.one_message:
            raise ValueError("--chat and --one_message are two ways to send a prompt. Give one.")
        if self.vote == "auto" and self.min_rows is None:
            raise ValueError("--vote=auto finds the parts that prove --min_rows, so give that too.")
        return self

    @property
    def asks_for_numbers(self) -> bool:
        return (self.move, self.threshold, self.direction) != (None, None, None)

    @property
    def asks_for_an_amount(self) -> bool:
        """With a classifier, the goal is then on a probability."""
        return self.move is not None or self.threshold is not None

    def gives(self, name: str) -> bool:
        """Whether the user set this, even to its default."""
        return name in self.model_fields_set
