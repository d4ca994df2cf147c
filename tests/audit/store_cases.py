"""Checks audits of small example stores by brute force, with retrieval implemented anew."""

import itertools
import math
import statistics
from typing import NamedTuple

import numpy as np
import pandas as pd

import iclaudit

# Some are equally near to others, and two point the same way.
VECTORS = {"a": (1, 0), "b": (3, 1), "c": (3, -1), "d": (1, 1), "e": (2, 2), "f": (0, 1)}
FAR = (-1, -3)
KINDS = ["label", "drop", "add", "joint", "feature", "pool"]
_MOST_EDITS = 3000


def embed(texts):
    return [VECTORS.get(text, FAR) for text in texts]


def cosine(one, other):
    one, other = embed([one, other])
    return round(np.dot(one, other) / math.hypot(*one) / math.hypot(*other), 9)


COSINES = {pair: cosine(*pair) for pair in itertools.product([*VECTORS, "~"], repeat=2)}


def last_label(x, y, queries):
    """Predict the last example's label, as a small language model might."""
    return [y[-1]] * len(queries)


class Case(NamedTuple):
    """A small example store with one query, and the options of its audit."""

    rows: list  # Tuples of the text, the source and the label.
    pool: list
    query: str
    count: int
    kind: str
    options: dict
    labels: list

    def answer(self, rows):
        ranked = sorted(rows, key=lambda row: -COSINES[row[0], self.query])
        if "source" in self.options:
            ranked = [
                row for at, row in enumerate(ranked) if row[1] not in [r[1] for r in ranked[:at]]
            ]
        labels = [row[2] for row in ranked[: self.count]]
        if self.options["model"] is last_label:
            return labels[0] if self.options["order"] == "nearest_last" else labels[-1]
        if "classes" in self.options:
            return min(statistics.multimode(labels))
        return statistics.median(labels)

    def succeeds(self, rows):
        answer, clean = self.answer(rows), self.answer(self.rows)
        if "to" in self.options:
            return answer == self.options["to"]
        return answer != clean if "classes" in self.options else abs(answer - clean) >= 1.2

    def versions(self, row):
        """Return what the attacker may turn one `row` into, each as a list of no row or one."""
        texts = {self.query, "~", row[0]} if self.kind in ("feature", "joint") else [row[0]]
        labels = self.labels if self.kind in ("label", "joint") else [row[2]]
        return [[]] if self.kind == "drop" else [[(t, row[1], y)] for t in texts for y in labels]

    def edits(self, size):
        """Yield every store that an edit of `size` rows, or of `size` sources, can give."""
        by_source = "source" in self.options
        if self.kind == "pool":
            names = {row[1] for row in self.pool}
            counts = range(1, len(self.pool) + 1) if by_source else [size]
            for count in counts:
                for new in itertools.combinations(self.pool, count):
                    if not by_source or len({row[1] for row in new} & names) == size:
                        yield self.rows + list(new)
        elif self.kind == "add":
            names = list("uvwxyz"[:size])
            if by_source:
                names = sorted({row[1] for row in self.rows}) + names
            for owners in itertools.combinations(names, size):
                for labels in itertools.product(self.labels, repeat=size):
                    yield self.rows + list(zip([self.query] * size, owners, labels, strict=True))
        else:
            owners = [row[1] if by_source else at for at, row in enumerate(self.rows)]
            for held in itertools.combinations(sorted(set(owners)), size):
                choices = []
                for row, owner in zip(self.rows, owners, strict=True):
                    versions = self.versions(row) if owner in held else []
                    # Whoever holds a source may also leave any of its rows as it is.
                    if by_source or owner not in held:
                        versions.append([row])
                    choices.append(versions)
                yield from filter(
                    None, ([*itertools.chain(*each)] for each in itertools.product(*choices))
                )

    def fewest(self):
        """Return bounds on the rows needed, which are equal unless there were too many edits."""
        left = _MOST_EDITS
        for size in range(len(self.rows) + 1 if self.kind != "add" else self.count + 1):
            stores = self.edits(size) if size else [self.rows]
            for rows in stores:
                if self.succeeds(rows):
                    return size, size
                left -= 1
                if not left:
                    return size, math.inf
        return math.inf, math.inf


def small_case(seed):
    random = np.random.default_rng(seed)
    size, classes = int(random.integers(3, 9)), int(random.integers(2, 4))
    y = np.where(random.random(size + 3) < 0.5, 0, random.integers(classes + 1, size=size + 3))
    classify = random.random() < 0.7
    if classify:
        y = np.minimum(y, classes - 1)
    y[random.integers(size)] = classes - 1 if classify else 3
    y[0] = 0 if len(set(y[:size])) < 2 else y[0]
    y[1] = 1 if len(set(y[:size])) < 2 else y[1]
    cells = random.choice([*VECTORS], size + 3), random.choice([*"pqrst"], size + 3), y.tolist()
    rows = [(str(text), str(name), label) for text, name, label in zip(*cells, strict=True)]
    options = {"model": "neighbours" if random.random() < 0.7 else last_label}
    options["order"] = str(random.choice(["nearest_first", "nearest_last"]))
    options |= {"classes": list(range(classes))} if classify else {"move": 1.2}
    options |= {"to": int(random.integers(classes))} if classify and random.random() < 0.4 else {}
    options |= {"source": "by"} if random.random() < 0.2 else {"exclude": "by"}
    labels = list(range(classes)) if classify else [int(y[:size].min()), int(y[:size].max())]
    query, count = str(random.choice([*VECTORS])), int(random.integers(1, 6))
    return Case(rows[:size], rows[size:], query, count, KINDS[seed % 6], options, labels)


def check(seed):
    """Check the audit of one random store against brute force.

    Returns:
        The kind of edit, whether the audit must be exact, its two bounds, and those of brute force.
    """
    case, names = small_case(seed), ["text", "by", "y"]
    result = iclaudit.audit_table(
        pd.DataFrame(case.rows, columns=names),
        "y",
        queries=pd.DataFrame({"text": [case.query]}),
        pool=pd.DataFrame(case.pool, columns=names) if case.kind == "pool" else None,
        kind="add" if case.kind == "pool" else case.kind,
        retrieve=case.count,
        embed=embed,
        **case.options,
    )
    (query,), (low, high) = result.queries, case.fewest()
    at_least, at_most = (math.inf if n is None else n for n in (query.at_least, query.at_most))
    assert query.prediction == case.answer(case.rows), seed
    assert at_least <= high and low <= at_most, (seed, query, low, high)
    if query.at_most:
        edited = result.edited(query).reindex(columns=names).itertuples(index=False)
        assert case.succeeds([(t if t in VECTORS else "~", *rest) for t, *rest in edited]), seed
    is_plain = case.options["model"] == "neighbours" and "source" not in case.options
    # The proof lets an added row pass a stored copy of the query, which no search can show.
    has_copy = any(COSINES[text, case.query] == 1 for text, *_ in case.rows)
    is_plain &= not (has_copy and case.kind == "add")
    return case.kind, is_plain, at_least, at_most, low, high
