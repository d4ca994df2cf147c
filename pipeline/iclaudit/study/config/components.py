"""Settings of the parts that a config chooses by `kind`: tasks, learners and training attacks.

A built-in part is one entry in a table here, which gives its factory and the type and default of
each option. Any other part is a plug-in: it is named as `module:factory`, and its options are
passed on unchecked.
"""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path, PurePath, PureWindowsPath
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field

from iclaudit.study.config.base import MAX_DIMENSION, MAX_LENGTH, Kind
from iclaudit.study.zoo import is_in_zoo
from iclaudit.support import plugins
from iclaudit.support.errors import suggest
from iclaudit.support.hashing import file_hash
from iclaudit.support.settings import (
    Count,
    Natural,
    NonNegative,
    Positive,
    Settings,
    Several,
    Share,
)
from iclaudit.tables.settings import TableSettings

# These options are left out of the settings while they have these default values, so that the jobs
# of a run that was stored without them keep their cache keys.
_OMITTED_DEFAULTS: list[tuple[str, Any]] = [
    ("rescale", False),
    ("added_noise", 0.0),
    *(
        (name, None)
        for name in ("label_k", "sha256", "categories", "spellings", "sheet", "decimal")
    ),
    *((name, []) for name in ("exclude", "missing")),
]


class BuiltIn:
    """The registry entry of a built-in task family, learner or training attack.

    Args:
        factory: The code that builds the part, as `module:name` relative to `iclaudit.study`.
        **options: The pair (type, default) of each option, where `...` marks a required one.
    """

    def __init__(self, factory: str, **options: Any) -> None:
        self.reference = f"iclaudit.study.{factory}"
        self._options = options

    @functools.cached_property
    def schema(self) -> type[Settings]:
        """The pydantic model that validates the part's options and fills in their defaults."""
        return pydantic.create_model("Options", __base__=Settings, **self._options)


class Component(Settings):
    """Settings that choose an implementation by its `kind`, with that kind's options as extra keys.

    A bare string is short for `{kind: ...}`.

    Attributes:
        built_in: The built-in kinds, by name. Each subclass has its own.
        kind: The name of a built-in kind, or a plug-in as `module:factory`.
    """

    model_config = pydantic.ConfigDict(extra="allow")
    built_in: ClassVar[Mapping[str, BuiltIn]]

    kind: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_options(cls, values: Any) -> Any:
        """Validate the raw options of a built-in kind, and fill in their defaults."""
        if isinstance(values, str):
            values = {"kind": values}
        if not isinstance(values, Mapping):
            return values
        kind_field = cls.model_fields["kind"]
        default_kind = None if kind_field.is_required() else kind_field.default
        kind = values.get("kind", default_kind)
        if not isinstance(kind, str) or plugins.is_reference(kind):
            return values
        if is_in_zoo(kind):
            raise ValueError(f"{kind} is trained already, so give it as the model's `path`.")
        if kind not in cls.built_in:
            raise ValueError(f"unknown kind {kind!r}. {suggest(kind, cls.built_in)}")
        schema = cls.built_in[kind].schema
        known = [*cls.model_fields, *schema.model_fields]
        for key in values:
            if key not in known:
                raise ValueError(f"unknown key {key!r} for {kind}. {suggest(str(key), known)}")
        options = {key: values[key] for key in values if key in schema.model_fields}
        filled = {**values, **schema.parse(options).plain()}
        return {
            key: value for key, value in filled.items() if (key, value) not in _OMITTED_DEFAULTS
        }

    @property
    def is_plugin(self) -> bool:
        """Whether `kind` names the user's own code, and not a built-in implementation."""
        return self.kind not in self.built_in

    @property
    def options(self) -> dict[str, Any]:
        """The options that are specific to the chosen `kind`, by name."""
        return dict(self.model_extra or {})

    @property
    def option_names(self) -> list[str]:
        """The names of all options of a built-in `kind`, even those that `options` leaves out."""
        return list(self.built_in[self.kind].schema.model_fields)

    def build(self, **offered: Any) -> Any:
        """Build the task family, learner or training attack that the settings describe.

        Args:
            **offered: Further arguments, each of which is passed only if the factory names it.
        """
        reference = self.kind if self.is_plugin else self.built_in[self.kind].reference
        fields = {key: getattr(self, key) for key in type(self).model_fields if key != "kind"}
        return plugins.build(reference, self.options, **fields, **offered)


