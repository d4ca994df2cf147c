"""A whole config, and the models that its grids expand to."""

import copy
import dataclasses
import fnmatch
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import pydantic

from iclaudit.study.config import stages
from iclaudit.study.config.base import Name
from iclaudit.study.config.card import read_card
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.zoo import is_in_zoo
from iclaudit.support.errors import InputError, suggest
from iclaudit.support.settings import Seed, Settings, Several

FORMAT_VERSION = 1
MAX_MODELS = 2000
# The defaults under `preset: anwar`: where the paper's text and our own defaults differ.
ANWAR_ATTACK = {"random_rows": True, "target_norm": "d", "measure": "tae"}
ANWAR_TRAINING = {"optimizer": "adam"}


class ModelSettings(Settings):
    learner: LearnerSettings | None = None
    start_from: str | None = None
    path: str | None = None
    factory: LearnerSettings | None = None  # The code for a `path` that holds a user's learner.
    rescale: bool | None = None  # Adds that option to a learner, also to a trained one.
    training: TrainingSettings | None = None
    task: dict[str, Any] = {}
    seed: Seed | None = None
    grid: dict[str, Several[Any]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_zoo_as_path(cls, values: Any) -> Any:
        for key in ("learner", "start_from") if isinstance(values, dict) else ():
            named = values.get(key)
            if isinstance(named, str) and is_in_zoo(named) and not values.get("path"):
                return values | {"path": named, key: None}
        return values

    @pydantic.model_validator(mode="after")
    def _check_origin(self) -> Self:
        if sum(origin is not None for origin in (self.learner, self.start_from, self.path)) != 1:
            raise ValueError("give exactly one of learner, start_from and path")
        if self.factory and not (self.path and self.factory.is_plugin):
            raise ValueError("factory goes with path, and names your own code as module:Name")
        return self


@dataclasses.dataclass(frozen=True)
class Model:
    """One model of a run. Models that differ only in their seed share a `group`."""

    name: str
    group: str
    architecture: LearnerSettings
    task: TaskSettings
    seed: int
    training: TrainingSettings | None
    parent: "Model | None"
    path: str | None
    grid: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Its values, by dotted key.

    def takes(self, task: TaskSettings) -> bool:
        fits = self.row_limit is None or task.length <= self.row_limit
        return fits and task.dimension == self.task.dimension

    @property
    def tables_trained_on(self) -> list[TaskSettings]:
        """The `table` tasks of all its trainings, in this run and before it."""
        earlier = read_card(self.path).tables_trained_on if self.path else []
        if self.parent:
            earlier = self.parent.tables_trained_on
        trains_on_one = self.training and self.task.kind == "table"
        return [*earlier, self.task.with_file_hash()] if trains_on_one else earlier

    @property
    def row_limit(self) -> int | None:
        """The rows that a built-in learner holds, which are fixed when it is first built."""
        if self.parent:
            return self.parent.row_limit
        if self.architecture.is_plugin or "max_rows" not in self.architecture.options:
            return None
        first_task = read_card(self.path).task if self.path else self.task
        return int(self.architecture.options["max_rows"] or first_task.length)


class ScoredTask(NamedTuple):
    name: str
    settings: TaskSettings
    suffix: str = ""  # Tells its jobs and files from those of a model's other tasks.


def assign(tree: dict[str, Any], dotted: str, value: Any) -> None:
    """Sets `a.b.c` in nested mappings and lists, making the sections that are missing."""
    node: Any = tree
    parts = dotted.split(".")
    while True:
        # A model's name, or the key of a grid, may itself hold dots.
        named = (n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in node)
        taken = next(named, 1)
        key: Any = ".".join(parts[:taken])
        parts = parts[taken:]
        if isinstance(node, list):
            if not key.isdecimal() or int(key) >= len(node):
                raise InputError(f"Cannot set {dotted}: {key!r} is not a position in that list.")
            key = int(key)
        if not parts:
            node[key] = value
            return
        child = node[key] if isinstance(node, list) else node.get(key)
        if not isinstance(child, dict | list):
            child = node[key] = {"kind": child} if isinstance(child, str) else {}
        node = child


def _grid_points(name: str, settings: ModelSettings) -> Iterator[tuple[str, str, Any, Any]]:
    """Yields each point's name, group, settings and grid values. The seed is last in the name."""
    keys = sorted(settings.grid, key=lambda key: key == "seed")
    for values in itertools.product(*(settings.grid[key] for key in keys)):
        tree: dict[str, Any] = settings.plain() | {"grid": {}}
        labels = {}
        for key, value in zip(keys, values, strict=True):
            assign(tree, key, value)
            labels[key.split(".")[-1]] = value
        for (label, value), origin in itertools.product(labels.items(), ("start_from", "path")):
            if tree[origin]:
                tree[origin] = tree[origin].replace(f"{{{label}}}", str(value))
        parts = {
            label: value if isinstance(value, str) else f"{label}{value}"
            for label, value in labels.items()
        }
        group = "-".join([name, *(part for label, part in parts.items() if label != "seed")])
        yield "-".join([name, *parts.values()]), group, tree, dict(zip(keys, values, strict=True))


def _stored_architecture(path: str, factory: LearnerSettings | None) -> LearnerSettings:
    """Returns what builds the model in a folder: its card's kind, or the user's `factory`."""
    stored = read_card(path).architecture
    if factory is None and stored.is_plugin:
        raise InputError(
            f"{path} holds a learner built by {stored.kind}, and a model folder may not run code. "
            "If you trust that code, name it as the model's `factory`, or with --factory."
        )
    if factory is None:
        return stored
    if not stored.is_plugin:
        raise InputError(f"{path} holds a built-in {stored.kind}, which takes no factory.")
    # The stored options were those of the stored factory, whose module may have moved since.
    is_same = factory.kind.split(":")[1] == stored.kind.split(":")[1]
    return LearnerSettings.parse((stored.options if is_same else {}) | factory.plain())


def _fill(tree: Any, section: str, defaults: Mapping[str, Any]) -> None:
    if isinstance(tree, dict) and isinstance(tree.get(section), dict):
        tree[section] = {**defaults, **tree[section]}


class Config(Settings):
    format_version: int = FORMAT_VERSION
    preset: Literal["anwar"] | None = None
    seed: Seed = 0
    task: TaskSettings = pydantic.Field(default_factory=lambda: TaskSettings.parse({}))
    models: dict[Name, ModelSettings] = {}
    attack: stages.AttackSettings | None = None
    transfer: dict[Name, stages.TransferSettings] = {}
    shift: stages.ShiftSettings | None = None
    text: stages.TextSettings | None = None
    export: stages.ExportSettings | None = None
    resources: stages.Resources = pydantic.Field(default_factory=stages.Resources)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("preset") != "anwar":
            return values
        values = copy.deepcopy(values)
        if values.get("transfer") and values.get("attack") is None:
            values["attack"] = {"models": []}  # Transfer takes its threat from this section.
        _fill(values, "attack", ANWAR_ATTACK)
        models = values.get("models")
        for model in models.values() if isinstance(models, dict) else ():
            _fill(model, "training", ANWAR_TRAINING)
        return values

    @pydantic.field_validator("format_version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"this release reads version {FORMAT_VERSION}. Upgrade iclaudit.")
        return version

    @functools.cached_property
    def expanded(self) -> dict[str, Model]:
        """Every model by name, with grids expanded and origins followed."""
        count = sum(math.prod(map(len, entry.grid.values())) for entry in self.models.values())
        if count > MAX_MODELS:
            raise InputError(f"The grids give {count:,} models, and the limit is {MAX_MODELS:,}.")
        models: dict[str, Model] = {}
        for entry_name, entry in self.models.items():
            for name, group, tree, grid in _grid_points(entry_name, entry):
                try:
                    if name in models:
                        raise InputError("two models have this name")
                    pydantic.TypeAdapter(Name).validate_python(name)
                    model = self._model(name, group, ModelSettings.parse(tree), models)
                    models[name] = dataclasses.replace(model, grid=grid)
                except pydantic.ValidationError:
                    raise InputError(
                        f"models.{entry_name}.grid: {name!r} cannot name a folder."
                    ) from None
                except InputError as error:
                    raise InputError(f"models.{name}: {error}") from None
        return models

    def _model(
        self, name: str, group: str, entry: ModelSettings, earlier: dict[str, Model]
    ) -> Model:
        parent = None
        architecture = entry.learner
        task = self.task
        if entry.start_from is not None:
            if entry.start_from not in earlier:
                raise InputError(
                    f"start_from names no model above it. {suggest(entry.start_from, earlier)}"
                )
            parent = earlier[entry.start_from]
            architecture, task = parent.architecture, parent.task
        elif entry.path is not None:
            architecture = _stored_architecture(entry.path, entry.factory)
        assert architecture is not None
        if entry.rescale is False and architecture.options.get("rescale"):
            raise InputError("its learner has `rescale`, which cannot be taken away.")
        if entry.rescale:
            architecture = LearnerSettings.parse(architecture.plain() | {"rescale": True})
        task = task.changed(entry.task)
        seed = self.seed if entry.seed is None else entry.seed
        model = Model(name, group, architecture, task, seed, entry.training, parent, entry.path)
        origin = entry.start_from or entry.path
        if origin and (held := model.row_limit) and task.length > held:
            raise InputError(
                f"{origin} holds at most {held} rows, and this task has {task.length}. Give "
                f"the learner that it starts from `max_rows: {task.length}`."
            )
        takes = read_card(entry.path).task.dimension if entry.path else task.dimension
        if model.row_limit and takes != task.dimension:  # Solvers take any size.
            raise InputError(
                f"{origin} takes {takes} features, and the task has the dimension {task.dimension}."
            )
        return model

    @functools.cached_property
    def _named_tasks(self) -> list[ScoredTask]:
        given = self.attack.tasks if self.attack and self.attack.tasks != "own" else {}
        tasks: list[ScoredTask] = []
        for name, overrides in given.items():
            try:
                settings = self.task.changed(overrides)
                if not any(model.takes(settings) for model in self.expanded.values()):
                    raise InputError("no model has this dimension and holds this many rows.")
                if twins := [task.name for task in tasks if task.settings == settings]:
                    raise InputError(f"this is the same task as {twins[0]}.")
            except InputError as error:
                raise InputError(f"attack.tasks.{name}: {error}") from None
            tasks.append(ScoredTask(name, settings, f"-{name}"))
        return tasks

    def named(self, settings: TaskSettings) -> ScoredTask:
        """By its name in `attack.tasks`, or else by what it is."""
        given = (task for task in self._named_tasks if task.settings == settings)
        return next(given, ScoredTask(settings.description, settings))

    def scored_on(self, model: Model) -> list[ScoredTask]:
        """The shared tasks that the model can take. If there are none, it keeps its own."""
        shared = self._named_tasks or [self.named(self.task)]
        if self.attack and self.attack.tasks == "own":
            shared = []
        return [task for task in shared if model.takes(task.settings)] or [self.named(model.task)]

    def matching(self, patterns: Sequence[str], key: str) -> list[Model]:
        """The models whose name or group fits a pattern. `key` says where the patterns stand."""

        def fits(model: Model, pattern: str) -> bool:
            return fnmatch.fnmatchcase(model.name, pattern) or model.group == pattern

        models = self.expanded.values()
        for pattern in patterns:
            if pattern != "*" and not any(fits(model, pattern) for model in models):
                raise InputError(
                    f"{key}: no model is called {pattern!r}. {suggest(pattern, self.expanded)}"
                )
        return [model for model in models if any(fits(model, pattern) for pattern in patterns)]
