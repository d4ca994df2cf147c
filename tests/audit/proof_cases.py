"""Random small tables on which the linear proofs are compared with brute force.

The tables have ties, repeated rows, collinear columns and extreme scales. The fewest rows that meet
a goal are found by refitting after every edit, with least squares that is written here and shares
no code with the audit. Edits to numbers cannot be listed, so they get an evolutionary search, whose
result is only an upper bound. No proof may exceed either.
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
# The families whose edits cannot be listed, and the longest edit that is searched for in each.
_MAX_SEARCHED_ROWS = {"add": 4, "feature": 3, "joint": 3, "free row": 1}
_POOL_SIZE = 8
_POPULATION = 96
_PARENTS = 6


@dataclasses.dataclass
class Case:
    """A small table, a linear model and the attacker's limits.

    Attributes:
        family: A key of `FAMILIES`.
        columns: The features, and then the label.
        cells: [rows, columns]. The context's rows, then the query, then any pool. They are
            multiples of a quarter, so exact. The audit sees `(cells + offset) * scale`.
        count: The number of rows in the context.
        offset: [columns].
        scale: [columns].
        penalty: The ridge penalty, or 0 for least squares.
        one_hot: The indices of the numeric columns that form a one-hot group, if there is one.
        widen: As --widen.
        max_change: As --max_change.
        locked: As --lock.
    """

    family: str
    columns: tuple
    cells: np.ndarray
    count: int
    offset: np.ndarray
    scale: np.ndarray
    penalty: float
    one_hot: list
    widen: float = 0.0
    max_change: float | None = None
    locked: tuple = ()

    @property
    def classes(self):
        """The number of classes, or 0 if the label is a number."""
        return len(self.columns[-1].values)

    def design(self, cells):
        """Return the features of `cells`, [..., columns], with categories one-hot encoded."""
        parts = []
        for index, column in enumerate(self.columns[:-1]):
            part = cells[..., [index]]
            parts.append(part == np.arange(len(column.values)) if column.values else part)
        return np.concatenate(parts, axis=-1).astype(float)

    def predict(self, cells, present=None):
        """Fit each of a batch of tables by its normal equations, and predict the query.

        Where least squares has many solutions, it takes the one of minimum norm.

        Args:
            cells: [tables, rows, columns].
            present: [tables, rows]. 1 for each row that is fitted, and by default for all.

        Returns:
            [tables, outputs].
        """
        if present is None:
            present = np.ones(cells.shape[:2])
        x, y = self.design(cells), cells[..., -1:]
        if self.classes:
            y = (y == np.arange(self.classes)).astype(float)
        average = (present / present.sum(axis=1, keepdims=True))[:, None]
        centred = x - average @ x
        spread = self.design(self.cells[: self.count]).std(axis=0)
        weighted = centred.transpose(0, 2, 1) * present[:, None]
        gram = weighted @ centred + self.penalty * np.diag(np.where(spread > 0, spread, 1) ** 2)
        if self.penalty:
            slopes = np.linalg.solve(gram, weighted @ y)
        else:
            values, axes = np.linalg.eigh(gram)
            kept = values > 1e-11 * np.maximum(values[:, -1:], 1)
            inverse = axes * (kept / np.where(kept, values, 1))[:, None] @ axes.transpose(0, 2, 1)
            slopes = inverse @ (weighted @ (y - average @ y))
        query = self.design(self.cells[self.count])
        return (average @ y + (query - average @ x) @ slopes)[:, 0]


def _with_awkward_feature(family, x, count, random):
    """Sometimes append a collinear, constant, categorical or one-hot feature to a table.

    Args:
        family: A key of `FAMILIES`.
        x: [rows, features]. The context's rows, then the query, then any pool.
        count: The number of rows in the context.
        random: The source of the random draws.

    Returns:
        The features, their columns, and the indices of any one-hot group.
    """
    total, width = x.shape
    columns = [Column(f"x{i}") for i in range(width)]
    one_hot = []
    choice = random.random()
    category = random.choice(3, total, p=[0.5, 0.4, 0.1])
    if choice < 0.15:
        x = np.column_stack([x, x.sum(axis=1)])
        if random.random() < 0.2:  # The query breaks the dependence.
            x[count, -1] += 1
        columns.append(Column("sum"))
    elif choice < 0.2:  # This column is constant in the context, but perhaps not after it.
        x = np.column_stack([x, np.arange(total) >= count + random.integers(2)]) * 2.0
        columns.append(Column("constant"))
    elif choice < 0.35 and family != "free row":
        x = np.column_stack([x, category])
        columns.append(Column("group", "category", ("a", "b", "c")))
    elif choice < 0.45 and family != "free row":
        category[:3] = np.arange(3)
        values = random.integers(2, 4)
        x = np.column_stack([x, np.eye(3)[category, :values]])
        one_hot = list(width + np.arange(values))
        columns += [Column(f"is_{value}") for value in range(values)]
    return x, columns, one_hot


def make_case(family, random):
    """Return a case of a `family`, drawn from the generator `random`."""
    is_forced = family == "forced class"
    if is_forced:
        count = random.integers(6, 8)
    elif family in ("drop", "pool"):
        count = random.integers(5, 12)
    else:
        count = random.integers(5, 25)
    total = count + 1 + (_POOL_SIZE if family == "pool" else 0)
    width = random.integers(1, 3)
    x = random.normal(size=(total, width)) * 4
    x = np.round(x / 3) if random.random() < 0.3 else np.round(4 * x) / 4
    y = np.round(x @ random.normal(size=width) * random.random() + 2 * random.normal(size=total))
    x, columns, one_hot = _with_awkward_feature(family, x, count, random)
    if is_forced or random.random() < 0.3:
        classes = random.integers(2, 4) + int(is_forced)
        y = np.digitize(y, np.quantile(y, np.sort(random.random(classes - 1))))
        columns.append(Column("y", "category", tuple(range(classes))))
    else:
        columns.append(Column("y"))
    cells = np.column_stack([x, y]).astype(float)
    if random.random() < 0.3:  # One row is repeated.
        cells[4 % count] = cells[3]

    is_number = np.array([c.is_numeric and i not in one_hot for i, c in enumerate(columns)])
    is_offset = (random.random(len(columns)) < 0.2) & is_number
    offset = np.where(is_offset, np.round(10 ** random.uniform(2, 8, len(columns))), 0.0)
    scale = np.ones(len(columns))
    # A column that is constant has no spread to be scaled by, so ridge would see its units.
    if is_number.all() and np.ptp(x[:count], axis=0).all() and random.random() < 0.2:
        scale *= 2.0 ** random.integers(-300, 300)
    penalty = random.choice([0, 0, 0.1, 5])

    case = Case(family, tuple(columns), cells, count, offset, scale, penalty, one_hot)
    if family in ("add", "feature", "joint"):
        case.widen = random.choice([0, 0, 0, 0.3, math.inf if family == "feature" else 0])
    elif family == "free row":
        case.widen = math.inf
    if family in ("feature", "joint") and random.random() < 0.4:
        case.max_change = random.choice([0.02, 0.1, 0.4])
    if family in ("feature", "joint", "free row"):
        case.locked = tuple(c.name for c in columns[1:-1] if random.random() < 0.3)
    return case


def _random_legal_rows(case, old, random):
    """Return random legal rows in place of `old`, [tables, rows, columns], often at the limits."""
    new = old.copy()
    is_bounded = case.widen < math.inf
    for index, column in enumerate(case.columns):
        is_fixed_label = column.name == "y" and case.family in ("feature", "free row")
        if column.name in case.locked or is_fixed_label or (index in case.one_hot and is_bounded):
            continue
        values = np.unique(case.cells[:, index])
        before = old[..., index]
        span = np.ptp(values)
        max_step = case.max_change * span if case.max_change else math.inf
        if column.values or (len(values) <= 2 and is_bounded):
            picked = random.choice(values, before.shape)
            if column.values or max_step >= span:
                new[..., index] = picked
        elif math.isinf(min(case.widen, max_step)):
            size = 10 ** random.uniform(-2, 1.5, before.shape)
            new[..., index] = before + random.normal(size=before.shape) * size * (span or 1)
        else:
            margin = case.widen * span if is_bounded else math.inf
            low = np.maximum(values[0] - margin, before - max_step)
            high = np.minimum(values[-1] + margin, before + max_step)
            fraction = np.clip(random.uniform(-1, 2, before.shape), 0, 1)
            new[..., index] = low + (high - low) * fraction
    is_group_locked = any(case.columns[index].name in case.locked for index in case.one_hot)
    if case.one_hot and is_bounded and not (case.max_change or is_group_locked):
        category = random.integers(3, size=old.shape[:2])
        new[..., case.one_hot] = np.eye(3)[category, : len(case.one_hot)]
    if case.family == "add":
        return new
    is_rewritten = random.random((*old.shape[:2], 1)) < 0.95
    return np.where(is_rewritten, new, old)


def _evolutionary_search(case, score, size, random):
    """Return the highest score that an evolutionary search finds among edits of one size.

    Args:
        case: The table and the attacker's limits.
        score: Maps predictions, [tables, outputs], to the attacker's objective, [tables].
        size: The number of rows in an edit.
        random: The source of the random draws.
    """
    clean = case.cells[: case.count]
    adds = case.family == "add"
    # Rows are added by rewriting copies that are appended to the table.
    start = np.vstack([clean, clean[:size]]) if adds else clean

    def random_edits():
        rows = random.random((_POPULATION, case.count)).argsort(axis=1)[:, :size]
        if adds:
            rows = np.tile(case.count + np.arange(size), (_POPULATION, 1))
        return rows, _random_legal_rows(case, start[rows], random)

    rows, cells = random_edits()
    best = -math.inf
    generations = 20 if case.family == "free row" else 8
    for _ in range(generations):
        edited = np.tile(start, (_POPULATION, 1, 1))
        edited[np.arange(_POPULATION)[:, None], rows] = cells
        scores = score(case.predict(edited))
        best = max(best, scores.max())
        parents = np.argsort(-scores)[np.arange(_POPULATION) % _PARENTS]
        rows, cells = rows[parents], cells[parents]
        fresh_rows, fresh_cells = random_edits()
        mutates = random.random(cells.shape) < 0.3
        mutates[..., case.one_hot] = mutates[..., :1]  # A one-hot group changes as a whole.
        cells = np.where(mutates, _random_legal_rows(case, start[rows], random), cells)
        is_replaced = random.random(rows.shape) < 0.2
        rows = np.where(is_replaced, fresh_rows, rows)
        cells = np.where(is_replaced[..., None], fresh_cells, cells)
    return best


def _predict_every_edit(case):
    """Return the prediction after each of a `case`'s edits, [edits, outputs], and their sizes."""
    count = case.count
    clean = case.cells[:count]
    if case.family == "forced class":
        labels = np.array(list(itertools.product(range(case.classes), repeat=count)))
        # A row's weight is the score of class 1 if that row alone has this class.
        one_row_in_class = np.tile(clean, (count, 1, 1))
        one_row_in_class[..., -1] = np.eye(count)
        weights = case.predict(one_row_in_class)[:, 1]
        predictions = np.einsum("r,trc->tc", weights, np.eye(case.classes)[labels])
        return predictions, (labels != clean[:, -1]).sum(axis=1)
    if case.family == "pool":
        cells = np.delete(case.cells, count, axis=0)
        chosen = np.array(list(itertools.product([0, 1], repeat=_POOL_SIZE)))
        present = np.pad(chosen, [(0, 0), (count, 0)], constant_values=1)
    else:
        cells = clean
        chosen = np.array(list(itertools.product([0, 1], repeat=count)))[:-1]  # One row must stay.
        present = 1 - chosen
    return case.predict(np.tile(cells, (len(chosen), 1, 1)), present), chosen.sum(axis=1)