class TaskSettings(Component):
    """Settings of a task family, the distribution from which prompts are drawn.

    Attributes:
        kind: A built-in family, or a plug-in as `module:factory`.
        dimension: The number of features in a row, d.
        length: The number of labelled rows in a prompt, N.
    """

    built_in = {
        "gaussian": BuiltIn(
            "tasks.gaussian:GaussianTasks",
            noise_variance=(NonNegative, 0.0),
            covariance=(list[float] | list[list[float]] | None, None),
        ),
        "tabular": BuiltIn("tasks.tabular:TabularTasks"),
        "signs": BuiltIn(
            "tasks.signs:SignTasks", label_noise=(Annotated[float, Field(ge=0, lt=0.5)], 0.0)
        ),
        "table": BuiltIn(
            "tasks.table:TableTasks",
            path=(str, ...),
            label=(str, ...),
            classify=(bool, False),
            **{name: (each.annotation, each) for name, each in TableSettings.model_fields.items()},
            held_out=(Annotated[float, Field(gt=0, le=1)], 0.5),
            sha256=(str | None, None),  # Of the file. A card holds it in place of the folder.
        ),
        "sparse": BuiltIn("tasks.function_classes:SparseTasks", sparsity=(Count, 3)),
        "tree": BuiltIn(
            "tasks.function_classes:TreeTasks", depth=(Annotated[int, Field(ge=1, le=12)], 4)
        ),
        "relu": BuiltIn(
            "tasks.function_classes:ReluTasks", width=(Annotated[int, Field(ge=1, le=4096)], 100)
        ),
    }

    kind: str = "gaussian"
    dimension: Annotated[int, Field(ge=1, le=MAX_DIMENSION)] = 5
    length: Annotated[int, Field(ge=1, le=MAX_LENGTH)] = 15

    def changed(self, overrides: Mapping[str, Any]) -> "TaskSettings":
        """Return a copy of the task's settings with `overrides` applied.

        If the overrides change the `kind`, only the dimension and the length carry over.
        """
        kept = self.plain()
        if overrides.get("kind", self.kind) != self.kind:
            kept = {"dimension": self.dimension, "length": self.length}
        return TaskSettings.parse({**kept, **overrides})

    def with_file_hash(self) -> "TaskSettings":
        """Return the settings with the current SHA-256 of the data file, if the task is a table."""
        if self.kind != "table":
            return self
        return self.changed({"sha256": file_hash(Path(self.options["path"]))})

    def without_folder(self) -> "TaskSettings":
        """Return the settings with a table's `path` cut down to the file's name.

        This form goes into model cards, which get shared, whereas a full path may be private.
        """
        if self.kind != "table":
            return self
        # PureWindowsPath splits at both kinds of slash.
        return self.changed({"path": PureWindowsPath(self.options["path"]).name})

    @property
    def classifies(self) -> bool:
        """Whether the task is binary classification, and not regression."""
        return self.kind == "signs" or (self.kind == "table" and self.options["classify"])

    @property
    def description(self) -> str:
        """A one-line name for the task, such as `gaussian d=5 N=15 noise_variance=0.1`.

        Options at their defaults are left out, and long values are replaced by a hash.
        """
        defaults: dict[str, Any] = {}
        if not self.is_plugin:
            defaults = self.built_in[self.kind].schema.model_construct().plain()
        words = [self.kind, f"d={self.dimension}", f"N={self.length}"]
        for key, value in sorted(self.options.items()):
            if key not in defaults or value != defaults[key]:
                is_file = (self.kind, key) == ("table", "path")
                text = str(value).replace(" ", "")
                digest = "#" + hashlib.sha256(text.encode()).hexdigest()[:8]
                short = f"{PurePath(value).name}{digest[:5]}" if is_file else digest
                words.append(f"{key}={text if len(text) <= 24 else short}")
        return " ".join(words)


