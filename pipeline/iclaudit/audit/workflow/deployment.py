"""Recreates an audited example store or vote, as an estimator to fit and as Python to print."""

import dataclasses
import os
import pprint
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from iclaudit.audit.core.model import Model, Wrapper
from iclaudit.audit.deploy.retrieve import Retrieve
from iclaudit.audit.deploy.vote import Vote
from iclaudit.audit.families.common import input_formats
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.tables.context import Context
from iclaudit.tables.files import file_format

_CODE_WIDTH = 96
# The printed code lists the rows that it leaves out of the file, if there are at most this many.
_MAX_DROPPED_ROWS = 30
# For each file format: pandas' reader, and the options that keep each cell as it is written.
_READERS: dict[str, tuple[str, dict[str, Any]]] = {
    "delimited": ("read_csv", {"float_precision": "round_trip"}),
    "workbook": ("read_excel", {}),
    "json": ("read_json", {"lines": True, "precise_float": True, "dtype": False}),
    "parquet": ("read_parquet", {}),
}


@dataclasses.dataclass(frozen=True)
class Deployment:
    """A recipe for deploying an audited model: an unfitted estimator, and how to fit it.

    Attributes:
        estimator: The unfitted `Retrieve` or `Vote`.
        features: The names of the feature columns, in their order.
        label: The name of the label column.
        source: The name of the column that says who supplied each row, if there is one.
        categories: The fixed values of each categorical column, and of a label of classes.
        input_format: The format in which the estimator takes the features, such as an array.
    """

    estimator: Retrieve | Vote
    features: list[str]
    label: str
    source: str | None
    categories: dict[str, list[Any]]
    input_format: type[input_formats.InputFormat] = input_formats.InputFormat

    @classmethod
    def of(cls, model: Model, context: Context, *, fixes_scale: bool = True) -> "Deployment":
        """Return the recipe that deploys an audited example store or vote.

        Args:
            model: The audited model, prepared for the context.
            context: The clean rows.
            fixes_scale: Whether a store is given the audit's scale for each numeric column. If not,
                it derives the scale from its rows, unless the user gave one.
        """
        categories = {c.name: list(c.values[: c.declared]) for c in context.features if c.declared}
        input_format = input_formats.InputFormat
        estimator: Retrieve | Vote
        if isinstance(model, VoteModel):
            estimator = Vote.unfitted(model)
            if model.part_model.estimator:
                used = model.part_model.estimator.deployed_format
                input_format = type(used)
                categories = {}
                if input_format in (input_formats.CategoricalFormat, input_formats.OneHotFormat):
                    categories = used.categories(context.features)
        else:
            assert isinstance(model, RetrievalModel)
            estimator = Retrieve.unfitted(model, model.scale if fixes_scale else model.given_scale)
        if context.classes:
            categories[context.label.name] = list(context.classes)
        source = context.sources.column.name if context.sources else None
        features = [column.name for column in context.features]
        return cls(estimator, features, context.label.name, source, categories, input_format)

    def _with_categories(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the `rows` with each categorical column typed, and unknown values made missing."""
        typed = {
            name: rows[name].astype("category").cat.set_categories(values)
            for name, values in self.categories.items()
            if name in rows  # Queries have no label.
        }
        return pd.DataFrame({name: typed.get(name, rows[name]) for name in rows})

    def features_of(self, rows: pd.DataFrame) -> Any:
        """Return the features of the `rows` in the format that the estimator takes."""
        if self.input_format is input_formats.InputFormat:
            return rows[self.features]
        if self.input_format is input_formats.SeriesFormat:
            return rows[self.features[0]]
        x = self._with_categories(rows)[self.features]
        if self.input_format is input_formats.CategoricalFormat:
            return x
        return pd.get_dummies(x).to_numpy(float)

    def fit(self, estimator: Retrieve | Vote, rows: pd.DataFrame) -> Any:
        """Fit the `estimator` on the `rows` just as the printed code does, and return it."""
        typed = self._with_categories(rows)
        y = typed[self.label] if self.label in self.categories else rows[self.label].astype(float)
        source = rows[self.source] if self.source else None
        return estimator.fit(self.features_of(typed), y, source=source)

    def code(self, reading: list[str], estimator_name: str) -> Iterator[str]:
        """Yield the lines of Python that build the estimator and fit it on the audited rows.

        Args:
            reading: The lines that put the audited rows in `rows`.
            estimator_name: What the user called their own model.
        """
        placeholders: dict[str, str] = {}
        constructor = _constructor_code(self.estimator, placeholders, estimator_name)
        yield "import iclaudit, pandas as pd"
        yield from (f"# {name} is your own {what}." for name, what in placeholders.items())
        yield from reading
        for name, values in self.categories.items():
            yield _wrapped(f"rows[{name!r}] = pd.Categorical(rows[{name!r}], ", values, ")")
        if self.input_format is input_formats.SeriesFormat:
            yield f"x = rows[{self.features[0]!r}]"
        else:
            yield _wrapped("x = rows[", self.features, "]")
        if self.input_format is input_formats.OneHotFormat:
            yield "x = pd.get_dummies(x).to_numpy(float)  # Give queries the same categories."
        elif self.input_format is input_formats.ArrayFormat:
            yield "x = x.to_numpy(float)"
        y = f"rows[{self.label!r}]"
        if self.label not in self.categories:
            y += ".astype(float)"
        source = f", source=rows[{self.source!r}]" if self.source else ""
        yield f"model = {constructor}"
        yield f"model.fit(x, {y}{source})"


def _wrapped(before: str, value: Any, after: str) -> str:
    """Return the Python literal of a `value` between two pieces of code, wrapped and aligned."""
    text = pprint.pformat(value, width=max(_CODE_WIDTH - len(before), 40), compact=True)
    return before + text.replace("\n", "\n" + " " * len(before)) + after


def _literal(value: Any, name: str, placeholders: dict[str, str], description: str) -> str:
    """Return Python code for a value: its literal, or else a variable that the user must define.

    Args:
        value: The value, which may be the user's own object.
        name: The variable's name.
        placeholders: The variables so far, each with its description. A new one is added here.
        description: What the variable must hold.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    # An address may hold a token, so no output shows it.
    if name != "base_url" and (value is None or isinstance(value, str | int | float)):
        return repr(value)
    placeholders[name] = description
    return name


def _constructor_code(model: Any, placeholders: dict[str, str], name: str) -> str:
    """Return the Python expression that constructs a `Retrieve` or a `Vote`, and all inside it.

    Args:
        model: The estimator, or the model inside one.
        placeholders: The variables that the user must define, to which more may be added.
        name: What the user called their own model.
    """
    if type(model) not in (Retrieve, Vote):
        return _literal(model, "estimator", placeholders, f"model, {name!r}")
    if isinstance(model, Vote):
        arguments = [_constructor_code(model.estimator, placeholders, name), str(model.parts)]
    else:
        arguments = [_constructor_code(model.model, placeholders, name), str(model.k)]
        if model.embed is not None:
            arguments.append(f"embed={_literal(model.embed, 'embed', placeholders, 'embedding')}")
        if model.order != "nearest_first":
            arguments.append(f"order={model.order!r}")
        if model.scale is not None:
            arguments.append(f"scale={dict(model.scale)!r}")
    if model.options:
        pairs = (
            f"{option!r}: {_literal(value, option, placeholders, f'--{option}')}"
            for option, value in model.options.items()
        )
        arguments.append(f"options={{{', '.join(pairs)}}}")
    return f"iclaudit.{type(model).__name__}({', '.join(arguments)})"


def _has_same_cells(rows: pd.DataFrame, audited: pd.DataFrame) -> bool:
    """Return whether the `rows` that pandas read from a file hold exactly the `audited` values."""
    if len(rows) != len(audited) or not set(audited) <= set(rows):
        return False
    for name, cells in audited.items():
        expected, read = cells.reset_index(drop=True), rows[name].reset_index(drop=True)
        if hasattr(expected.iloc[0], "shape") and expected.iloc[0].shape:
            continue  # The deployed class parses a column of vectors just as the audit does.
        is_same = (expected.astype(object) == read.astype(object)) | (expected.isna() & read.isna())
        if not is_same.all():
            return False
    return True


def _reading_code(plan: AuditPlan, table: Any) -> list[str]:
    """Return lines of Python that load exactly the audited rows into the variable `rows`.

    They read the `table`'s file with pandas if that has been tried and gives the same cells.
    Otherwise they take the rows from the audit's result.
    """
    fallback = ["rows = result.context()  # The result of audit_table, with this audit's options."]
    kept = set((plan.inputs.table.rows[plan.split.context_indices] - 1).tolist())
    dropped = [row for row in range(plan.inputs.table.rows_in_file) if row not in kept]
    if isinstance(table, pd.DataFrame) or len(dropped) > _MAX_DROPPED_ROWS:
        return fallback
    audited = plan.split.context.to_frame()
    reader, exact = _READERS[file_format(Path(table))]
    text_types = {str(name): "str" for name, cells in audited.items() if cells.dtype == "str"}
    # The simplest options that give the audited cells are the ones to print.
    candidates = [{"lines": True} if reader == "read_json" else {}, exact]
    if reader in ("read_csv", "read_excel"):
        candidates.append(
            exact | {"dtype": text_types, "keep_default_na": False, "na_values": [""]}
        )
    for options in candidates:
        try:
            rows = getattr(pd, reader)(table, **options).drop(index=dropped)
            is_same = _has_same_cells(rows, audited)
        except (ValueError, KeyError, Warning):
            continue
        if is_same:
            arguments = "".join(f", {name}={value!r}" for name, value in options.items())
            lines = [f"rows = pd.{reader}({os.fspath(table)!r}{arguments})"]
            if dropped:
                lines.append(_wrapped("rows = rows.drop(index=", dropped, ")"))
            return lines
    return fallback


def deploying_code(plan: AuditPlan, table: Any) -> str:
    """Return the Python that deploys the `plan`'s example store or vote on the `table`'s rows."""
    model = plan.prepared_model
    # Labels cannot move the scaling, so then `Retrieve` finds the same one by itself.
    fixes_scale = not plan.threat.only_changes_labels
    deployment = Deployment.of(model, plan.split.context, fixes_scale=fixes_scale)
    inner = model
    while isinstance(inner, Wrapper):
        inner = inner.member
    return "\n".join(deployment.code(_reading_code(plan, table), inner.name))
