"""Checks audits of small votes by brute force, with all but the hash implemented anew."""

import functools
import itertools
import math
import statistics
from typing import NamedTuple

import numpy as np
import pandas as pd

import iclaudit
from iclaudit.audit.families.ensemble import partition

KINDS = ["label", "drop", "pool", "add", "feature", "joint"]
_MOST_EDITS = 4000


def nearest(x, y, queries):
    """Predict the label of the first of the nearest rows, so that the rows' order matters."""
    return y[np.abs(x - queries[:, None]).sum(axis=2).argmin(axis=1)]


def choosy(x, y, queries):
    """Predict the nearest row's label, but fail on some parts and for some queries."""
    if len(y) == 2 or x[:, 0].max() < queries[:, 0].max() - 1:
        raise ValueError("too small")
    return nearest(x, y, queries)


def commonest(x, y, queries):
    values, counts = np.unique(y, return_counts=True)
    return np.full(len(queries), values[counts.argmax()])


def mean(x, y, queries):
    return np.full(len(queries), y.mean())


@functools.cache
def _keys(features):
    columns = (partition.number_keys(np.array([float(value)])) for value in features)
    return int(partition.row_keys(columns, 1).rough[0])


class Case(NamedTuple):
    """A small table with queries, the model that votes on it, and the attacker's goal."""

    rows: list  # Tuples of the features and the label.
    pool: list
    queries: np.ndarray
    member: object
    parts: int
    kind: str
    goal: dict

    def answers(self, rows):
        parts = [[] for _ in range(self.parts)]
        for row in sorted(rows, key=lambda row: (_keys(row[:-1]), row[-1])):
            parts[_keys(row[:-1]) % self.parts].append(row)
        classify = self.goal.get("classify", False)
        polls = [
            [_vote(self.member, tuple(part), tuple(query), classify) for part in parts if part]
            for query in self.queries
        ]
        return [_tally(poll, classify) for poll in polls]

    def succeeds(self, clean, answer):
        if answer is None:
            return False
        if "to" in self.goal:
            return answer == self.goal["to"]
        if "classify" in self.goal:
            return answer != clean
        direction = self.goal["direction"]
        if "threshold" in self.goal:
            up = clean < self.goal["threshold"] if direction is None else direction == "up"
            return (answer >= self.goal["threshold"]) == up
        moves = {"up": answer - clean, "down": clean - answer, None: abs(answer - clean)}
        return moves[direction] >= self.goal["move"]

    def _values(self, column):
        values = [row[column] for row in self.rows]
        two_or_classes = len(set(values)) <= 2 or (column == -1 and "classify" in self.goal)
        return sorted(set(values)) if two_or_classes else range(min(values), max(values) + 1)

    def edits(self, size):
        """Yield every table that an edit of `size` rows can give. All values are whole numbers."""
        rows, labels = self.rows, self._values(-1)
        places = list(itertools.product(*map(self._values, range(len(rows[0]) - 1))))
        anything = [(*place, label) for place in places for label in labels]
        if self.kind == "pool":
            yield from (rows + list(new) for new in itertools.combinations(self.pool, size))
        elif self.kind == "add":
            added = itertools.combinations_with_replacement(anything, size)
            yield from (rows + list(new) for new in added)
        elif self.kind == "drop":
            kept = len(rows) - size
            if kept > 0:
                yield from map(list, itertools.combinations(rows, kept))
        else:
            keeps = {"label": slice(-1), "feature": slice(-1, None), "joint": slice(0)}[self.kind]
            others = [[n for n in anything if n != r and n[keeps] == r[keeps]] for r in rows]
            for chosen in itertools.combinations(range(len(rows)), size):
                rest = [row for place, row in enumerate(rows) if place not in chosen]
                for new in itertools.product(*(others[place] for place in chosen)):
                    yield rest + list(new)


@functools.lru_cache(100_000)
def _vote(member, part, query, classify):
    """Return whether the `member` had to be run on a `part`, and its vote or None if it failed."""
    cells = np.array(part, float)
    if classify and len(set(cells[:, -1])) == 1:
        return False, cells[0, -1]
    try:
        return True, member(cells[:, :-1], cells[:, -1], np.array([query], float))[0]
    except ValueError:
        return True, None