class LearnerSettings(Component):
    """Settings of a learner's architecture: its `kind`, such as `gpt2`, and that kind's options."""

    built_in = {
        "gpt2": BuiltIn(
            "learners.gpt2:GPT2",
            layers=(Annotated[int, Field(ge=1, le=96)], 3),
            width=(Annotated[int, Field(ge=1, le=4096)], 32),
            heads=(Count, 4),
            init_std=(Positive, 0.1),
            max_rows=(Annotated[int, Field(ge=1, le=MAX_LENGTH)] | None, None),
            rescale=(bool, False),
        ),
        "rows": BuiltIn(
            "learners.rows:RowTransformer",
            layers=(Annotated[int, Field(ge=1, le=96)], 4),
            width=(Annotated[int, Field(ge=1, le=4096)], 32),
            heads=(Count, 4),
            max_rows=(Annotated[int, Field(ge=1, le=MAX_LENGTH)] | None, None),
            queries=(Annotated[int, Field(ge=1, le=256)], 8),
            short_share=(Share, 0.25),
            rescale=(bool, False),
        ),
        "solver": BuiltIn(
            "learners.solver:Solver",
            layers=(Annotated[int, Field(ge=1, le=16)], 1),
            width=(Annotated[int, Field(ge=1, le=64)], 4),
            heads=(Annotated[int, Field(ge=1, le=1024)], 32),
        ),
        "gated": BuiltIn(
            "learners.gated:GatedDescent", rounds=(Annotated[int, Field(ge=1, le=64)], 6)
        ),
        "lsa": BuiltIn(
            "learners.lsa:LSA", start=(Literal["block", "random"], "block"), rescale=(bool, False)
        ),
        "linear_attention": BuiltIn(
            "learners.linear_attention:LinearAttention",
            width=(Annotated[int, Field(ge=1, le=4096)], 16),
            heads=(Count, 4),
            rescale=(bool, False),
        ),
        "ols": BuiltIn("learners.linear:OLS"),
        "ridge": BuiltIn("learners.linear:Ridge", penalty=(Positive, 0.1)),
        "gradient_step": BuiltIn("learners.linear:GradientStep", size=(Positive | None, None)),
        "logistic": BuiltIn("learners.logistic:Logistic", penalty=(Positive, 0.1)),
        "huber": BuiltIn("learners.robust:Huber", threshold=(Positive, 0.1)),
        "trimmed": BuiltIn("learners.trimmed:Trimmed", trim=(Count, 4)),
        "lasso": BuiltIn("learners.baselines:Lasso", penalty=(Positive, 0.01)),
        "greedy_tree": BuiltIn(
            "learners.baselines:GreedyTree", depth=(Annotated[int, Field(ge=1, le=64)], 4)
        ),
        "relu_network": BuiltIn(
            "learners.baselines:ReluNetwork",
            width=(Annotated[int, Field(ge=1, le=4096)], 100),
            steps=(Annotated[int, Field(ge=1, le=100_000)], 100),
            learning_rate=(Positive, 0.005),
        ),
    }


_MIXED_OPTIONS = {
    "edits": (Annotated[Several[Kind], Field(min_length=1)], ("feature", "label", "joint")),
    "k": (Annotated[Several[Natural], Field(min_length=1)], (0, 1, 1, 1, 2, 3)),
    "label_k": (Annotated[Several[Natural], Field(min_length=1)] | None, None),
    "probes": (Count, 2),
    "steps": (Natural, 2),
    "searched_share": (Share, 0.5),
    "bound": (Positive | None, None),
}


class AdversarySettings(Component):
    """Settings of the attack that edits the prompts during adversarial training."""

    built_in = {
        "paper": BuiltIn(
            "training.adversaries:PaperAdversary",
            edits=(Kind, "feature"),
            k=(Count, 1),
            steps=(Count, 5),
            step_scale=(Positive, 1.0),
        ),
        "mixed": BuiltIn("training.adversaries:MixedAdversary", **_MIXED_OPTIONS),
        "coordinated": BuiltIn(
            "training.adversaries:CoordinatedAdversary",
            **_MIXED_OPTIONS,
            coordinated_share=(Share, 0.6),
            added_noise=(NonNegative, 0.0),
        ),
    }
