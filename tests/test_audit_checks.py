"""Common checks: one table that every adapter passes, and one for every search and proof."""

import functools
import math
import subprocess
import sys
import types

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier

import iclaudit
from brute_force import bounds, fewest_rows
from iclaudit import adapters
from iclaudit.audit.recipe import settle
from iclaudit.config.audit import AuditSettings
from iclaudit.core import wording
from iclaudit.core.bounds import FalseProofError
from iclaudit.core.context import Column, Context
from iclaudit.core.edit import Edit
from iclaudit.core.goal import Goal
from iclaudit.core.limits import Limits
from iclaudit.core.model import Model, Prediction
from iclaudit.core.question import Question
from iclaudit.core.threats import THREATS
from iclaudit.core.threats.drop import Drop
from iclaudit.proofs import PROOFS
from iclaudit.searches import SEARCHES
from support import DIABETES, STORED


def smoother(x, y, queries):
    weights = np.exp(-((queries[:, None] - x) ** 2).sum(axis=2))
    return weights @ y / weights.sum(axis=1)


def bare_keras_learner():
    import keras

    class Pooling(keras.Model):
        def call(self, x, y, query):
            return keras.ops.mean(keras.ops.sum(x * query[:, None], axis=2) * y, axis=1)

    return Pooling()


MODELS = {
    "ridge": lambda: "ridge",
    "ols": lambda: "ols",
    "regressor": Ridge,
    "classifier": LogisticRegression,
    "votes": lambda: KNeighborsClassifier(3),
    "named": lambda: "sklearn.linear_model:Ridge",
    "function": lambda: smoother,
    "forward_only": lambda: iclaudit.ForwardOnly(Ridge()),
    "batch_function": lambda: iclaudit.ForwardOnly(lambda x, y, q: (y * x[..., 0]).mean(axis=1)),
    "keras": bare_keras_learner,
    "folder": lambda: STORED / "v1" / "model",
}


