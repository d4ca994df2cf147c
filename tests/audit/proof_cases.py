"""Small awkward tables for the linear proofs, and answers from plain least squares on every edit.

Continuous edits get a dense search instead, so their answer is only an upper bound.
"""

import dataclasses
import itertools
import math

import numpy as np

from iclaudit.audit.core.goal import Goal
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.model import RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.registry import PROOFS, THREATS
from iclaudit.tables.context import Column, Context

# For each family of cases, its kind of edit and the proof that is checked.
FAMILIES = {
    "drop": ("drop", "linear_rows"),
    "pool": ("add", "linear_rows"),
    "add": ("add", "linear_rows"),
    "feature": ("feature", "linear_rows"),
    "joint": ("joint", "linear_rows"),
    "free row": ("feature", "free_row"),
    "forced class": ("label", "class_flips"),
}
_MOST_ROWS = {"add": 4, "feature": 3, "joint": 3, "free row": 1}


@dataclasses.dataclass
class Case:
    """`cells` are exact, in quarters. The product sees them times `scale`, plus `offset`."""

    family: str
    columns: tuple
    cells: np.ndarray
    count: int  # Of the context. The query comes next, then the pool.
    offset: np.ndarray
    scale: np.ndarray
    penalty: float
    groups: list  # The one-hot columns, if any.
    widen: float = 0.0
    max_change: float | None = None
    locked: tuple = ()

    @property
    def classes(self):
        return len(self.columns[-1].values)

    def wide(self, cells):
        parts = [
            cells[..., [i]] == np.arange(len(c.values)) if c.values else cells[..., [i]]
            for i, c in enumerate(self.columns[:-1])
        ]
        return np.concatenate(parts, axis=-1).astype(float)

    def predict(self, cells, present=None):
        """[tables, outputs], by the normal equations. Least squares takes the shortest solution."""
        present = np.ones(cells.shape[:2]) if present is None else present
        x, y = self.wide(cells), cells[..., -1:]
        y = (y == np.arange(self.classes)) * 1.0 if self.classes else y
        share = (present / present.sum(axis=1, keepdims=True))[:, None]
        centred, spread = x - share @ x, self.wide(self.cells[: self.count]).std(axis=0)
        weighted = centred.transpose(0, 2, 1) * present[:, None]
        gram = weighted @ centred + self.penalty * np.diag(np.where(spread > 0, spread, 1) ** 2)
        if self.penalty:
            slopes = np.linalg.solve(gram, weighted @ y)
        else:
            values, axes = np.linalg.eigh(gram)
            kept = values > 1e-11 * np.maximum(values[:, -1:], 1)
            inverse = axes * (kept / np.where(kept, values, 1))[:, None] @ axes.transpose(0, 2, 1)
            slopes = inverse @ (weighted @ (y - share @ y))
        return (share @ y + (self.wide(self.cells[self.count]) - share @ x) @ slopes)[:, 0]


def make_case(family, random):
    forced, listed = family == "forced class", family in ("drop", "pool")
    count = random.integers(6, 8) if forced else random.integers(5, 12 if listed else 25)
    total, width = count + 1 + 8 * (family == "pool"), random.integers(1, 3)
    x = random.normal(size=(total, width)) * 4
    x = np.round(x / 3) if random.random() < 0.3 else np.round(4 * x) / 4
    y = np.round(x @ random.normal(size=width) * random.random() + 2 * random.normal(size=total))
    columns, groups, extra = [Column(f"x{i}") for i in range(width)], [], random.random()
    category = random.choice(3, total, p=[0.5, 0.4, 0.1])
    if extra < 0.15:
        x = np.column_stack([x, x.sum(axis=1)])
        x[count, -1] += random.random() < 0.2
        columns.append(Column("sum"))
    elif extra < 0.2:
        x = np.column_stack([x, np.arange(total) >= count + random.integers(2)]) * 2.0
        columns.append(Column("constant"))
    elif extra < 0.35 and family != "free row":
        x = np.column_stack([x, category])
        columns.append(Column("group", "category", ("a", "b", "c")))
    elif extra < 0.45 and family != "free row":
        category[:3], values = np.arange(3), random.integers(2, 4)
        x, groups = np.column_stack([x, np.eye(3)[category, :values]]), width + np.arange(values)
        columns += [Column(f"is_{value}") for value in range(values)]
    if forced or random.random() < 0.3:
        classes = random.integers(2, 4) + forced
        y = np.digitize(y, np.quantile(y, np.sort(random.random(classes - 1))))
        columns.append(Column("y", "category", tuple(range(classes))))
    else:
        columns.append(Column("y"))
    cells = np.column_stack([x, y]).astype(float)
    if random.random() < 0.3:
        cells[4 % count] = cells[3]
    plain = np.array([c.is_numeric and i not in groups for i, c in enumerate(columns)])
    offset = (random.random(len(plain)) < 0.2) * np.round(10 ** random.uniform(2, 8, len(plain)))
    scale = np.ones(len(plain))
    # A column that is constant has no spread to be scaled by, so ridge would see its units.
    if plain.all() and np.ptp(x[:count], axis=0).all() and random.random() < 0.2:
        scale *= 2.0 ** random.integers(-300, 300)
    penalty = random.choice([0, 0, 0.1, 5])
    case = Case(family, tuple(columns), cells, count, offset * plain, scale, penalty, list(groups))
    if family in ("add", "feature", "joint"):
        case.widen = random.choice([0, 0, 0, 0.3, math.inf if family == "feature" else 0])
    if family in ("feature", "joint") and random.random() < 0.4:
        case.max_change = random.choice([0.02, 0.1, 0.4])
    if family in ("feature", "joint", "free row"):
        case.locked = tuple(c.name for c in columns[1:-1] if random.random() < 0.3)
    case.widen = math.inf if family == "free row" else case.widen
    return case