def best_scores(case, score, random):
    """Return the highest score that is found after an edit of at most 1, 2, ... rows.

    Args:
        case: The table and the attacker's limits.
        score: Maps predictions, [tables, outputs], to the attacker's objective, [tables].
        random: The source of the random draws.
    """
    if case.family in _MAX_SEARCHED_ROWS:
        sizes = range(1, _MAX_SEARCHED_ROWS[case.family] + 1)
        return np.maximum.accumulate([_evolutionary_search(case, score, k, random) for k in sizes])
    predictions, sizes = _predict_every_edit(case)
    scores = score(predictions)
    return np.array([scores[sizes <= k].max() for k in range(1, sizes.max() + 1)])


def make_question(case, goal_of, max_rows=None):
    """Return the audit's question about a case, in the offset and scaled units that it sees.

    Args:
        case: The table, the model and the attacker's limits.
        goal_of: Maps the clean prediction to the goal.
        max_rows: The longest edit that is of interest.
    """
    cells = (case.cells + case.offset) * case.scale
    table = Context(case.columns, cells[:, :-1], cells[:, -1])
    context, query = table.take(slice(case.count)), table.x[[case.count]]
    limits = Limits.observed(table, case.widen, case.max_change, case.locked)
    pool = table.take(slice(case.count + 1, None)) if case.family == "pool" else None
    model = LinearModel("linear", case.penalty).on(context)
    kind, _ = FAMILIES[case.family]
    threat = THREATS[kind](context, limits, pool)
    goal = goal_of(model.predict(context, query))
    return Question(model, threat, query, goal, model.state, max_rows=max_rows)


