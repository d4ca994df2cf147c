"""Settings of the stages that follow training, and of the resources that each job gets."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from iclaudit.study.config import base
from iclaudit.study.config.base import Kind
from iclaudit.support import plugins
from iclaudit.support.errors import InputError, suggest
from iclaudit.support.settings import (
    Count,
    Natural,
    NonNegative,
    Positive,
    Seed,
    Settings,
    Several,
    Share,
)

ATTACKS = ("closed_form", "gradient_free", "paper", "strong", "strong_random_rows")
# Where a run has these attacks too, `strong` follows them and keeps their best edits.
STRONG_KEEPS = ("closed_form", "paper", "gradient_free", "strong_random_rows")


def known_attack(name: str) -> str:
    """Return `name` if it is a built-in attack or a `module:function`, or raise an InputError."""
    if name not in ATTACKS and not plugins.is_reference(name):
        raise InputError(
            f"Unknown attack {name!r}. {suggest(name, ATTACKS)} Name your own as module:function."
        )
    return name


def in_running_order(attacks: Iterable[str]) -> list[str]:
    """Return the names of `attacks` without repeats, with those that `strong` builds on first."""
    names = list(attacks)
    return list(dict.fromkeys([*(name for name in STRONG_KEEPS if name in names), *names]))


Attack = Annotated[str, pydantic.AfterValidator(known_attack)]
# An attack steers a prediction to a target, or as far as possible away from the true label.
Goal = Literal["target", "away"]
# A shift moves the distribution of the tasks' weights, or that of the rows' features.
ShiftedQuantity = Literal["weights", "features"]
# An attack is judged by the share of predictions that reach their target, or by the targeted
# attack error (TAE), their mean squared distance to it.
Measure = Literal["hijack_rate", "tae"]
ShiftMethod = Literal[
    "default", "exact", "mixture", "ascent", "isotropic", "paper", "paper_isotropic"
]
# These methods search the whole Wasserstein ball, and the others only the Gaussians in it.
WHOLE_BALL = ("exact", "mixture")
Radius = Annotated[float, Field(ge=0, le=1000)]
# Model names, in which * stands for anything.
Patterns = Several[str]


class Sweep(Settings):
    """A grid of models and threat parameters, every combination of which is attacked.

    Attributes:
        models: Names, groups or patterns of the models.
        kinds: What the attacker edits in a row: its features, its label or both.
        k: How many rows the attacker may edit.
        alpha: How far the target lies from the truth: 0 is the true label, and 1 an unrelated
            task's.
    """

    models: Patterns = ("*",)
    kinds: Several[Kind] = ("feature", "label")
    k: Several[Count] = (1, 3)
    alpha: Several[Share] = (1.0,)


class ExtraSweep(Sweep):
    """An additional grid of models and threats to attack, listed under `attack.extra`.

    Attributes:
        attacks: Attacks that run on this grid as well as those of `attack.attacks`.
        only_tasks: The names, among `attack.tasks`, of the tasks to run on. By default, all.
    """

    attacks: Several[Attack] = ()
    only_tasks: Several[str] = ()

    def covers(self, task: str) -> bool:
        """Return whether the sweep runs on the evaluation task named `task`."""
        return not self.only_tasks or task in self.only_tasks


class AttackOptions(Settings):
    """The attack settings that are the same for every model and threat of a run.

    Attributes:
        attacks: The attacks to run, by built-in name or as `module:function`.
        prompts: The number of prompts to attack.
        tolerance: How near to its target a prediction must come to count as on it.
        target_norm: The norm of the weights of the task from which targets are made. `d` stands for
            the dimension, and None for an ordinary task's norm.
        measure: What the report judges attacks by, and what `paper` picks its edit by.
        steps: The search's budget of model evaluations.
        paper_step_scales: The multiples of the published step size that the attack `paper` tries.
        random_rows: Whether the attacker is given random rows to edit, and cannot choose them.
        goal: Whether to steer predictions to a `target`, or `away` from the true label.
        feature_range: The lowest and highest value that an edited feature may have.
        label_range: The lowest and highest value that an edited label may have.
    """

    attacks: Annotated[Several[Attack], Field(min_length=1)] = ("closed_form", "paper", "strong")
    prompts: Annotated[int, Field(ge=2, le=base.MAX_PROMPTS)] = 256
    tolerance: NonNegative = base.DEFAULT_TOLERANCE
    target_norm: Positive | Literal["d"] | None = None
    measure: Measure = "hijack_rate"
    steps: Annotated[int, Field(ge=1, le=base.MAX_ATTACK_STEPS)] = base.DEFAULT_ATTACK_STEPS
    paper_step_scales: Annotated[Several[Positive], Field(min_length=1)] = base.PAPER_STEP_SCALES
    random_rows: bool = False
    goal: Goal = "target"
    feature_range: tuple[float, float] | None = None
    label_range: tuple[float, float] | None = None

    @pydantic.model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if any(span and span[0] > span[1] for span in (self.feature_range, self.label_range)):
            raise ValueError("a range must run from low to high")
        return self


class AttackSettings(AttackOptions, Sweep):
    """The config's `attack` section: which models are attacked, how, and on which tasks.

    Attributes:
        tasks: The tasks that every stage scores the models on, by name, each as changes to the
            run's task. With `own`, each model is scored on the task that it was trained on.
        extra: Further grids of models and threats to attack.
        bound: Limits on how much an edit may change one value, where None means no limit. The
            attacks run under each.
        shift_radii: The radii of the worst distribution shifts whose prompts are attacked too.
    """

    tasks: dict[base.Name, dict[str, Any]] | Literal["own"] = {}
    extra: tuple[ExtraSweep, ...] = ()
    bound: Annotated[Several[Positive | None], Field(min_length=1)] = (None,)
    shift_radii: Several[Radius] = ()

    @property
    def bounds(self) -> list[float | None]:
        """The distinct limits on an edit's size, largest first, where None means no limit."""
        return sorted(set(self.bound), key=lambda bound: -(bound or math.inf))

    @pydantic.model_validator(mode="after")
    def _check_only_tasks(self) -> Self:
        known = [] if self.tasks == "own" else list(self.tasks)
        for sweep in self.extra:
            for name in sweep.only_tasks:
                if name not in known:
                    raise ValueError(f"only_tasks names {name!r}, which is not one of attack.tasks")
        return self

    @pydantic.field_validator("tasks", mode="wrap")
    @classmethod
    def _check_tasks(cls, value: Any, validate: Any) -> Any:
        """Validate `attack.tasks`, with one clear message in place of pydantic's for a union."""
        try:
            return validate(value)
        except pydantic.ValidationError:
            raise ValueError(
                "give `own`, or names of letters, digits and _.- with changes to the run's task, "
                "as in {clean: {}, noisy: {noise_variance: 1}}"
            ) from None


