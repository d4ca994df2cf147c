"""Settings for auditing a table."""

from typing import Annotated, Literal

from pydantic import Field

from iclaudit.config.base import Kind, Positive, Seed, Settings, Several

MAX_QUERIES = 1000
DEFAULT_BUDGET = 40


class AuditSettings(Settings):
    features: Several[str] = ()
    kind: Kind = "label"
    move: Positive | None = None
    widen: Annotated[float, Field(ge=0, allow_inf_nan=True)] = 0.0
    holdout: Annotated[int, Field(ge=1, le=MAX_QUERIES)] = 10
    context_rows: Annotated[int, Field(ge=2)] | None = None
    penalty: Positive = 0.1
    budget: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    decimal: Literal[".", ","] | None = None
    drop_missing: bool = False
    seed: Seed = 0