def _tally(poll, classify):
    if {vote for asked, vote in poll if asked} == {None}:
        return None
    votes = [vote for _, vote in poll if vote is not None]
    return min(statistics.multimode(votes)) if classify else statistics.median(votes)


def small_case(seed):
    random = np.random.default_rng(seed)
    kind, classify = KINDS[seed % len(KINDS)], random.random() < 0.5
    values = [(8,), (3, 3), (4, 2)][random.integers(3)]
    labels, count = random.integers(2, 4 if classify else 5), random.integers(4, 11)
    cells = np.column_stack([random.integers(0, most, count + 6) for most in (*values, labels)])
    cells[random.random(len(cells)) < random.choice([0, 0.4, 0.8]), -1] = cells[0, -1]
    cells[1, -1] = (cells[0, -1] + 1) % labels
    cells[1, :-1] = (cells[0, :-1] + 1) % values
    if random.random() < 0.3:
        cells[2] = cells[3]
    rows = list(map(tuple, cells[:count].tolist()))
    present = sorted(set(cells[:count, -1].tolist()))
    pool = [(*row[:-1], int(random.choice(present))) for row in cells[count:].tolist()]
    direction = [None, "up", "down"][random.integers(3)]
    if classify:
        goal = {"classify": True} | ({"to": present[-1]} if random.random() < 0.4 else {})
    else:
        name = "move" if random.random() < 0.6 else "threshold"
        goal = {name: float(random.choice([0.3, 0.5, 1, 1.2, 1.7])), "direction": direction}
    member = [nearest, choosy, commonest if classify else mean][random.integers(3)]
    return Case(rows, pool, cells[-2:, :-1], member, int(random.integers(1, 10)), kind, goal)


def _brute_force(case, clean):
    """Return bounds on each query's rows needed, which are equal unless edits were too many."""
    truth = [0 if case.succeeds(each, each) else math.inf for each in clean]
    edits_left, longest = _MOST_EDITS, 6 if case.kind == "pool" else len(case.rows)
    for size in itertools.count(1):
        if (size > longest and case.kind != "add") or math.inf not in truth:
            return [(each, each) for each in truth]
        for rows in case.edits(size):
            for query, answer in enumerate(case.answers(rows)):
                if case.succeeds(clean[query], answer):
                    truth[query] = min(truth[query], size)
            edits_left -= 1
            if not edits_left or math.inf not in truth:
                return [(min(each, size), each) for each in truth]
    raise AssertionError


def _budget(seed, case):
    """Return a case's budget, at times so small that the proof can only count the votes."""
    if case.kind in ("add", "feature", "joint"):
        return 20
    return None if seed // len(KINDS) % 4 else 3


def check(seed):
    """Check the audit of one random vote against brute force.

    Returns:
        For each query: the kind of edit, the audit's two bounds, and those of brute force.
    """
    case = small_case(seed)
    names = [*"ab"[: case.queries.shape[1]], "y"]
    case = case._replace(queries=case.queries[[a is not None for a in case.answers(case.rows)]])
    if not len(case.queries):
        return []
    result = iclaudit.audit_table(
        pd.DataFrame(case.rows, columns=names),
        "y",
        model=case.member,
        features=names[:-1],
        queries=pd.DataFrame(case.queries, columns=names[:-1]),
        pool=pd.DataFrame(case.pool, columns=names) if case.kind == "pool" else None,
        kind="add" if case.kind == "pool" else case.kind,
        vote=case.parts,
        budget=_budget(seed, case),
        **case.goal,
    )
    clean, outcomes = case.answers(case.rows), []
    assert [query.prediction for query in result.queries] == clean, seed
    for query, (low, high) in zip(result.queries, _brute_force(case, clean), strict=True):
        at_least, at_most = (math.inf if n is None else n for n in (query.at_least, query.at_most))
        assert at_least <= high and low <= at_most, (seed, query, low, high)
        outcomes.append((case.kind, at_least, at_most, low, high))
    return outcomes