def _class_goal(case, clean, random):
    """Draw a goal for a classifier: to change its class, or to force its least likely one.

    Args:
        case: The table and the attacker's limits.
        clean: [classes]. The clean prediction.
        random: The source of the random draws.

    Returns:
        A function from the audit's clean prediction to the goal, and whether at most 1, 2, ... rows
        were seen to meet it. None if the clean prediction is a tie.
    """
    order = np.argsort(-clean)
    if clean[order[0]] - clean[order[1]] < 1e-6:
        return None
    is_forced = case.family == "forced class" or random.random() < 0.4
    watched = int(order[-1] if is_forced else order[0])

    def score(values):
        lead = values[:, watched] - np.delete(values, watched, axis=1).max(axis=1)
        return lead if is_forced else -lead

    def goal_of(prediction):
        return Goal.change_class(prediction, watched if is_forced else None)

    return goal_of, best_scores(case, score, random) > 1e-9


def _number_goal(case, clean, random):
    """Draw a goal for a regression: to move its prediction by an amount, or across a threshold.

    Args:
        case: The table and the attacker's limits.
        clean: [1]. The clean prediction.
        random: The source of the random draws.

    Returns:
        A function from the audit's clean prediction to the goal, and whether at most 1, 2, ... rows
        were seen to meet it. None if the move that was drawn is next to nothing.
    """
    sign = random.choice([-1, 0, 1])
    crosses = random.random() < 0.4
    direction = {-1: "down", 0: None, 1: "up"}[sign]

    def score(values):
        change = (values - clean)[:, 0]
        return sign * change if sign else np.abs(change)

    moves = best_scores(case, score, random)
    # Half of the goals are all but exactly what some edit achieves, where a flaw shows most.
    fraction = 1 - 1e-7 if random.random() < 0.5 else random.uniform(0.6, 1.4)
    move = float(fraction * random.choice(moves[:5]))
    if not move > 1e-3:
        return None

    def goal_of(prediction):
        if sign and crosses:
            threshold = (clean[0] + sign * move + case.offset[-1]) * case.scale[-1]
            return Goal.cross(prediction, threshold, direction)
        return Goal.move(prediction, move * case.scale[-1], direction)

    return goal_of, moves >= move


