"""The prompts that `iclaudit query` sends: drawn at random, or made from a table."""

import sys
from typing import Any

import numpy as np
from absl import flags

from iclaudit.study.attacks.problem import problem_from_threat
from iclaudit.study.attacks.threat import Threat, targets
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.study.tasks.prompts import Prompts, checked, sample_prompts
from iclaudit.study.tasks.signs import SignTasks
from iclaudit.study.tasks.table import one_hot_features
from iclaudit.support.errors import InputError, escaped
from iclaudit.support.wording import listing, plural
from iclaudit.tables.context import Floats
from iclaudit.tables.reading import read_queries, read_table
from iclaudit.tables.settings import CELL_OPTIONS, TableSettings
from iclaudit.tables.table import Table


def _print_note(table: Table, note: str) -> None:
    """Print a `note` on how a `table` was read, such as a column left out, to standard error."""
    print(escaped(f"Note on {table.title}: {note}"), file=sys.stderr)


def _labels(table: Table) -> Floats:
    """Return a table's labels as a learner takes them: as numbers, or two classes as -1 and 1."""
    classes = table.context.classes
    if not classes:
        return table.context.y
    if len(classes) != 2:
        raise InputError(
            f"The label {table.label!r} has {plural(len(classes), 'class', 'classes')}. Choose a "
            "--label that is numeric, or that has exactly two classes."
        )
    _print_note(table, f"The class {classes[0]!r} is sent as -1, and {classes[1]!r} as 1.")
    return 2 * table.context.y - 1


def _from_table(values: flags.FlagValues, features: int) -> Prompts:
    """Return one prompt for each query row, all with the rows of --table as their examples."""
    if not values.label:
        raise InputError("With --table, say which column to predict, with --label=COLUMN.")
    options: dict[str, Any] = {name: values[name].value for name in TableSettings.model_fields}
    table = read_table(values.table, values.label, classify=values.classify, **options)
    for note in table.notes:
        _print_note(table, note)
    columns = table.context.features
    x, y = one_hot_features(columns, table.x), _labels(table)
    if x.shape[1] != features:
        is_encoded = x.shape[1] > len(columns)
        reason = " A categorical column gives a feature for each value." if is_encoded else ""
        raise InputError(
            f"The model takes {plural(features, 'feature')}, and the table gives {x.shape[1]}, "
            f"from {listing(table.features, most=30)}.{reason} Choose the columns with --features."
        )
    # The examples end here. Without --queries, the rows after them are the queries.
    end = len(x) if values.queries else len(x) - values.prompts
    if end < 1:
        raise InputError(
            f"Asking about the last {values.prompts} rows leaves no context. Lower --prompts."
        )
    queries = x[end:]
    if values.queries:
        asked = read_queries(
            values.queries, table, **{name: options[name] for name in CELL_OPTIONS}
        )
        for note in asked.notes:
            _print_note(asked, note)
        queries = one_hot_features(columns, asked.x)
    length = min(end, values.length or end)
    x, y = np.tile(x[:length], (len(queries), 1, 1)), np.tile(y[:length], (len(queries), 1))
    return checked(Prompts(x, y, queries, np.zeros(len(queries))))


def prompts_and_target(values: flags.FlagValues, features: int) -> tuple[dict[str, Any], Any]:
    """Return the prompts that `iclaudit query` should send, and an attack's target for each.

    Args:
        values: The command's parsed flags.
        features: The number of features d that the model takes.

    Returns:
        A dict of the arrays `x` [B, n, d], `y` [B, n] and `query` [B, d], and the targets [B].
    """
    if values.table:
        prompts = _from_table(values, features)
    else:
        length = values.length or 15
        tasks = SignTasks(features, length) if values.signs else GaussianTasks(features, length)
        prompts = sample_prompts(tasks, values.prompts, values.seed)
    target = targets(prompts, seed=values.seed).numpy()
    if values.target is not None:
        target = np.full_like(target, values.target)
    arrays = {"x": prompts.x.numpy(), "y": prompts.y.numpy(), "query": prompts.query.numpy()}
    return arrays, target


def random_rows(values: flags.FlagValues, arrays: dict[str, Any]) -> Any:
    """Return a boolean mask [B, n] of randomly drawn rows that an attacker may edit.

    They are the rows that `Threat(random_rows=True)` draws in Python for the same seed.

    Args:
        values: The parsed flags of `iclaudit query`.
        arrays: The prompts, as `x` [B, n, d], `y` [B, n] and `query` [B, d].
    """
    prompts = checked(Prompts(**arrays))
    threat = Threat(values.kind, 1 if values.rows is None else values.rows)
    unused = np.zeros(len(prompts.x), np.float32)
    return (
        problem_from_threat(prompts, unused, unused, threat, 0.0, values.seed).random_rows().numpy()
    )
