"""The settings of each kind of job, with the id and version under which its results are cached.

Stored results are found by a hash of the id, the version and the settings. So an id never changes,
and a setting that is added must be listed in `added_later`.
"""

from typing import Any, ClassVar, NamedTuple

from typing_extensions import override

from iclaudit.study.config.base import Kind
from iclaudit.study.config.components import AdversarySettings, LearnerSettings, TaskSettings
from iclaudit.study.config.stages import AttackOptions, Measure, ShiftedQuantity
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.runs.job import Work
from iclaudit.support.settings import Settings

_HERE = __package__


class JobSettings(Settings):
    """The base class of a job's settings, whose JSON form goes into the job's cache key.

    Attributes:
        work: The id, version and function of this kind of job.
        added_later: Fields that were added after runs were first stored. They are left out of the
            key while they have their defaults, so that those runs keep their keys.
    """

    work: ClassVar[Work]
    added_later: ClassVar[tuple[str, ...]] = ()

    @override
    def plain(self) -> dict[str, Any]:
        """Return the settings as JSON values, without `added_later` fields at their defaults."""
        fields = type(self).model_fields
        unused = {name for name in self.added_later if getattr(self, name) == fields[name].default}
        return self.model_dump(mode="json", exclude=unused)


class ModelJobSettings(JobSettings):
    """The settings that every job about one model has.

    Attributes:
        model: The model's name.
        group: The name that it shares with the models that differ only in their seed.
        seed: The seed of its initial weights and its training.
        architecture: Its kind of learner, with the options.
        task: The task that the job trains or scores it on.
    """

    model: str
    group: str
    seed: int
    architecture: LearnerSettings
    task: TaskSettings

    @property
    def identity(self) -> dict[str, Any]:
        """The columns that identify the model in each row of results: its name, group and seed."""
        return {"model": self.model, "group": self.group, "seed": self.seed}


class CodeCheck(JobSettings):
    """Settings of a job that detects whether a user's learner, task or attack has changed.

    Attributes:
        model: The name of the model that uses the code.
        architecture: Its kind of learner, with the options.
        task: The task that the learner is built for.
        seed: The model's seed.
        is_trained: Whether training or a stored model replaces the learner's initial weights.
        scored_on: If given, the job checks this evaluation task and `attacks`, and not the learner.
        adversary: The attack of the model's adversarial training, if any.
        attacks: The user's own attacks, as `module:function`.
    """

    work = Work("iclaudit.stages.check:run", 1, f"{_HERE}.check:run")
    model: str
    architecture: LearnerSettings
    task: TaskSettings
    seed: int
    is_trained: bool
    scored_on: TaskSettings | None = None
    adversary: AdversarySettings | None = None
    attacks: list[str] = []  # noqa: RUF012


class Train(ModelJobSettings):
    """Settings of a job that builds or loads a model, trains it if asked, and scores it.

    Attributes:
        training: How to train the model, or None to use it as it is.
        path: The stored model to start from, if any.
        parent: The name of the run's model to start from, if any.
        prompt_seed: The seed of the evaluation prompts.
    """

    work = Work("iclaudit.stages.train:run", 2, f"{_HERE}.train:run")
    training: TrainingSettings | None
    path: str | None
    parent: str | None
    prompt_seed: int


class Score(ModelJobSettings):
    """Settings of a job that measures a trained model's error on one task, without any attack.

    Attributes:
        prompt_seed: The seed of the evaluation prompts.
        is_own_task: Whether the task is the one that the model was trained on.
    """

    work = Work("iclaudit.stages.train:run_scoring", 1, f"{_HERE}.train:run_scoring")
    prompt_seed: int
    is_own_task: bool


class SweepCell(NamedTuple):
    """One combination of threat parameters in a grid of attacks.

    Attributes:
        kind: What the attacker edits in a row: its features, its label or both.
        k: How many rows the attacker may edit.
        alpha: How far the target lies from the truth, from 0 to 1.
        task_suffix: What tells the cell's label from the same cell's on another task, bound or
            shift.
    """

    kind: Kind
    k: int
    alpha: float
    task_suffix: str

    @property
    def label(self) -> str:
        """The text that stands for the threat in job and file names, such as `label-k1-alpha1`."""
        return f"{self.kind}-k{self.k}-alpha{self.alpha:g}{self.task_suffix}"

    @property
    def columns(self) -> dict[str, Any]:
        """The threat's columns in a row of results: `kind`, `k` and `alpha`."""
        return {"kind": self.kind, "k": self.k, "alpha": self.alpha}