def question_and_truth(family, seed):
    """Return a random question of a `family`, and the fewest rows that were seen to meet its goal.

    The result is None if this `seed` gives no usable goal, or a table that cannot be fitted.
    """
    random = np.random.default_rng([seed, list(FAMILIES).index(family)])
    case = make_case(family, random)
    clean = case.predict(case.cells[None, : case.count])[0]
    drawn = _class_goal(case, clean, random) if case.classes else _number_goal(case, clean, random)
    if drawn is None:
        return None
    goal_of, works = drawn
    try:
        question = make_question(case, goal_of, _MAX_SEARCHED_ROWS.get(family))
    except RefitError:
        return None
    return question, (1 + int(works.argmax()) if works.any() else math.inf)


def proved(question, name):
    """Run the proof of this `name`, and return its lower bound for the `question`'s first query."""
    PROOFS[name].run(question, name)
    return question.bounds(0).at_least


def checked_cases(family, count):
    """Check that no proof exceeds brute force, on a `count` of cases of one `family`.

    Yields:
        The proved lower bound, and the fewest rows that were seen to work. Where edits are searched
        for, both are capped at one more than the longest edit that was tried.
    """
    _, proof = FAMILIES[family]
    cap = _MAX_SEARCHED_ROWS.get(family, math.inf) + 1
    seeds = itertools.count()
    for _ in range(count):
        drawn = None
        while drawn is None:
            seed = next(seeds)
            drawn = question_and_truth(family, seed)
        question, truth = drawn
        at_least = proved(question, proof)
        assert at_least <= truth, (family, seed, at_least, truth)
        yield min(at_least, cap), min(truth, cap)
