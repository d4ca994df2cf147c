"""The top-level config of a run, and the expansion of its hyperparameter grids into models."""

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
# The defaults under `preset: anwar`, for the settings on which Anwar et al. differ from ours.
ANWAR_ATTACK = {"random_rows": True, "target_norm": "d", "measure": "tae"}
ANWAR_TRAINING = {"optimizer": "adam"}


class ModelSettings(Settings):
    """One entry of a config's `models`: where a model comes from, and how it is trained.

    Exactly one of `learner`, `start_from` and `path` must be given.

    Attributes:
        learner: The architecture of a new model.
        start_from: The name of an earlier model of the config, whose weights this one starts from.
        path: The folder of a stored model, or `zoo:NAME`.
        factory: The code that builds the model, if `path` holds a user's own learner.
        rescale: Whether to add the option `rescale` to the learner, even to a trained one.
        training: How to train the model, or None to use it as it is.
        task: Changes to the task that the model is built for and trained on.
        seed: The seed of its initial weights and its training, by default the run's.
        grid: Lists of values by dotted key. Each combination makes one model.
    """

    learner: LearnerSettings | None = None
    start_from: str | None = None
    path: str | None = None
    factory: LearnerSettings | None = None
    rescale: bool | None = None
    training: TrainingSettings | None = None
    task: dict[str, Any] = {}
    seed: Seed | None = None
    grid: dict[str, Several[Any]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_zoo_as_path(cls, values: Any) -> Any:
        """Move a `zoo:NAME` that was given as `learner` or `start_from` to the key `path`."""
        if not isinstance(values, dict):
            return values
        for key in ("learner", "start_from"):
            named = values.get(key)
            if isinstance(named, str) and is_in_zoo(named) and not values.get("path"):
                return values | {"path": named, key: None}
        return values

    @pydantic.model_validator(mode="after")
    def _check_origin(self) -> Self:
        if sum(origin is not None for origin in (self.learner, self.start_from, self.path)) != 1:
            raise ValueError("give exactly one of learner, start_from and path")
        if self.factory and not (self.path and self.factory.is_plugin):
            raise ValueError("factory needs a path, and must name your own code as module:Name")
        return self


@dataclasses.dataclass(frozen=True)
class ResolvedModel:
    """The complete settings of one model of a run, after its grid and its origin are resolved.

    Attributes:
        name: The config entry's name, followed by the model's grid values.
        group: The name that is shared by models that differ only in their seed.
        architecture: The kind of learner, with its options.
        task: The task that the model is built for and trained on.
        seed: The seed of its initial weights and its training.
        training: How to train it, or None to use it as it is.
        parent: The model of the same run whose weights it starts from, if any.
        path: The stored model that it starts from, if any.
        grid: Its value for each dotted key of its entry's grid.
    """

    name: str
    group: str
    architecture: LearnerSettings
    task: TaskSettings
    seed: int
    training: TrainingSettings | None
    parent: "ResolvedModel | None"
    path: str | None
    grid: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def accepts(self, task: TaskSettings) -> bool:
        """Return whether the prompts of `task` have the model's dimension and fit its context."""
        fits = self.row_limit is None or task.length <= self.row_limit
        return fits and task.dimension == self.task.dimension

    @property
    def tables_trained_on(self) -> list[TaskSettings]:
        """The settings of each real table that the model is trained on, in this run or earlier."""
        earlier = read_card(self.path).tables_trained_on if self.path else []
        if self.parent:
            earlier = self.parent.tables_trained_on
        if self.training and self.task.kind == "table":
            return [*earlier, self.task.with_file_hash()]
        return earlier

    @property
    def row_limit(self) -> int | None:
        """The most rows that the model takes in a prompt, or None if no limit is known.

        A built-in learner's limit is fixed when it is first built.
        """
        if self.parent:
            return self.parent.row_limit
        if self.architecture.is_plugin or "max_rows" not in self.architecture.options:
            return None
        first_task = read_card(self.path).task if self.path else self.task
        return int(self.architecture.options["max_rows"] or first_task.length)


class ScoredTask(NamedTuple):
    """A task on which models are evaluated, with the names that its results go by.

    Attributes:
        name: The value of the results' column `task`.
        settings: The task family from which the prompts are drawn.
        suffix: What is appended to the names of jobs and files, to tell them from those of a
            model's other tasks.
    """

    name: str
    settings: TaskSettings
    suffix: str = ""


def set_dotted_key(tree: dict[str, Any], dotted: str, value: Any) -> None:
    """Set the value at a dotted key, such as `a.b.0.c`, in nested dictionaries and lists.

    Missing sections are created. A string on the way, which is short for `{kind: ...}`, is
    expanded.

    Args:
        tree: The raw config, which is changed in place.
        dotted: The keys and list positions that lead to the value, joined by dots.
        value: The new value.

    Raises:
        InputError: If a part of the key is not a position in the list that it indexes.
    """
    node: Any = tree
    parts = dotted.split(".")
    while True:
        # A model's name, or the key of a grid, may itself hold dots, so the longest match wins.
        matches = (n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in node)
        taken = next(matches, 1)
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
            child = {"kind": child} if isinstance(child, str) else {}
            node[key] = child
        node = child


def _grid_points(name: str, settings: ModelSettings) -> Iterator[tuple[str, str, Any, Any]]:
    """Expand the hyperparameter grid of the config entry `name` into one model for each point.

    Yields:
        The model's name, which ends with the seed if the grid has one; its group, which is that
        name without the seed; its raw settings; and its grid values by dotted key.
    """
    keys = sorted(settings.grid, key=lambda key: key == "seed")
    for values in itertools.product(*(settings.grid[key] for key in keys)):
        tree: dict[str, Any] = settings.plain() | {"grid": {}}
        labels = {}
        for key, value in zip(keys, values, strict=True):
            set_dotted_key(tree, key, value)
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
    """Return the settings that build the model stored at `path`: its card's, or `factory`.

    Raises:
        InputError: If the model is a user's own and no factory is given, since code that a card
            names is never run; or if a factory is given for a built-in model.
    """
    stored = read_card(path).architecture
    if factory is None and stored.is_plugin:
        raise InputError(
            f"{path} holds a learner built by {stored.kind}, and a model folder may not run code. "
            "If you trust that code, name it as the model's `factory`, or with --factory."
        )
    if factory is None:
        return stored
    if not stored.is_plugin:
        raise InputError(
            f"{path} holds a built-in {stored.kind}, which takes no factory. Leave the factory out."
        )
    # The stored options were those of the stored factory, whose module may have moved since.
    has_same_name = factory.kind.split(":")[1] == stored.kind.split(":")[1]
    stored_options = stored.options if has_same_name else {}
    return LearnerSettings.parse(stored_options | factory.plain())


def _fill_defaults(tree: Any, section: str, defaults: Mapping[str, Any]) -> None:
    """Add `defaults` for the keys that `tree[section]` lacks, if that section exists."""
    if isinstance(tree, dict) and isinstance(tree.get(section), dict):
        tree[section] = {**defaults, **tree[section]}


class Config(Settings):
    """The complete, validated config of a run. A stage whose section is missing does not run.

    Attributes:
        format_version: The version of the config's format.
        preset: With `anwar`, the defaults are those of Anwar et al.'s paper.
        seed: The seed of the evaluation prompts, and the default seed of each model.
        task: The task that models are trained and scored on by default.
        models: The models to train or load, by name, before their grids are expanded.
        attack: The attacks to run on the models.
        transfer: Studies of how well attacks transfer between models, by name.
        shift: The searches for worst-case distribution shifts.
        text: The experiment on sentence embeddings.
        export: The models to write as SavedModels.
        resources: The CPUs, GPUs and memory of each job.
    """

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
        """Fill a raw config that has `preset: anwar` with the defaults of Anwar et al.'s paper."""
        if not isinstance(values, dict) or values.get("preset") != "anwar":
            return values
        values = copy.deepcopy(values)
        if values.get("transfer") and values.get("attack") is None:
            values["attack"] = {"models": []}  # Transfer takes its threat from this section.
        _fill_defaults(values, "attack", ANWAR_ATTACK)
        models = values.get("models")
        if isinstance(models, dict):
            for model in models.values():
                _fill_defaults(model, "training", ANWAR_TRAINING)
        return values

    @pydantic.field_validator("format_version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"this release reads version {FORMAT_VERSION}. Upgrade iclaudit.")
        return version

    @functools.cached_property
    def expanded(self) -> dict[str, ResolvedModel]:
        """Every model of the run by name, with grids expanded and starting points resolved."""
        count = sum(math.prod(map(len, entry.grid.values())) for entry in self.models.values())
        if count > MAX_MODELS:
            raise InputError(f"The grids give {count:,} models, and the limit is {MAX_MODELS:,}.")
        models: dict[str, ResolvedModel] = {}
        for entry_name, entry in self.models.items():
            for name, group, tree, grid in _grid_points(entry_name, entry):
                try:
                    if name in models:
                        raise InputError(
                            "two models have this name. Rename an entry, or make each key of its "
                            "grid end in a different word."
                        )
                    pydantic.TypeAdapter(Name).validate_python(name)
                    model = self._resolve_model(name, group, ModelSettings.parse(tree), models)
                    models[name] = dataclasses.replace(model, grid=grid)
                except pydantic.ValidationError:
                    raise InputError(
                        f"models.{entry_name}.grid: the model name {name!r} cannot name a folder. "
                        "A name may have at most 100 letters, digits and _.-, so change the values."
                    ) from None
                except InputError as error:
                    raise InputError(f"models.{name}: {error}") from None
        return models

    def _resolve_model(
        self, name: str, group: str, entry: ModelSettings, earlier: dict[str, ResolvedModel]
    ) -> ResolvedModel:
        """Work out one model's architecture, task and seed, and check that they fit together.

        Args:
            name: The model's name.
            group: The name that it shares with its other seeds.
            entry: Its settings, at one point of its grid.
            earlier: The models above it in the config, which `start_from` may name.
        """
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
        model = ResolvedModel(
            name, group, architecture, task, seed, entry.training, parent, entry.path
        )
        origin = entry.start_from or entry.path
        row_limit = model.row_limit
        if origin and row_limit and task.length > row_limit:
            raise InputError(
                f"{origin} holds at most {row_limit} rows, and this task has {task.length}. Give "
                f"the learner that it starts from `max_rows: {task.length}`."
            )
        dimension = read_card(entry.path).task.dimension if entry.path else task.dimension
        # A learner without a row limit, such as least squares, is taken to fit any dimension.
        if row_limit and dimension != task.dimension:
            raise InputError(
                f"{origin} takes {dimension} features, but the task has {task.dimension}. "
                f"Set the task's `dimension` to {dimension}."
            )
        return model

    @functools.cached_property
    def _named_tasks(self) -> list[ScoredTask]:
        """The evaluation tasks that `attack.tasks` lists, each checked to suit some model."""
        given = self.attack.tasks if self.attack and self.attack.tasks != "own" else {}
        tasks: list[ScoredTask] = []
        for name, overrides in given.items():
            try:
                settings = self.task.changed(overrides)
                if not any(model.accepts(settings) for model in self.expanded.values()):
                    raise InputError("no model has this dimension and holds this many rows.")
                if twins := [task.name for task in tasks if task.settings == settings]:
                    raise InputError(f"this is the same task as {twins[0]}.")
            except InputError as error:
                raise InputError(f"attack.tasks.{name}: {error}") from None
            tasks.append(ScoredTask(name, settings, f"-{name}"))
        return tasks

    def named_task(self, settings: TaskSettings) -> ScoredTask:
        """Return the task with these `settings`, under its name in `attack.tasks` if it has one.

        Any other task is named by a description of its settings.
        """
        given = (task for task in self._named_tasks if task.settings == settings)
        return next(given, ScoredTask(settings.description, settings))

    def scored_on(self, model: ResolvedModel) -> list[ScoredTask]:
        """Return the tasks on which `model` is evaluated.

        These are the run's evaluation tasks whose prompts fit the model. If none fits, or with
        `attack.tasks: own`, the only one is the task that the model was trained on.
        """
        shared = self._named_tasks or [self.named_task(self.task)]
        if self.attack and self.attack.tasks == "own":
            shared = []
        accepted = [task for task in shared if model.accepts(task.settings)]
        return accepted or [self.named_task(model.task)]

    def matching_models(self, patterns: Sequence[str], key: str) -> list[ResolvedModel]:
        """Return the models whose name or group matches one of the patterns.

        Args:
            patterns: Names of groups, or shell-style patterns for names of models.
            key: The config key that holds the patterns, for the error message.

        Raises:
            InputError: If a pattern other than `*` matches no model.
        """

        def fits(model: ResolvedModel, pattern: str) -> bool:
            return fnmatch.fnmatchcase(model.name, pattern) or model.group == pattern

        models = self.expanded.values()
        for pattern in patterns:
            if pattern != "*" and not any(fits(model, pattern) for model in models):
                raise InputError(
                    f"{key}: no model is called {pattern!r}. {suggest(pattern, self.expanded)}"
                )
        return [model for model in models if any(fits(model, pattern) for pattern in patterns)]
