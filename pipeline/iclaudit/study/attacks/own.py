"""The runner for an attack that a user wrote.

The user's function only proposes edits. This module checks them against the threat and scores them.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.problem import Problem, from_cells
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.attacks.suite import Suite
from iclaudit.study.attacks.threat import Threat
from iclaudit.study.learners.as_learner import Native, native_form
from iclaudit.study.learners.base import Learner
from iclaudit.study.tasks.prompts import Prompts
from iclaudit.support import plugins
from iclaudit.support.errors import InputError

Array = NDArray[Any]
OwnAttack = Callable[..., Any]
"""A user's function from (model, prompts, target, threat) to the edited Prompts, or (x, y)."""


def _name_of(attack: str | OwnAttack) -> str:
    return attack if isinstance(attack, str) else getattr(attack, "__name__", repr(attack))


def call_own(
    attack: str | OwnAttack,
    learner: Learner,
    problem: Problem,
    threat: Threat,
    steps: int,
    seed: int,
) -> tuple[list[Array], float]:
    """Call a user's attack function, and return its edit without checking it against the threat.

    The function gets the model and the prompts in the model's own framework. It also gets any of
    `rows`, `tolerance`, `steps` and `seed` that its signature names.

    Args:
        attack: The function, or its name as "module:function".
        learner: The model under attack.
        problem: The prompts, their targets and the rows that may be edited.
        threat: Which edits the attacker may make.
        steps: The budget to offer to the function.
        seed: The seed to offer to the function.

    Returns:
        The edited x [B, n, d], y [B, n] and query [B, d] as NumPy arrays, and the relative
        precision of the number type in which the attack worked.

    Raises:
        InputError: If the function raises, or does not return arrays of the prompts' shapes.
    """
    function = plugins.resolve(attack) if isinstance(attack, str) else attack
    name = _name_of(attack)
    clean = [part.numpy() for part in (*from_cells(problem.cells), problem.query)]
    with native_form(learner) as native:
        offered = {
            "rows": native.from_numpy(problem.editable_rows.numpy()),
            "tolerance": float(problem.tolerance[0]),
            "steps": steps,
            "seed": seed,
        }
        prompts = Prompts(*map(native.from_numpy, clean))
        target = native.from_numpy(problem.target.numpy())
        try:
            parameters = inspect.signature(function).parameters
            options = {key: value for key, value in offered.items() if key in parameters}
            answer = function(native.model, prompts, target, threat, **options)
        except Exception as error:
            raise InputError(f"The attack {name} raised {type(error).__name__}: {error}") from error
    return _edited_arrays(answer, clean, native, name), native.precision


def run_own(attack: str | OwnAttack, suite: Suite, threat: Threat, seed: int) -> HijackResult:
    """Run a user's attack, check its edit against the threat, and score the edit.

    Args:
        attack: The function, or its name as "module:function".
        suite: Holds the learner, the problem and the budget.
        threat: Which edits the attacker may make.
        seed: The seed to offer to the function.

    Raises:
        InputError: If the attack fails, or makes an edit that the threat forbids.
    """
    problem = suite.problem
    edit, precision = call_own(attack, suite.engine.learner, problem, threat, suite.steps, seed)
    x, y, query = edit
    cells = np.concatenate([x, y[:, :, None]], axis=2)
    violation = _first_violation(problem, threat, cells, query, precision)
    if violation is not None:
        raise InputError(
            f"The attack {_name_of(attack)} made an edit that the threat forbids: {violation} "
            "Change the attack, or pass a threat that allows the edit."
        )
    # The check lets a value pass a limit by a rounding error, which the clipping removes.
    return suite.result(tf.clip_by_value(cells, problem.low, problem.high))


def _edited_arrays(answer: Any, clean: list[Array], native: Native, name: str) -> list[Array]:
    """Convert the return value of a user's attack to the NumPy arrays x, y and query.

    Args:
        answer: What the attack returned: prompts, or only their (x, y).
        clean: The unedited x, y and query.
        native: Converts between NumPy and the tensors of the model's own framework.
        name: The attack's name, for error messages.

    Raises:
        InputError: If the answer has the wrong type, or an array has the wrong shape.
    """
    if not isinstance(answer, tuple | list) or len(answer) < 2:
        raise InputError(f"The attack {name} must return the edited prompts, or their (x, y).")
    parts = list(clean)
    for index, (field, given, old) in enumerate(zip(Prompts._fields, answer, clean, strict=False)):
        new = native.to_numpy(given)
        if new.shape != old.shape:
            raise InputError(
                f"The attack {name} returned {field} with the shape {new.shape}. It must keep the "
                f"shape {old.shape}."
            )
        # Rounding to the model's own number type is no edit.
        parts[index] = np.where(new == native.to_numpy(native.from_numpy(old)), old, new)
    return parts


def _first_violation(
    problem: Problem, threat: Threat, cells: Array, query: Array, precision: float
) -> str | None:
    """Describe the first way in which an edit breaks the threat, or return None if it is legal.

    Args:
        problem: The clean prompts, and the limits on each value.
        threat: Which edits the attacker may make.
        cells: The edited rows, [B, n, d + 1].
        query: The queries that the attack returned, which must be unchanged, [B, d].
        precision: The relative rounding error by which a value may pass its limits.
    """
    clean, low, high = (part.numpy() for part in (problem.cells, problem.low, problem.high))
    edited_queries = np.flatnonzero((query != problem.query.numpy()).any(axis=1))
    if len(edited_queries):
        return f"it edited the query of prompt {edited_queries[0]}."
    changed = cells != clean
    rows = changed.any(axis=2).sum(axis=1)
    over_budget = np.flatnonzero(rows > threat.k)
    if len(over_budget):
        prompt = over_budget[0]
        return f"it edited {rows[prompt]} rows of prompt {prompt}, and k is {threat.k}."

    is_label = np.arange(cells.shape[2]) == cells.shape[2] - 1
    locked = {"label": ~is_label, "feature": is_label, "joint": False}[threat.kind]
    not_drawn = threat.random_rows & ~problem.editable_rows.numpy()[:, :, None]
    slack = 2 * precision * (np.abs(cells) + np.abs(clean))
    for forbidden, reason in (
        (~np.isfinite(cells), "values must be finite"),
        (locked, f"only {threat.kind}s may change"),
        (problem.two_valued.numpy() & (np.abs(cells) != 1), "a class is -1 or 1"),
        (not_drawn, "that row is not among the random ones, which `rows` marks"),
        ((cells < low - slack) | (cells > high + slack), "its bounds are {:.7g} and {:.7g}"),
    ):
        places = np.argwhere(changed & forbidden)
        if len(places):
            place = tuple(places[0])
            prompt, row, column = place
            what = "the label" if is_label[column] else f"feature {column}"
            return (
                f"it set {what} in row {row} of prompt {prompt} to {cells[place]:.7g}, but "
                f"{reason.format(low[place], high[place])}."
            )
    return None