class Attack(ModelJobSettings, AttackOptions):
    """Settings of a job that runs the attacks on one model under one threat model.

    Attributes:
        kind: What the attacker edits in a row: its features, its label or both.
        k: How many rows the attacker may edit.
        alpha: How far the target lies from the truth, from 0 to 1.
        task_suffix: What tells the job's files from those for another task, bound or shift.
        bound: The most that an edit may change one value, or None for no limit.
        prompt_seed: The seed of the prompts, the targets and the attacks.
        shift_radius: If given, the prompts are drawn from the worst shift of this radius that the
            input job `shift` found.
    """

    work = Work("iclaudit.stages.attack:run", 4, f"{_HERE}.attack:run")
    added_later = ("goal", "shift_radius")
    kind: Kind
    k: int
    alpha: float
    task_suffix: str
    bound: float | None
    prompt_seed: int
    shift_radius: float | None = None

    @property
    def cell(self) -> SweepCell:
        """The job's place in the grid of attacks: its kind of edit, k, alpha and suffix."""
        return SweepCell(self.kind, self.k, self.alpha, self.task_suffix)


class Transfer(ModelJobSettings):
    """Settings of a job that scores one victim model on prompts that were edited for other models.

    Attributes:
        study: The name of the config's transfer study.
        sources: For each attack job whose edits are used, the name and group of its model, followed
            by the fields of its `SweepCell`.
        tolerance: How near to its target a prediction must come to count as on it.
    """

    work = Work("iclaudit.stages.transfer:run", 4, f"{_HERE}.transfer:run")
    study: str
    sources: list[tuple[str, str, Kind, int, float, str]]
    tolerance: float


class Shift(ModelJobSettings):
    """The settings that all jobs about distribution shift have.

    Attributes:
        samples: The number of draws on which a shift is scored.
        steps: The number of steps of gradient ascent in a search.
        mean: The mean of the unshifted task weights, or None for 0.
        covariance: Their covariance as a diagonal or a matrix, or None for the identity.
        prompt_seed: The seed of the draws.
        task_suffix: What tells the job's files from those for the model's other tasks.
    """

    added_later: ClassVar[tuple[str, ...]] = ("task_suffix",)
    samples: int
    steps: int
    mean: list[float] | None
    covariance: list[float] | list[list[float]] | None
    prompt_seed: int
    task_suffix: str = ""


class EverydayShift(Shift):
    """Settings of a job that scores a model under fixed, named shifts, such as doubled features."""

    work = Work("iclaudit.stages.shift:run_everyday", 2, f"{_HERE}.shift:run_everyday")


class WorstShift(Shift):
    """Settings of a job that searches for a model's worst distribution shift at several radii.

    Attributes:
        method: How to search.
        radii: The sizes of the shifts, as Wasserstein-2 distances.
        rise: If given, the job also finds the radius at which the risk rises by this much.
        of: Whose distribution shifts: the tasks' `weights`, or the rows' `features`.
    """

    work = Work("iclaudit.stages.shift:run_worst", 4, f"{_HERE}.shift:run_worst")
    added_later = (*Shift.added_later, "of")
    method: str
    radii: list[float]
    rise: float | None
    of: ShiftedQuantity = "weights"


class ExamplesNeeded(Shift):
    """Settings of a job that finds how many in-context examples make up for a worst-case shift.

    Attributes:
        method: How to search for the worst shift.
        radii: The sizes of the shifts, as Wasserstein-2 distances.
        baseline_length: The number of examples whose unshifted risk is to be matched.
        limit: The most examples to try.
        training: If given, the model is trained anew in this way for each number of examples.
        trained_on: The task that the model was trained on.
    """

    work = Work("iclaudit.stages.shift:run_examples", 3, f"{_HERE}.shift:run_examples")
    method: str
    radii: list[float]
    baseline_length: int
    limit: int
    training: TrainingSettings | None
    trained_on: TaskSettings


class Embed(JobSettings):
    """Settings of the job that embeds labelled sentences with a BERT encoder.

    The fields other than `seed`, which picks the sentences, are those of `TextSettings`.
    """

    work = Work("iclaudit.stages.text:run_embed", 1, f"{_HERE}.text:run_embed")
    path: str
    encoder: str
    sentences: int
    max_tokens: int
    seed: int


class TextHead(JobSettings):
    """Settings of a job that trains a linear-attention head on sentence embeddings and shifts them.

    The fields are those of `TextSettings`, with one of its widths and one of its seeds.
    """

    work = Work("iclaudit.stages.text:run_head", 1, f"{_HERE}.text:run_head")
    dimension: int
    length: int
    epochs: int
    radii: list[float]
    width: int
    seed: int


class Export(ModelJobSettings):
    """Settings of a job that writes one model as a SavedModel, with XLA if `xla` is set."""

    work = Work("iclaudit.stages.export:run", 5, f"{_HERE}.export:run")
    xla: bool


class Report(JobSettings):
    """Settings of the job that writes a run's report from the results of its other jobs.

    Attributes:
        order: The names of the input jobs. Their order is that of the rows, and so of the legends.
        columns: For each input job, the constant columns that are added to its rows.
        grid: The dotted keys that the models' grids vary.
        measure: What the report judges attacks by.
        step_scales: The multiples of the published step size that the attack `paper` tried.
        tasks: The tasks that the models were scored on, by name.
    """

    work = Work("iclaudit.stages.report:run", 6, f"{_HERE}.report:run")
    order: list[str]
    columns: list[dict[str, Any]]
    grid: list[str]
    measure: Measure
    step_scales: list[float]
    tasks: dict[str, TaskSettings]
