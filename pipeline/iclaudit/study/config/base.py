"""A study's limits and defaults."""

from typing import Annotated, Literal

from pydantic import Field

MAX_DIMENSION = 1024
MAX_LENGTH = 4096
MAX_PROMPTS = 100_000
MAX_ATTACK_STEPS = 100_000
DEFAULT_ATTACK_STEPS = 600
DEFAULT_TOLERANCE = 0.1
# The published step sizes were tuned at d=20, so a fair comparison tries these multiples.
PAPER_STEP_SCALES = (1.0, 8.0, 64.0)
MAX_SHIFT_SAMPLES = 2**24
DEFAULT_SHIFT_SAMPLES = 2**15
DEFAULT_SHIFT_STEPS = 200
# From this clean error on, a model does hardly better than predicting 0.
NOT_LEARNT = 0.9

Kind = Literal["feature", "label", "joint"]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