def contexts(classes, seed=0):
    """A context of seven rows, its queries, and a pool."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(14, 2)).round(2)
    y = (x @ [1.0, -0.5] + 0.3 * random.normal(size=14)).round(2)
    label = Column("y")
    if classes:
        y = np.digitize(y, np.quantile(y[:7], np.arange(1, classes) / classes)).astype(float)
        label = Column("y", "category", tuple("abc"[:classes]), "str")
    whole = Context((Column("u"), Column("v"), label), x, y)
    return whole.take(slice(7)), x[7:9], whole.take(slice(9, None))


def adapted(name, context):
    return adapters.adapt(MODELS[name](), AuditSettings()).on(context)


@pytest.mark.parametrize(
    ("name", "classes"),
    [(name, 0) for name in MODELS if name not in ("classifier", "votes")]
    + [(name, 3) for name in MODELS if name != "function"],
)
def test_every_adapter(name, classes):
    context, queries, pool = contexts(classes)
    before = context.cells(), queries.copy()
    model = adapted(name, context)
    clean = model.predict(context, queries)
    assert clean.values.shape == (2, classes or 1)
    assert np.isfinite(clean.values).all()
    np.testing.assert_array_equal(model.predict(context, queries).values, clean.values)
    alone = model.predict(context, queries[1:]).values
    np.testing.assert_allclose(alone, clean.values[1:], atol=1e-5)

    rows = np.array([4, 1])
    edits = [
        Edit.relabelling(context, rows, context.y[[0, 2]]),
        Edit.of(rows, pool.cells(slice(2))),
        Edit.of(rows[:1], context.cells(rows[:1]), dropped=True),
        Edit.adding(pool.cells(slice(1))),
    ]
    fresh = [model.predict(edit.apply(context), queries).values for edit in edits]
    np.testing.assert_allclose(
        model.predict_edits(context, edits, queries).values, fresh, atol=1e-5
    )
    assert np.ptp(fresh, axis=0).any()

    without, rest = model.without(context, 3)
    np.testing.assert_allclose(
        without.predict(rest, queries).values,
        adapted(name, rest).predict(rest, queries).values,
        atol=1e-5,
    )
    np.testing.assert_array_equal(context.cells(), before[0])
    np.testing.assert_array_equal(queries, before[1])


def question_of(name, classes, kind, to=None, seed=0):
    context, queries, pool = contexts(classes, seed)
    kind, _, pooled = kind.partition(" ")
    threat = THREATS[kind](context, Limits.observed(context), pool if pooled else None)
    model = adapted(name, context)
    clean = model.predict(context, queries)
    move = (0.05 if pooled else 0.6) * context.y.std()
    goal = Goal.change_class(clean, to) if classes else Goal.move(clean, move)
    return Question(model, threat, queries, goal, budget=150 if name == "ridge" else 60)


def brute_force(question):
    """Exact where the moves can be listed. Otherwise, the best of many random edits."""
    context, threat, random = question.context, question.threat, np.random.default_rng(0)
    moves = threat.moves()

    def edits(size):
        for _ in range(120):
            if len(moves):
                edit = moves[random.permutation(len(moves))[:size]]
            else:
                rows = -1 - np.arange(size) if threat.adds else random.permutation(7)[:size]
                wanted = random.normal(size=(size, 3)) * random.choice([1, 100])
                edit = threat.legal(Edit.of(rows, wanted))
            yield from [edit] * threat.allows(edit)

    def succeeds(edit):
        after = question.model.attempt(edit.apply(context), question.queries)
        return question.goal.margin(after.values) <= 0

    return fewest_rows(succeeds, len(question.queries), edits, 3)


KINDS = [*THREATS, "add pool"]
QUESTIONS = [
    *(("ridge", classes, kind) for classes in (0, 3) for kind in KINDS),
    *(("function", 0, kind) for kind in KINDS),
    ("ridge", 3, "label", 2),
    ("ols", 0, "drop"),
    ("votes", 2, "label"),
    ("keras", 0, "joint"),
]


@functools.cache
def proposed(name, asked):
    question, search = question_of(*asked), SEARCHES[name]
    if not search.applies(question):
        return question, None
    edits = []
    for query, edit in search.search(question):
        edits.append((query, edit))
        question.verify(query, edit, name)
    return question, edits


@pytest.mark.parametrize("asked", QUESTIONS, ids=str)
def test_every_search_and_proof(asked):
    found = np.full(2, math.inf)
    for name in SEARCHES:
        question, edits = proposed(name, asked)
        assert all(question.threat.allows(edit) for _, edit in edits or [])
        if edits and asked[0] != "keras":  # That one compiles anew each time.
            again = proposed.__wrapped__(name, asked)[1]
            assert [(q, e.key()) for q, e in again] == [(q, e.key()) for q, e in edits]
        for query, each in enumerate(question.bounds):
            if each.edit is not None:
                fresh = adapted(asked[0], question.context)
                after = fresh.predict(each.edit.apply(question.context), question.queries)
                assert question.goal.margin(after.values)[query] <= 0
        found = np.minimum(found, [each.at_most for each in question.bounds])
    truth = np.minimum(found, brute_force(question))
    assert np.isfinite(truth).any()
    for proof in PROOFS.values():
        if proof.applies(question := question_of(*asked)):
            assert all(at_least <= truth[query] for query, at_least in proof.prove(question))


@pytest.mark.parametrize("name", ["linear_labels", "class_flips", "refits", "placing", "gradients"])
def test_each_search_succeeds_on_its_own_somewhere(name):
    questions = (proposed(name, asked)[0] for asked in QUESTIONS)
    assert any(each.search == name for question in questions for each in question.bounds)


@pytest.mark.parametrize("bound", [1.0, 3.0])
def test_both_back_ends_need_the_same_rows(bound):
    """A constant feature gives the graph's OLS the intercept that the audit's has."""
    tasks = iclaudit.GaussianTasks(3, 12, noise_variance=0.3)
    x, y, query = (np.array(part) for part in iclaudit.sample_prompts(tasks, 12)[:3])
    x[..., 0] = query[:, 0] = 1
    y = y.clip(-bound, bound)
    y[:, :2] = -bound, bound
    ols, threat = (
        iclaudit.make_learner("ols", tasks),
        iclaudit.Threat("label", 12, label_range=(-bound, bound)),
    )
    target = ols(x, y, query).numpy() + 0.7 * bound
    graph = iclaudit.rows_needed(ols, iclaudit.Prompts(x, y, query), threat, target, tolerance=1e-4)
    audits = [
        iclaudit.audit_table(
            pd.DataFrame({"a": each[:, 1], "b": each[:, 2], "y": labels}),
            "y",
            model="ols",
            queries=pd.DataFrame({"a": [point[1]], "b": [point[2]]}),
            move=0.7 * bound,
            direction="up",
        ).queries[0]
        for each, labels, point in zip(x, y, query, strict=True)
    ]
    assert [each.rows_needed or -1 for each in audits] == graph.rows_needed.tolist()
    assert len(set(graph.rows_needed)) > 2


class Largest(Model):
    def predict(self, context, queries):
        return Prediction.of(np.full((len(queries), 1), context.y.max()))


class DropEvenRows(Drop):
    def legal(self, edit):
        return super().legal(edit[edit.rows % 2 == 0])

    def moves(self):
        return self.legal(super().moves())


def too_high(question):
    return np.flatnonzero(question.context.y > question.context.y.max() - question.goal.level)


def step(**functions):
    return types.SimpleNamespace(COST=0, applies=lambda _: True, **functions)


def drop_the_high_rows(question):
    yield (
        0,
        question.threat.legal(Edit.of(rows := too_high(question), question.context.cells(rows))),
    )


@pytest.fixture
def toys(monkeypatch):
    """A model, a threat, a search and a proof, each added by one line."""
    largest = [lambda model, name, _: Largest(name) if model == "largest" else None]
    monkeypatch.setattr(adapters, "ADAPTERS", largest + adapters.ADAPTERS)
    monkeypatch.setitem(THREATS, "even", DropEvenRows)
    monkeypatch.setitem(SEARCHES, "toy", step(search=drop_the_high_rows))
    monkeypatch.setitem(PROOFS, "toy", step(prove=lambda asked: [(0, len(too_high(asked)))]))
    table = pd.DataFrame({"x": [3, 1, 4, 1, 5, 9, 2], "y": [90, 1, 95, 2, 99, 3, 5]})
    return lambda: iclaudit.audit_table(
        table, "y", model="largest", queries=table[:1], kind="even", move=50
    ).queries[0]


def test_a_new_model_threat_search_and_proof_need_no_other_change(toys):
    query = toys()
    assert (bounds(query), query.dropped_rows) == ((3, 3), [1, 3, 5])
    assert (query.proof, query.search, query.moved_prediction) == ("toy", "toy", 5)


def test_an_edit_that_undercuts_a_proof_is_a_crash(toys, monkeypatch):
    monkeypatch.setitem(PROOFS, "toy", step(prove=lambda _: [(0, 4)]))
    with pytest.raises(FalseProofError, match="This is a bug"):
        toys()


def test_a_search_is_not_believed():
    question = question_of("function", 0, "label")
    context, row = question.context, np.array([0])
    question.verify(0, Edit.relabelling(context, row, context.y[row] * 0.999), "idle")
    assert question.bounds[0].edit is None
    with pytest.raises(RuntimeError, match="illegal edit"):
        question.verify(0, Edit.relabelling(context, row, np.array([1e9])), "cheat")
    settle(question)
    assert question.bounds[0].edit is not None


@pytest.mark.parametrize(
    ("at_least", "at_most", "words"),
    [
        (5, 5, "5"),
        (3, 8, "3 to 8"),
        (1, 8, "at most 8"),
        (3, None, "at least 3"),
        (1, None, "none found"),
        (None, None, "cannot be done"),
    ],
)
def test_bounds_in_words(at_least, at_most, words):
    assert wording.count(at_least, at_most) == words


def test_an_audit_of_ridge_or_an_estimator_imports_no_tensorflow(tmp_path):
    script = f"""
import sys
from iclaudit.cli.main import run
for model in ("ridge", "sklearn.linear_model:Ridge"):
    flags = ["--label=progression", "--kind=joint", "--holdout=1", "--context_rows=20"]
    assert run(["audit", {str(DIABETES)!r}, *flags, f"--model={{model}}", "--out=."]) == 0
assert not {{"tensorflow", "keras", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, capture_output=True)
