"""Settings for training one model."""

from typing import Annotated, Literal

from pydantic import Field

from iclaudit.study.config.components import AdversarySettings
from iclaudit.support.settings import Count, Natural, NonNegative, Positive, Settings, Share


class Curriculum(Settings):
    """A size that begins at `start` and grows by `increment` after each `every` steps."""

    start: Count
    increment: Count = 1
    every: Count


class TrainingSettings(Settings):
    steps: Count = 3000
    batch_size: Annotated[int, Field(ge=1, le=65536)] = 32
    optimizer: Literal["muon", "adam"] = "muon"
    learning_rate: Positive = 5e-3
    muon_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95
    warmup_steps: Natural = 100
    decay_share: Share = 0.4
    weight_decay: NonNegative = 0.0
    clip_norm: Positive | None = 5.0
    late_emphasis: NonNegative = 0.0
    dimension_curriculum: Curriculum | None = None
    length_curriculum: Curriculum | None = None
    task_pool: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    adversary: AdversarySettings | None = None
    shift_radius: Positive | None = None
    checkpoint_every: Count = 500