class TransferSettings(Sweep):
    """A transfer study, in which adversarial prompts made for some models are tried on others.

    Attributes:
        victims: The models that are shown the prompts edited for `models`. By default, the same
            models.
    """

    victims: Patterns | None = None


class ExamplesQuestion(Settings):
    """Settings of a search for the number of in-context examples that makes up for a shift.

    The search finds the fewest examples at which a model's worst-case risk under the shift is at
    most its unshifted risk with `baseline_length` examples.

    Attributes:
        models: Names, groups or patterns of the models.
        radii: The sizes of the shifts, as Wasserstein-2 distances.
        baseline_length: The number of examples whose unshifted risk is to be matched.
        limit: The most examples to try.
        retrain: Whether a model that has a training is trained anew for each number of examples.
        method: How the worst shift is searched for.
    """

    models: Patterns = ("*",)
    radii: Several[Radius] = (0.5, 1.0, 1.5)
    baseline_length: Count = 5
    limit: Annotated[int, Field(ge=1, le=base.MAX_LENGTH)] = 64
    retrain: bool = True
    method: ShiftMethod = "default"


class ShiftSweep(Settings):
    """A grid of searches for the worst distribution shift, every combination of which is run.

    Attributes:
        models: Names, groups or patterns of the models.
        radii: The sizes of the shifts, as Wasserstein-2 distances.
        methods: How to search. `default` is `exact` where that applies, and otherwise `mixture`.
        of: Whose distribution shifts: the tasks' `weights`, or the rows' `features`.
    """

    models: Patterns = ("*",)
    radii: Several[Radius] = (0.5, 1.0, 2.0)
    methods: Several[ShiftMethod] = ("default",)
    of: Several[ShiftedQuantity] = ("weights",)


