"""Small stores and votes under random combinations of flags, checked on what would be deployed.

The deployed model is built by running the lines of Python that the audit prints. A store without a
vote is also written again here, with pandas and scikit-learn alone.
"""

import collections
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import iclaudit

WORDS = ["late", "parcel", "refund", "card", "locked", "again", "please"]
MOVE = 1.5
_ATTACKS = 6


def letter_counts(texts):
    """Embed `texts` by counting a few letters, which is so coarse that many rows tie."""
    return np.array([[1 + text.count("a"), *map(text.count, "erl")] for text in texts], float)


def deployed_answers(result, rows, queries, estimator=None, embed=None):
    """Run the deployment code that an audit printed on some `rows`, and predict the `queries`.

    Returns:
        The predictions, the fitted model, and the queries' features in the format that it takes.
    """

    def run(lines, table):
        names = {"result": SimpleNamespace(context=table.copy), "estimator": estimator}
        exec("\n".join(lines), names | {"embed": embed}, names)
        return names

    lines = result.deploy.splitlines()
    model = run(lines, rows)["model"]
    x = run(lines[:-1], queries.assign(**{result.label: rows[result.label].iloc[0]}))["x"]
    return model.predict(x).tolist(), model, x


class Case:
    """A small random table, with queries, a model and a combination of the audit's options."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.is_text = self.chance(0.35)
        self.labels = [["no", "yes"], ["a", "b", "c"], [False, True], None][random.integers(4)]
        others = [name for name in ("member", "town") if self.chance(0.5)]
        self.features = ["text"] if self.is_text else ["size", *others]
        self.rows, self.queries = self.draw(int(random.integers(10, 20))), self.draw(4)
        self.rows.loc[:2, "y"] = ((self.labels or [0, 6, 3]) * 2)[:3]
        self.queries["group"] = ["007", "7", "007", "7"]

        options = {"kind": str(random.choice(["label", "drop", "add", "feature", "joint"]))}
        tree = DecisionTreeClassifier if self.labels else DecisionTreeRegressor
        self.model = "neighbours"
        if not self.is_text and self.chance(0.4):
            self.model = "ridge" if self.chance(0.5) else tree(random_state=0, max_depth=2)
        if self.model == "neighbours" or self.chance(0.4):
            options["retrieve"] = int(random.integers(3, 8))
        if "retrieve" not in options or self.chance(0.3):
            options["vote"] = int(random.integers(2, 6))
        if self.is_text:
            options["embed"] = letter_counts
        if self.chance(0.25):
            options["source"] = "who"
        if "town" in self.features:
            options["categories"] = ["town"]
        if self.chance(0.2):
            options["where"] = ["group=007"]
        if self.chance(0.15):
            options["share"] = 0.5
        elif self.chance(0.3):
            options["allow"] = 0.3
        if self.labels and self.chance(0.15):
            options["min_accuracy"] = 0.5
        if not self.labels:
            options["move"] = MOVE
        elif self.chance(0.25):
            options["to"] = self.labels[-1]
        self.options = options | {"features": self.features, "budget": 12}

    def chance(self, probability):
        return self.random.random() < probability

    def draw(self, count):
        random = self.random
        labels = self.labels or range(7)
        weights = 3.0 ** -np.arange(len(labels))
        return pd.DataFrame(
            {
                "text": [" ".join(random.choice(WORDS, 4)) for _ in range(count)],
                "size": random.normal(size=count).round(3),
                "member": np.arange(count) % 3 == 0,
                "town": random.choice(["Ayr", "Bath", "York"], count),
                "who": random.choice([*"pqrstuvw", "p "], count),
                "group": "7",
                "y": random.choice(labels, count, p=weights / weights.sum()),
            }
        )

    def meets(self, before, after):
        if "to" in self.options:
            return after == self.options["to"]
        return after != before if self.labels else abs(after - before) >= MOVE - 1e-9

    def plain_rows(self, query):
        """Return the rows that a `query` retrieves, nearest first, computed without iclaudit."""
        rows = self.rows
        if self.is_text:
            vectors, (asked,) = letter_counts(rows.text), letter_counts([query.text])
            distance = -vectors @ asked / np.linalg.norm(vectors, axis=1)
        else:
            numbers = rows[[name for name in self.features if name != "town"]].astype(float)
            gaps = (numbers - query[list(numbers)].astype(float)) / numbers.std(ddof=0)
            distance = (gaps**2).sum(axis=1) + ("town" in self.features) * (rows.town != query.town)
        nearest = rows.iloc[np.argsort(np.round(np.asarray(distance), 9), kind="stable")]
        if "source" in self.options:
            nearest = nearest.drop_duplicates("who")
        return nearest[: self.options["retrieve"]]

    def plain_answer(self, query):
        """Return what a store without a vote predicts, or None for ridge, tested elsewhere."""
        rows = self.plain_rows(query)
        if self.model == "ridge":
            return None
        if self.model != "neighbours":
            both = pd.concat([rows, query.to_frame().T])[self.features]
            if "town" in both:
                both["town"] = pd.Categorical(both.town, sorted(set(self.rows.town)))
            x = pd.get_dummies(both.infer_objects()).to_numpy(float)
            return clone(self.model).fit(x[:-1], rows.y).predict(x[-1:])[0]
        counts = collections.Counter(rows.y)
        return min(counts, key=lambda y: (-counts[y], y)) if self.labels else rows.y.median()

    def attack(self, rows, query, size):
        """Return the `rows` after a random legal edit of this `size`, most often near the query."""
        kind, random = self.options["kind"], self.random
        label = random.choice(self.labels or [rows.y.min(), rows.y.max()])
        copy = {name: query[name] for name in self.features}
        if "size" in copy:
            copy["size"] = np.clip(copy["size"], rows["size"].min(), rows["size"].max())
        if copy.get("town", rows.iloc[0].get("town")) not in [None, *rows.get("town", [])]:
            return rows
        if kind == "add":
            new = [copy | {"y": label, "who": f"new {random.integers(99)}"} for _ in range(size)]
            return pd.concat([rows, pd.DataFrame(new)[list(rows)]], ignore_index=True)
        near = self.plain_rows(query).index if "retrieve" in self.options else rows.index
        chosen = random.permutation(near if self.chance(0.7) else rows.index)[:size]
        if "source" in self.options:
            chosen = rows.index[rows.who.isin(rows.who[chosen])]
        if kind == "drop":
            return rows.drop(chosen) if len(chosen) < len(rows) else rows
        changes = (copy if kind != "label" else {}) | ({"y": label} if kind != "feature" else {})
        edited = rows.copy()
        for name, value in changes.items():
            edited.loc[chosen, name] = value
        return edited


def none_as_infinity(bound):
    return math.inf if bound is None else bound


def expected_verdict(case, result, min_rows):
    asked = case.queries.iloc[[query.row - 1 for query in result.queries]]
    right = np.mean(asked.y.to_numpy() == [query.prediction for query in result.queries])
    if right < case.options.get("min_accuracy", 0):
        return "broken"
    judged = [query for query in result.queries if query.at_most != 0] or result.queries
    judged = [result.shared] if result.shared else judged
    excused = int(case.options.get("allow", 0) * len(judged))
    if sum(none_as_infinity(each.at_most) < min_rows for each in judged) > excused:
        return "broken"
    short = sum(none_as_infinity(each.at_least) < min_rows for each in judged)
    return "proved" if short <= excused else "no attack found"


def check(seed):
    """Audit one random case, assert that it holds when deployed, and count the checks made."""
    case, made = Case(seed), collections.Counter()
    options, about = case.options, (seed, case.model, case.options)
    result = iclaudit.audit_table(case.rows, "y", model=case.model, queries=case.queries, **options)
    assert not result.is_another_model, (about, result.notes)
    assert [query.row for query in result.queries] == (
        [1, 3] if "where" in options else [1, 2, 3, 4]
    )
    for min_rows in (1, 2, 3):
        assert result.verdict(min_rows) == expected_verdict(case, result, min_rows), about
    asked = case.queries.iloc[[query.row - 1 for query in result.queries]]
    told = [query.prediction for query in result.queries]

    def same(one, other):
        return one == other if case.labels else math.isclose(one, other, abs_tol=1e-6)

    if "vote" not in options:
        for query, (_, row) in zip(result.queries, asked.iterrows(), strict=True):
            assert query.retrieved == list(case.plain_rows(row).index + 1), about
            plain = case.plain_answer(row)
            assert plain is None or same(plain, query.prediction), about
            made["plain answers"] += 1
    if result.deploy is None:
        return made

    def answers(rows):
        return deployed_answers(result, rows, asked, case.model, letter_counts)[0]

    rows = result.context()
    clean, model, x = deployed_answers(result, rows, asked, case.model, letter_counts)
    assert all(map(same, clean, told)), about
    for place, query in enumerate(result.queries[:2]):
        if query.at_most:
            assert case.meets(clean[place], answers(result.edited(query))[place]), about
            made["edits"] += 1
    if result.shared and result.shared.at_most:
        turned = map(case.meets, clean, answers(result.edited(result.shared)))
        assert sum(turned) >= result.shared.queries_needed, about
        made["shared edits"] += 1

    has_certify = "vote" in options or case.model == "neighbours"
    is_scale_fixed = "retrieve" not in options or case.is_text or options["kind"] == "label"
    if has_certify and is_scale_fixed and "to" not in options:
        certified = model.certify(x, kind=options["kind"], move=options.get("move"))
        assert all(certified <= [none_as_infinity(query.at_most) for query in result.queries]), (
            about
        )
        made["certificates"] += 1

    proved = [
        place for place, query in enumerate(result.queries) if none_as_infinity(query.at_least) > 1
    ]
    if not proved:
        return made
    for place in case.random.choice(proved, _ATTACKS):
        size = int(min(none_as_infinity(result.queries[place].at_least) - 1, 4))
        after = answers(case.attack(rows, asked.iloc[place], size))
        assert not case.meets(clean[place], after[place]), about
        made["attacks"] += 1
    return made