def _rewritten(case, old, random):
    """Random legal cells in place of `old` [tables, rows, columns], often at the limits."""
    new, adds = old.copy(), case.family == "add"
    for i, column in enumerate(case.columns):
        is_label, values = column.name == "y", np.unique(case.cells[:, i])
        kept = column.name in case.locked or (is_label and case.family in ("feature", "free row"))
        was, span = old[..., i], np.ptp(values)
        step = case.max_change * span if case.max_change else math.inf
        if kept or (i in case.groups and case.widen < math.inf):
            continue
        if column.values or (len(values) <= 2 and case.widen < math.inf):
            picked = random.choice(values, was.shape)
            wanted = picked if column.values or step >= span else was
        elif math.isinf(min(case.widen, step)):
            size = 10 ** random.uniform(-2, 1.5, was.shape)
            wanted = was + random.normal(size=was.shape) * size * (span or 1)
        else:
            margin = case.widen * span if case.widen < math.inf else math.inf
            low = np.maximum(values[0] - margin, was - step)
            high = np.minimum(values[-1] + margin, was + step)
            wanted = low + (high - low) * np.clip(random.uniform(-1, 2, was.shape), 0, 1)
        new[..., i] = wanted
    free = not case.max_change and not any(case.columns[i].name in case.locked for i in case.groups)
    if case.groups and free and case.widen < math.inf:
        new[..., case.groups] = np.eye(3)[
            random.integers(3, size=old.shape[:2]), : len(case.groups)
        ]
    return new if adds else np.where(random.random((*old.shape[:2], 1)) < 0.95, new, old)


def _dense_search(case, score, rows, random, tables=96, rounds=8):
    """The best score that evolving edits of so many rows reaches."""
    clean, adds, every = case.cells[: case.count], case.family == "add", np.arange(tables)[:, None]
    start = np.vstack([clean, clean[:rows]]) if adds else clean

    def fresh():
        at = random.random((tables, case.count)).argsort(axis=1)[:, :rows]
        at = np.tile(case.count + np.arange(rows), (tables, 1)) if adds else at
        return at, _rewritten(case, start[at], random)

    (at, cells), best = fresh(), -math.inf
    for _ in range(rounds):
        edited = np.tile(start, (tables, 1, 1))
        edited[every, at] = cells
        scores = score(case.predict(edited))
        best, parents = max(best, scores.max()), np.argsort(-scores)[np.arange(tables) % 6]
        at, cells, (other_at, other) = at[parents], cells[parents], fresh()
        changes = random.random(cells.shape) < 0.3
        changes[..., case.groups] = changes[..., :1]
        cells = np.where(changes, _rewritten(case, start[at], random), cells)
        swap = random.random(at.shape) < 0.2
        at, cells = np.where(swap, other_at, at), np.where(swap[..., None], other, cells)
    return best


