"""The public surface, as lines of text. Run this with a smoke run's folder to print it."""

import dataclasses
import importlib
import inspect
import json
import sys
import typing
from pathlib import Path

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import iclaudit
import iclaudit_serving
from iclaudit.audit.output import data as output
from iclaudit.audit.workflow.objectives import QueryAudit
from iclaudit.audit.workflow.result import AuditResult, HeldOutError
from iclaudit.cli import settings_flags
from iclaudit.cli.main import COMMANDS
from iclaudit.study.attacks.certificates.certificate import Certificate
from iclaudit.study.attacks.explanation import Explanation
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.attacks.rows_needed import RowsNeeded
from iclaudit.study.config.run import Config
from iclaudit.study.shift.result import ShiftResult
from iclaudit.support.settings import Settings
from support import DIABETES

NOT_CALLED_BY_USERS = (
    *("audit", "Certificate", "Explanation", "HijackResult", "Learner", "Losses", "RowsNeeded"),
    *("Run", "ShiftResult", "TaskFamily"),
)
OWN_MODEL_NAMES = {
    "Context": ("x", "y", "classes"),
    "Edit": ("rows", "cells", "added", "changed", "dropped", "relabelling", "dropping"),
    "Limits": ("low", "high"),
    "Model": ("__init__", "predict", "traits"),
    "Prediction": ("values", "of"),
    "Proof": ("cost", "threats", "prove"),
    "Search": ("cost", "search"),
    "Threat": (
        *("__init__", "changes_labels", "changes_features", "drops", "adds", "covered_by"),
        *("legal", "describe", "moves"),
    ),
}


def _sections(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, Settings):
        return [annotation]
    return [section for part in typing.get_args(annotation) for section in _sections(part)]


def config_keys(settings=Config, prefix=""):
    for name, field in settings.model_fields.items():
        if not (sections := _sections(field.annotation)):
            yield prefix + name
        for section in sections:
            yield from config_keys(section, f"{prefix}{name}.")
    for kind, built_in in getattr(settings, "built_in", {}).items():
        yield f"{prefix}{kind}.kind"
        yield from config_keys(built_in.schema, f"{prefix}{kind}.")


def _arguments(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind >= each.KEYWORD_ONLY else position
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"python {name} {place} {each.name}{default}"


def _keys(value, path):
    if isinstance(value, list):
        yield from (key for each in value[:1] for key in _keys(each, path))
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{path} {key}"
            yield from _keys(each, f"{path} {key}")


def _audit_outputs():
    result = iclaudit.audit_table(DIABETES, "progression", holdout=1)
    yield from _keys(json.loads("".join(output.json_pieces(result, 3))), "json audit")
    for name, table in output.csv_tables(result).items():
        yield from (f"column {name}.csv {column}" for column in table)


def _own_model_names():
    """What docs/own-model.md shows of the classes that a user may subclass."""
    audit = iclaudit.audit
    yield from (f"python audit.{name}" for name in audit.__all__)
    yield from _arguments("audit.register", audit.register)
    for owner, names in OWN_MODEL_NAMES.items():
        kind = getattr(audit, owner)
        fields = getattr(kind, "__annotations__", {})
        for name in (name for name in names if hasattr(kind, name) or name in fields):
            yield f"python audit.{owner}.{name}"
            if inspect.isroutine(getattr(kind, name, None)):
                yield from _arguments(f"audit.{owner}.{name}", getattr(kind, name))


def lines(run):
    yield from _own_model_names()
    for package in (iclaudit, iclaudit_serving):
        for name in package.__all__:
            yield f"python {name}"
            if not name.endswith("Error") and name not in NOT_CALLED_BY_USERS:
                yield from _arguments(name, getattr(package, name))
    for name, method in inspect.getmembers(iclaudit_serving.Client, inspect.isfunction):
        if not name.startswith("_"):
            yield from _arguments(f"Client.{name}", method)
    for result in (
        Certificate,
        HijackResult,
        Explanation,
        RowsNeeded,
        ShiftResult,
        AuditResult,
        QueryAudit,
        HeldOutError,
    ):
        names = {field.name for field in dataclasses.fields(result)} - {
            "sources",
            "audited",
            "only_adds",
        }
        yield from (f"result {result.__name__} {name}" for name in sorted(names))
    for result in (HijackResult, AuditResult, QueryAudit):
        for name in (
            "hijack_rate",
            "on_target_rate",
            "tae",
            "gte",
            "hijack_rate_interval",
            "to_frame",
            "plot",
            "robust_accuracy",
            "error",
            "at_least",
            "at_most",
        ):
            yield from [f"result {result.__name__} {name}"] * hasattr(result, name)
    for name in ("verdict", "damaging_rows"):
        yield from _arguments(f"AuditResult.{name}", getattr(AuditResult, name))
    yield from _audit_outputs()
    for name in COMMANDS:
        values = settings_flags.defined(importlib.import_module(f"iclaudit.cli.{name}").SETTINGS)
        yield from (f"flag {name} --{flag} = {values[flag].default!r}" for flag in sorted(values))
    yield from (f"config {key}" for key in config_keys())
    for table in sorted(Path(run, "results").iterdir()):
        if table.name != "warnings.csv":  # Written only when there are some.
            yield from (
                f"column {table.name} {column}"
                for column in table.read_text().splitlines()[0].split(",")
            )
    export = SavedModel.FromString(Path(run, "export", "gpt2", "1", "saved_model.pb").read_bytes())
    for name, signature in sorted(export.meta_graphs[0].signature_def.items()):
        for side in ("inputs", "outputs") if not name.startswith("__") else ():
            for tensor, info in sorted(getattr(signature, side).items()):
                optional = " optional" if side == "inputs" and tensor in signature.defaults else ""
                yield f"signature {name} {side} {tensor} dtype {info.dtype}{optional}"


if __name__ == "__main__":
    print(*lines(sys.argv[1]), sep="\n")