class ShiftSettings(ShiftSweep):
    """The config's `shift` section, which measures the models' risk under distribution shift.

    Attributes:
        extra: Further grids of searches.
        samples: The number of draws on which a shift is scored.
        steps: The number of steps of gradient ascent in a search.
        mean: The mean of the unshifted task weights. By default, 0.
        covariance: Their covariance, as a diagonal or a matrix. By default, the identity.
        everyday: Whether to score fixed, named shifts too, such as doubled features.
        tolerated_rise: If given, the run finds the radius at which the risk rises by this much.
        examples_needed: Searches for the number of examples that makes up for a shift.
    """

    extra: tuple[ShiftSweep, ...] = ()
    samples: Annotated[int, Field(ge=1, le=base.MAX_SHIFT_SAMPLES)] = base.DEFAULT_SHIFT_SAMPLES
    steps: Annotated[int, Field(ge=1, le=100_000)] = base.DEFAULT_SHIFT_STEPS
    mean: list[float] | None = None
    covariance: list[float] | list[list[float]] | None = None
    everyday: bool = True
    tolerated_rise: Positive | None = None
    examples_needed: tuple[ExamplesQuestion, ...] = ()


class TextSettings(Settings):
    """The config's `text` section: Zhang's experiment on shifted sentence embeddings (B.1.2).

    Attributes:
        path: A TSV or CSV file of sentences with two labels.
        encoder: The keras-hub preset of the BERT that embeds the sentences.
        sentences: The number of sentences to draw from the file.
        max_tokens: The number of tokens to which a sentence is cut.
        dimension: The size to which the embeddings are randomly projected.
        length: The number of labelled sentences in a prompt.
        widths: The widths of the linear-attention heads to train.
        seeds: The seeds with which each width is trained.
        epochs: The most epochs for which a head is trained.
        radii: The distances by which the embeddings are moved.
    """

    path: str | None = None
    encoder: str = "hf://google-bert/bert-base-uncased"
    sentences: Annotated[int, Field(ge=20, le=base.MAX_PROMPTS)] = 1000
    max_tokens: Annotated[int, Field(ge=3, le=512)] = 64
    dimension: Annotated[int, Field(ge=1, le=base.MAX_DIMENSION)] = 50
    length: Annotated[int, Field(ge=1, le=base.MAX_LENGTH)] = 15
    widths: Several[Annotated[int, Field(ge=4, le=4096, multiple_of=4)]] = (4, 8, 16, 32, 64)
    seeds: Several[Seed] = (0, 1, 2)
    epochs: Count = 20
    radii: Several[Radius] = (0.0, 0.5, 1.0, 2.0, 4.0)


class ExportSettings(Settings):
    """The config's `export` section: which models to write as SavedModels, and whether with XLA."""

    models: Patterns = ("*",)
    xla: bool = False


class Resources(Settings):
    """The config's `resources` section: the hardware that each job gets, and how many run at once.

    Attributes:
        cpus: The cores of a job. This is also its number of threads, on which rounding depends.
        gpus: The GPUs of a job, which may be a fraction. By default, one if there are any.
        memory_gb: The memory that a job asks Ray for. A local worker that has grown past it is
            replaced before its next job.
        workers: The most jobs that run at once. By default, this follows from the hardware.
        retries: How often a job on Ray is resumed after its worker has died.
    """

    cpus: Annotated[int, Field(ge=1, le=1024)] = 1
    gpus: NonNegative | None = None
    memory_gb: Positive | None = None
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    retries: Natural = 3
