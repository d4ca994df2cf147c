"""How to deploy an audited store or vote: as an estimator to fit, and as Python to print."""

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
from iclaudit.audit.workflow.plan import Plan
from iclaudit.tables.context import Context
from iclaudit.tables.files import file_format

_WIDTH = 96
_MOST_ROWS_DROPPED = 30
# By the file's format: pandas' reader, and what makes it keep each cell as it is written.
_READERS: dict[str, tuple[str, dict[str, Any]]] = {
    "delimited": ("read_csv", {"float_precision": "round_trip"}),
    "workbook": ("read_excel", {}),
    "json": ("read_json", {"lines": True, "precise_float": True, "dtype": False}),
    "parquet": ("read_parquet", {}),
}


@dataclasses.dataclass(frozen=True)
class Deployment:
    """An unfitted `Retrieve` or `Vote`, and how it is fitted on a DataFrame of the audited rows.

    Attributes:
        categories: The fixed values of each categorical column, and of a label of classes.
        form: How a voting estimator takes the features, if not as a DataFrame.
    """

    estimator: Retrieve | Vote
    features: list[str]
    label: str
    source: str | None
    categories: dict[str, list[Any]]
    form: type[input_formats.InputFormat] = input_formats.InputFormat

    @classmethod
    def of(cls, model: Model, context: Context, *, fixes_scale: bool = True) -> "Deployment":
        """Describes the audited `model`, which is a store or a vote, bound to its `context`."""
        categories = {c.name: list(c.values[: c.declared]) for c in context.features if c.declared}
        form = input_formats.InputFormat
        estimator: Retrieve | Vote
        if isinstance(model, VoteModel):
            estimator = Vote.unfitted(model)
            if model.voter.estimator:
                used = model.voter.estimator.deployed_format
                form = type(used)
                is_recoded = form in (input_formats.CategoricalFormat, input_formats.OneHotFormat)
                categories = used.categories(context.features) if is_recoded else {}
        else:
            assert isinstance(model, RetrievalModel)
            estimator = Retrieve.unfitted(model, model.scale if fixes_scale else model.given_scale)
        if context.classes:
            categories[context.label.name] = list(context.classes)
        source = context.sources.column.name if context.sources else None
        features = [column.name for column in context.features]
        return cls(estimator, features, context.label.name, source, categories, form)

    def _with_categories(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A value that is not among a column's categories becomes a missing one."""
        typed = {
            name: rows[name].astype("category").cat.set_categories(values)
            for name, values in self.categories.items()
            if name in rows  # Queries have no label.
        }
        return pd.DataFrame({name: typed.get(name, rows[name]) for name in rows})

    def x_of(self, rows: pd.DataFrame) -> Any:
        """Returns the features of these rows as `predict` takes them."""
        if self.form is input_formats.InputFormat:
            return rows[self.features]
        if self.form is input_formats.SeriesFormat:
            return rows[self.features[0]]
        x = self._with_categories(rows)[self.features]
        if self.form is input_formats.CategoricalFormat:
            return x
        return pd.get_dummies(x).to_numpy(float)

    def fit(self, estimator: Retrieve | Vote, rows: pd.DataFrame) -> Any:
        """Fits the `estimator` on these rows, as the lines of `code` do."""
        typed = self._with_categories(rows)
        y = typed[self.label] if self.label in self.categories else rows[self.label].astype(float)
        return estimator.fit(self.x_of(typed), y, source=self.source and rows[self.source])

    def code(self, reading: list[str], estimator_name: str) -> Iterator[str]:
        """Yields the lines of Python that deploy it.

        Args:
            reading: The lines that put the audited rows in `rows`.
            estimator_name: What the user called their own model.
        """
        own: dict[str, str] = {}
        constructor = _constructor(self.estimator, own, estimator_name)
        yield "import iclaudit, pandas as pd"
        yield from (f"# {name} is your own {what}." for name, what in own.items())
        yield from reading
        for name, values in self.categories.items():
            yield _wrapped(f"rows[{name!r}] = pd.Categorical(rows[{name!r}], ", values, ")")
        if self.form is input_formats.SeriesFormat:
            yield f"x = rows[{self.features[0]!r}]"
        else:
            yield _wrapped("x = rows[", self.features, "]")
        if self.form is input_formats.OneHotFormat:
            yield "x = pd.get_dummies(x).to_numpy(float)  # Give queries the same categories."
        elif self.form is input_formats.ArrayFormat:
            yield "x = x.to_numpy(float)"
        y = f"rows[{self.label!r}]" + ("" if self.label in self.categories else ".astype(float)")
        source = f", source=rows[{self.source!r}]" if self.source else ""
        yield f"model = {constructor}"
        yield f"model.fit(x, {y}{source})"


def _wrapped(before: str, value: Any, after: str) -> str:
    text = pprint.pformat(value, width=max(_WIDTH - len(before), 40), compact=True)
    return before + text.replace("\n", "\n" + " " * len(before)) + after


def _literal(value: Any, name: str, own: dict[str, str], what: str) -> str:
    """Spells a value as Python. One that cannot be spelled gets a `name`, which `own` explains."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    # An address may hold a token, so no output shows it.
    if name != "base_url" and (value is None or isinstance(value, str | int | float)):
        return repr(value)
    own[name] = what
    return name


def _constructor(model: Any, own: dict[str, str], name: str) -> str:
    if type(model) not in (Retrieve, Vote):
        return _literal(model, "estimator", own, f"model, {name!r}")
    if isinstance(model, Vote):
        arguments = [_constructor(model.estimator, own, name), str(model.parts)]
    else:
        arguments = [_constructor(model.model, own, name), str(model.k)]
        if model.embed is not None:
            arguments.append(f"embed={_literal(model.embed, 'embed', own, 'embedding')}")
        if model.order != "nearest_first":
            arguments.append(f"order={model.order!r}")
        if model.scale is not None:
            arguments.append(f"scale={dict(model.scale)!r}")
    if model.options:
        pairs = (f"{k!r}: {_literal(v, k, own, f'--{k}')}" for k, v in model.options.items())
        arguments.append(f"options={{{', '.join(pairs)}}}")
    return f"iclaudit.{type(model).__name__}({', '.join(arguments)})"


def _gives(rows: pd.DataFrame, audited: pd.DataFrame) -> bool:
    """Whether pandas' reading of the file has exactly the audited cells."""
    if len(rows) != len(audited) or not set(audited) <= set(rows):
        return False
    for name, cells in audited.items():
        mine, theirs = cells.reset_index(drop=True), rows[name].reset_index(drop=True)
        if hasattr(mine.iloc[0], "shape") and mine.iloc[0].shape:  # Vectors, which both parse.
            continue
        is_same = (mine.astype(object) == theirs.astype(object)) | (mine.isna() & theirs.isna())
        if not is_same.all():
            return False
    return True


def _reading(plan: Plan, table: Any) -> list[str]:
    """Returns lines that read the audited rows. Any that read the file have been tried."""
    fallback = ["rows = result.context()  # The result of audit_table, with this audit's options."]
    kept = set((plan.inputs.table.rows[plan.split.inside] - 1).tolist())
    dropped = [row for row in range(plan.inputs.table.rows_in_file) if row not in kept]
    if isinstance(table, pd.DataFrame) or len(dropped) > _MOST_ROWS_DROPPED:
        return fallback
    audited = plan.split.context.to_frame()
    reader, exact = _READERS[file_format(Path(table))]
    words = {str(name): "str" for name, cells in audited.items() if cells.dtype == "str"}
    tries = [{"lines": True} if reader == "read_json" else {}, exact]
    if reader in ("read_csv", "read_excel"):
        tries.append(exact | {"dtype": words, "keep_default_na": False, "na_values": [""]})
    for options in tries:
        try:
            is_same = _gives(getattr(pd, reader)(table, **options).drop(index=dropped), audited)
        except (ValueError, KeyError, Warning):
            continue
        if is_same:
            arguments = "".join(f", {name}={value!r}" for name, value in options.items())
            lines = [f"rows = pd.{reader}({os.fspath(table)!r}{arguments})"]
            return lines + [_wrapped("rows = rows.drop(index=", dropped, ")")] * bool(dropped)
    return fallback


def deploying_code(plan: Plan, table: Any) -> str:
    """Returns the Python that deploys the `plan`'s store or vote, on the rows of `table`."""
    model = plan.bound_model
    # Labels cannot move the scaling, so then `Retrieve` finds the same one by itself.
    fixes_scale = not plan.threat.only_changes_labels
    deployment = Deployment.of(model, plan.split.context, fixes_scale=fixes_scale)
    inner = model
    while isinstance(inner, Wrapper):
        inner = inner.member
    return "\n".join(deployment.code(_reading(plan, table), inner.name))
