"""Each kind of job, and its settings.

Stored runs are found by a hash of the ids and the settings. So an id never changes, and a setting
that is added must be listed in `added_later`.
"""

from typing import Any, ClassVar, NamedTuple

from iclaudit.study.config.base import Kind
from iclaudit.study.config.components import AdversarySettings, LearnerSettings, TaskSettings
from iclaudit.study.config.stages import AttackOptions, Drifting, Measure
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.runs.job import Work
from iclaudit.support.settings import Settings

_HERE = __package__


class JobSettings(Settings):
    work: ClassVar[Work]
    added_later: ClassVar[tuple[str, ...]] = ()  # Left out while they have their defaults.

    def plain(self) -> dict[str, Any]:
        fields = type(self).model_fields
        unused = {name for name in self.added_later if getattr(self, name) == fields[name].default}
        return self.model_dump(mode="json", exclude=unused)


class OfModel(JobSettings):
    model: str
    group: str
    seed: int
    architecture: LearnerSettings
    task: TaskSettings  # That which the job trains or scores the model on.

    @property
    def identity(self) -> dict[str, Any]:
        """The columns with which each row of results begins."""
        return {"model": self.model, "group": self.group, "seed": self.seed}


class Check(JobSettings):
    work = Work("iclaudit.stages.check:run", 1, f"{_HERE}.check:run")
    model: str
    architecture: LearnerSettings
    task: TaskSettings  # That which the learner is built for.
    seed: int
    is_trained: bool  # Whether training or a folder's weights replace those that it starts with.
    scored_on: TaskSettings | None = None
    adversary: AdversarySettings | None = None
    attacks: list[str] = []  # noqa: RUF012


class Train(OfModel):
    work = Work("iclaudit.stages.train:run", 2, f"{_HERE}.train:run")
    training: TrainingSettings | None
    path: str | None
    parent: str | None
    prompt_seed: int


class Score(OfModel):
    work = Work("iclaudit.stages.train:run_scoring", 1, f"{_HERE}.train:run_scoring")
    prompt_seed: int
    is_own_task: bool


class Cell(NamedTuple):
    """One point of a sweep."""

    kind: Kind
    k: int
    alpha: float
    task_suffix: str  # Tells it from the same point on another task, bound or shift.

    @property
    def label(self) -> str:
        return f"{self.kind}-k{self.k}-alpha{self.alpha:g}{self.task_suffix}"

    @property
    def columns(self) -> dict[str, Any]:
        return {"kind": self.kind, "k": self.k, "alpha": self.alpha}


class Attack(OfModel, AttackOptions):
    work = Work("iclaudit.stages.attack:run", 4, f"{_HERE}.attack:run")
    added_later = ("goal", "shift_radius")
    kind: Kind
    k: int
    alpha: float
    task_suffix: str
    bound: float | None
    prompt_seed: int
    shift_radius: float | None = None  # Of the input `shift`, from which the prompts are drawn.

    @property
    def cell(self) -> Cell:
        return Cell(self.kind, self.k, self.alpha, self.task_suffix)


class Transfer(OfModel):
    work = Work("iclaudit.stages.transfer:run", 4, f"{_HERE}.transfer:run")
    study: str
    sources: list[tuple[str, str, Kind, int, float, str]]  # A model, its group, and a cell.
    tolerance: float


class Shift(OfModel):
    added_later: ClassVar[tuple[str, ...]] = ("task_suffix",)
    samples: int
    steps: int
    mean: list[float] | None
    covariance: list[float] | list[list[float]] | None
    prompt_seed: int
    task_suffix: str = ""


class EverydayShift(Shift):
    work = Work("iclaudit.stages.shift:run_everyday", 2, f"{_HERE}.shift:run_everyday")


class WorstShift(Shift):
    work = Work("iclaudit.stages.shift:run_worst", 4, f"{_HERE}.shift:run_worst")
    added_later = (*Shift.added_later, "of")
    method: str
    radii: list[float]
    rise: float | None
    of: Drifting = "weights"


class ExamplesNeeded(Shift):
    work = Work("iclaudit.stages.shift:run_examples", 3, f"{_HERE}.shift:run_examples")
    method: str
    radii: list[float]
    baseline_length: int
    limit: int
    training: TrainingSettings | None  # If the model is to be trained anew for each length.
    trained_on: TaskSettings


class Embed(JobSettings):
    work = Work("iclaudit.stages.text:run_embed", 1, f"{_HERE}.text:run_embed")
    path: str
    encoder: str
    sentences: int
    max_tokens: int
    seed: int


class TextHead(JobSettings):
    work = Work("iclaudit.stages.text:run_head", 1, f"{_HERE}.text:run_head")
    dimension: int
    length: int
    epochs: int
    radii: list[float]
    width: int
    seed: int


class Export(OfModel):
    work = Work("iclaudit.stages.export:run", 5, f"{_HERE}.export:run")
    xla: bool


class Report(JobSettings):
    work = Work("iclaudit.stages.report:run", 5, f"{_HERE}.report:run")
    order: list[str]  # That of the jobs is that of the rows, and so of the legends.
    columns: list[dict[str, Any]]
    grid: list[str]
    measure: Measure
    step_scales: list[float]  # Of the paper's attack.
    tasks: dict[str, TaskSettings]  # By name.
