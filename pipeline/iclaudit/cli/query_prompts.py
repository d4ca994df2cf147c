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
from iclaudit.support.errors import InputError
from iclaudit.support.wording import listing, plural
from iclaudit.tables.reading import read_queries, read_table
from iclaudit.tables.table import Table


def _print_notes(table: Table) -> None:
    """Print the reader's notes on a table, such as the columns it left out, to standard error."""
    for note in table.notes:
        print(f"Note on {table.title}: {note}", file=sys.stderr)


def _from_table(values: flags.FlagValues, features: int) -> Prompts:
    """Return one prompt for each query row, all with the rows of --table as their examples."""
    if not values.label:
        raise InputError("With --table, say which column to predict, with --label=COLUMN.")
    table = read_table(values.table, values.label, values.features, decimal=values.decimal)
    assert table.y is not None
    _print_notes(table)
    found = table.x.shape[1]
    if found != features:
        is_encoded = found > len(table.features)
        reason = " A column that is not numeric can give several features." if is_encoded else ""
        raise InputError(
            f"The model takes {plural(features, 'feature')}, and the table gives {found}, from "
            f"{listing(table.features, most=30)}.{reason} Choose the columns with --features."
        )
    # The examples end here. Without --queries, the rows after them are the queries.
    end = len(table.x) if values.queries else len(table.x) - values.prompts
    if end < 1:
        raise InputError(
            f"Asking about the last {values.prompts} rows leaves no context. Lower --prompts."
        )
    queries = table.x[end:]
    if values.queries:
        asked = read_queries(values.queries, table, decimal=values.decimal)
        _print_notes(asked)
        queries = asked.x
    length = min(end, values.length or end)
    x = np.tile(table.x[:length], (len(queries), 1, 1))
    y = np.tile(table.y[:length], (len(queries), 1))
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
