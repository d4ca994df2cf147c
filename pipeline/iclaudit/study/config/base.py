"""Size limits, default values and basic types that a study's settings share."""

from typing import Annotated, Literal

from pydantic import Field

from iclaudit.support.errors import InputError

MAX_DIMENSION = 1024
MAX_LENGTH = 4096
MAX_PROMPTS = 100_000
MAX_VALUES = 250_000_000  # In one batch of prompts: 1 GB, of which drawing holds a few copies.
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

# What an attack edits in a row: its features, its label or both.
Kind = Literal["feature", "label", "joint"]
# A name that is safe to use as a folder's name.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]


def check_batch_size(count: int, length: int, dimension: int) -> None:
    """Check that a batch of prompts would hold at most `MAX_VALUES` numbers.

    Args:
        count: The number of prompts.
        length: The number of labelled rows in each, without the query.
        dimension: The number of features in a row.

    Raises:
        InputError: If the batch is too large.
    """
    if (values := count * (length + 1) * dimension) > MAX_VALUES:
        raise InputError(
            f"{count:,} prompts of {length:,} rows and {dimension:,} features are {values:,} "
            f"values at once, and the limit is {MAX_VALUES:,}. Use fewer or smaller prompts."
        )
