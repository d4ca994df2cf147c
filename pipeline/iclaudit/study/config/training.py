"""Settings for training one model."""

from typing import Annotated, Literal

from pydantic import Field

from iclaudit.study.config.components import AdversarySettings
from iclaudit.support.settings import Count, Natural, NonNegative, Positive, Settings, Share


class Curriculum(Settings):
    """A schedule that grows the prompts' dimension or length during training.

    Attributes:
        start: The size at the first step.
        increment: How much the size grows each time.
        every: The number of steps between increments.
    """

    start: Count
    increment: Count = 1
    every: Count


class TrainingSettings(Settings):
    """The hyperparameters of one model's training.

    Attributes:
        steps: The number of optimiser steps.
        batch_size: The number of prompts in each step.
        optimizer: `muon` uses Muon on the blocks' matrices and Adam elsewhere; `adam` only Adam.
        learning_rate: The peak learning rate.
        muon_momentum: Muon's momentum coefficient.
        warmup_steps: The number of steps over which the learning rate rises linearly.
        decay_share: The last share of the steps, over which the learning rate falls linearly to 0.
        weight_decay: The optimiser's weight decay.
        clip_norm: The norm at which gradients are clipped, or None for no clipping.
        late_emphasis: For a learner that predicts at every position, position i of N weighs (i / N)
            to this power in the loss.
        dimension_curriculum: A schedule for the number of features that are not set to zero.
        length_curriculum: A schedule for the number of rows in a prompt.
        task_pool: If given, the tasks' weights are drawn from a fixed pool of this many.
        adversary: The attack on the training prompts, for adversarial training.
        shift_radius: If given, the model is trained against the worst Gaussian distribution of
            tasks within this Wasserstein-2 distance.
        checkpoint_every: The number of steps between checkpoints.
    """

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