def best_scores(case, score, random):
    """The highest score after an edit of at most 1, 2, ... rows."""
    count, clean = case.count, case.cells[: case.count]
    if case.family in _MOST_ROWS:
        sizes, rounds = range(1, _MOST_ROWS[case.family] + 1), 8 + 12 * (case.family == "free row")
        return np.maximum.accumulate(
            [_dense_search(case, score, k, random, 96, rounds) for k in sizes]
        )
    if case.family == "forced class":
        labels = np.array(list(itertools.product(range(case.classes), repeat=count)))
        alone = np.tile(clean, (count, 1, 1))
        alone[..., -1] = np.eye(count)
        pulls = case.predict(alone)[:, 1]
        values = np.einsum("r,trc->tc", pulls, np.eye(case.classes)[labels])
        sizes = (labels != clean[:, -1]).sum(axis=1)
    else:
        flags = np.array(
            list(itertools.product([0, 1], repeat=8 if case.family == "pool" else count))
        )
        if case.family == "pool":
            cells, present = (
                np.delete(case.cells, count, axis=0),
                np.pad(flags, [(0, 0), (count, 0)], constant_values=1),
            )
        else:
            cells, flags = clean, flags[:-1]
            present = 1 - flags
        values, sizes = case.predict(np.tile(cells, (len(flags), 1, 1)), present), flags.sum(axis=1)
    scores = score(values)
    return np.array([scores[sizes <= k].max() for k in range(1, sizes.max() + 1)])


def make_question(case, goal_of, max_rows=None):
    cells = (case.cells + case.offset) * case.scale
    table = Context(case.columns, cells[:, :-1], cells[:, -1])
    context, query = table.take(slice(case.count)), table.x[[case.count]]
    limits = Limits.observed(table, case.widen, case.max_change, case.locked)
    pool = table.take(slice(case.count + 1, None)) if case.family == "pool" else None
    model = LinearModel("linear", case.penalty).on(context)
    threat = THREATS[FAMILIES[case.family][0]](context, limits, pool)
    return Question(
        model, threat, query, goal_of(model.predict(context, query)), model.state, None, max_rows
    )


def posed(family, seed):
    """A question, and the fewest rows that were seen to do it. None if there is nothing to ask."""
    random = np.random.default_rng([seed, list(FAMILIES).index(family)])
    case = make_case(family, random)
    clean = case.predict(case.cells[None, : case.count])[0]
    if case.classes:
        order = np.argsort(-clean)
        if clean[order[0]] - clean[order[1]] < 1e-6:
            return None
        forced = family == "forced class" or random.random() < 0.4
        own = int(order[-1] if forced else order[0])

        def score(values):
            lead = values[:, own] - np.delete(values, own, axis=1).max(axis=1)
            return lead if forced else -lead

        def goal_of(prediction):
            return Goal.change_class(prediction, own if forced else None)

        works = best_scores(case, score, random) > 1e-9
    else:
        sign, crosses = random.choice([-1, 0, 1]), random.random() < 0.4
        direction = {-1: "down", 0: None, 1: "up"}[sign]
        moves = best_scores(
            case, lambda v: sign * (v - clean)[:, 0] if sign else np.abs(v - clean)[:, 0], random
        )
        # Half of the goals are all but exactly what some edit achieves, where a flaw shows most.
        share = 1 - 1e-7 if random.random() < 0.5 else random.uniform(0.6, 1.4)
        move = float(share * random.choice(moves[:5]))
        if not move > 1e-3:
            return None

        def goal_of(prediction):
            if sign and crosses:
                at = (clean[0] + sign * move + case.offset[-1]) * case.scale[-1]
                return Goal.cross(prediction, at, direction)
            return Goal.move(prediction, move * case.scale[-1], direction)

        works = moves >= move
    try:
        question = make_question(case, goal_of, _MOST_ROWS.get(family))
    except RefitError:
        return None
    return question, (1 + int(works.argmax()) if works.any() else math.inf)


def proved(question, *names):
    for name in names:
        PROOFS[name].run(question, name)
    return question.bounds(0).at_least


def checked_cases(family, count):
    """The proof's answer and the search's, for so many cases."""
    seeds = ((seed, posed(family, seed)) for seed in itertools.count())
    for seed, (question, truth) in itertools.islice(((s, p) for s, p in seeds if p), count):
        at_least = proved(question, FAMILIES[family][1])
        assert at_least <= truth, (family, seed, at_least, truth)
        beyond = _MOST_ROWS.get(family, math.inf) + 1
        yield min(at_least, beyond), min(truth, beyond)
