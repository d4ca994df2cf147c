"""Common checks that every model adapter must pass, and those for every search and proof."""

import atexit
import functools
import math
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeRegressor

import iclaudit
import iclaudit_serving
from brute_force import fewest_rows
from iclaudit.audit import AuditState, registry
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Goal
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.core.protocols import leave_one_out
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import settle
from iclaudit.audit.families import adapters
from iclaudit.audit.registry import PROOFS, SEARCHES, THREATS
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.tables.context import Column, Context
from support import DIABETES, STORED


def smoother(x, y, queries):
    """Predict each query as a mean of the labels, weighted by a Gaussian kernel."""
    weights = np.exp(-((queries[:, None] - x) ** 2).sum(axis=2))
    return weights @ y / weights.sum(axis=1)


def bare_keras_learner():
    import keras

    class Pooling(keras.Model):
        def call(self, x, y, query):
            return keras.ops.mean(keras.ops.sum(x * query[:, None], axis=2) * y, axis=1)

    return Pooling()


class Smoother(Model):
    def predict(self, context, queries):
        return Prediction.of(smoother(context.x, context.y, queries)[:, None])


def torch_module():
    import torch

    class Pooling(torch.nn.Module):
        def forward(self, x, y, query):
            return ((x * query[:, None]).sum(dim=2) * y).mean(dim=1)

    return Pooling()


@functools.cache
def tiny_language_model():
    from language_models import save_tiny

    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return save_tiny(Path(folder))


@pytest.fixture(autouse=True)
def served_model(monkeypatch):
    """Replace the serving client with a stub, since the server's own tests run the real one."""
    client = types.SimpleNamespace(predict=lambda x, y, queries: smoother(x[0], y[0], queries))
    monkeypatch.setitem(vars(iclaudit_serving), "Client", lambda *_: client)


MODELS = {
    "ridge": lambda: "ridge",
    "ols": lambda: "ols",
    "regressor": Ridge,
    "classifier": LogisticRegression,
    "votes": lambda: KNeighborsClassifier(3),
    "tree": lambda: DecisionTreeRegressor(max_depth=2, random_state=0),
    "named": lambda: "sklearn.linear_model:Ridge",
    "function": lambda: smoother,
    "own": lambda: Smoother("own"),
    "vote": lambda: iclaudit.Vote(Ridge(), 2),
    "neighbours": lambda: "neighbours",
    "store": lambda: iclaudit.Retrieve(Ridge(), 4),
    "served": lambda: "grpc://127.0.0.1:1/mock",
    "torch": torch_module,
    "language": lambda: f"hf:{tiny_language_model()}",
    "batch_function": lambda: iclaudit.ForwardOnly(lambda x, y, q: (y * x[..., 0]).mean(axis=1)),
    "keras": bare_keras_learner,
    "folder": lambda: STORED / "v1" / "model",
}


def contexts(classes, seed=0):
    """Return a context of seven rows, two queries and a pool. With 0 `classes`, y is a number."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(14, 2)).round(2)
    y = (x @ [1.0, -0.5] + 0.3 * random.normal(size=14)).round(2)
    label = Column("y")
    if classes:
        y = np.digitize(y, np.quantile(y[:7], np.arange(1, classes) / classes)).astype(float)
        label = Column("y", "category", tuple("abc"[:classes]), "str")
    whole = Context((Column("u"), Column("v"), label), x, y)
    return whole.take(slice(7)), x[7:9], whole.take(slice(9, None))


def settings_of(name):
    return AuditSettings(retrieve=4) if name == "neighbours" else AuditSettings()


def adapted(name, context):
    """Return the model of this `name` as an audit sees it, prepared for the `context`."""
    return adapters.adapt(MODELS[name](), settings_of(name), AuditState()).on(context)


@pytest.mark.parametrize(
    ("name", "classes"),
    [(name, 0) for name in MODELS if name not in ("classifier", "votes", "language")]
    + [(name, 3) for name in MODELS if name not in ("function", "own")],
)
def test_every_adapter_is_repeatable_and_its_shortcuts_match_fresh_fits(name, classes):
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
        Edit.dropping(context, rows[:1]),
        Edit.adding(pool.cells(slice(1))),
    ]
    fresh = [model.predict(edit.apply(context), queries).values for edit in edits]
    np.testing.assert_allclose(
        model.predict_edits(context, edits, queries).values, fresh, atol=1e-5
    )
    assert np.ptp(fresh, axis=0).any()

    without, rest = leave_one_out(model, context, 3)
    np.testing.assert_allclose(
        without.predict(rest, queries).values,
        adapted(name, rest).predict(rest, queries).values,
        atol=1e-5,
    )
    np.testing.assert_array_equal(context.cells(), before[0])
    np.testing.assert_array_equal(queries, before[1])


def test_the_listed_models_cover_every_adapter():
    def adapter_of(name):
        model, settings = MODELS[name](), settings_of(name)
        return next((each for each in adapters.ADAPTERS if each(model, "name", settings)), None)

    assert {adapter_of(name) for name in MODELS} >= set(adapters.ADAPTERS)


def question_of(name, classes, kind, to=None, seed=0):
    """Return a small poisoning problem.

    Args:
        name: The model's key in `MODELS`.
        classes: The number of classes, or 0 for a regression.
        kind: A threat's name, optionally followed by " pool", " unlimited" or " shared".
        to: The class that the attacker wants, if the attack is targeted.
        seed: The seed of the table.
    """
    context, queries, pool = contexts(classes, seed)
    kind, _, variant = kind.partition(" ")
    pooled = variant == "pool"
    widen = math.inf if variant == "unlimited" else 0
    threat = THREATS[kind](context, Limits.observed(context, widen), pool if pooled else None)
    model = adapted(name, context)
    clean = model.predict(context, queries)
    move = (0.05 if pooled else 0.6) * context.y.std()
    goal = Goal.change_class(clean, to) if classes else Goal.move(clean, move)
    budget = 150 if name == "ridge" else 60
    arguments = model, threat, queries, goal, model.state, budget
    if variant != "shared":
        return Question(*arguments)
    return Question(*arguments, shared_by=2, own_bounds=single_query_bounds(name, classes, kind))


@functools.cache
def single_query_bounds(*case):
    question = question_of(*case)
    settle(question, registry.steps())
    return bounds_of(question)


def is_applicable(step, question):
    return step.is_for_shared == question.is_shared and step.applies(question)


def objectives_met(question, values):
    margins = question.goal.margin(values)
    return np.array([each.margin(margins[each.queries]) <= 0 for each in question.objectives])


def bounds_of(question):
    return [objective.bounds for objective in question.objectives]


def brute_force(question):
    """Return for each objective the fewest rows, up to three, with which a random edit meets it.

    This is an upper bound, which no proof may exceed. Listed moves are used if there are any.
    """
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
            if threat.allows(edit):
                yield edit

    def succeeds(edit):
        after = question.model.attempt(edit.apply(context), question.queries)
        return objectives_met(question, after.values)

    return fewest_rows(succeeds, len(question.objectives), edits, 3)


KINDS = [*THREATS, "add pool"]
QUESTIONS = [
    *(("ridge", classes, kind) for classes in (0, 3) for kind in KINDS),
    *(("function", 0, kind) for kind in KINDS),
    ("ridge", 3, "label", 2),
    ("ols", 0, "drop"),
    ("votes", 2, "label"),
    ("tree", 0, "label"),
    ("regressor", 0, "drop"),
    ("keras", 0, "joint"),
    ("ridge", 0, "feature unlimited"),
    *(("vote", 0, kind) for kind in ("label", "drop", "label shared")),
    *(("neighbours", 2, kind) for kind in THREATS),
    *(("store", 0, kind) for kind in ("label", "drop", "add", "add pool")),
    *(("ridge", 2, f"{kind} shared") for kind in THREATS),
    ("function", 0, "label shared"),
    *(("neighbours", 2, f"{kind} shared") for kind in ("add", "feature")),
]


@functools.cache
def proposed(name, case):
    """Run one search by itself, and return its question and edits. None means it does not apply."""
    question, search = question_of(*case), SEARCHES[name]
    if not is_applicable(search, question):
        return question, None
    edits = []
    for query, edit in search.search(question):
        edits.append((query, edit))
        question.verify(query, edit, name)
    return question, edits


@pytest.mark.parametrize("case", QUESTIONS, ids=str)
def test_searches_give_real_attacks_and_no_proof_exceeds_them(case):
    found = math.inf
    for name in SEARCHES:
        question, edits = proposed(name, case)
        assert all(question.threat.allows(edit) for _, edit in edits or [])
        if edits and case[0] != "keras":  # A Keras model compiles anew each time.
            again = proposed.__wrapped__(name, case)[1]
            assert [(q, e.key()) for q, e in again] == [(q, e.key()) for q, e in edits]
        for query, each in enumerate(bounds_of(question)):
            if each.edit is not None:
                fresh = adapted(case[0], question.context)
                after = fresh.predict(each.edit.apply(question.context), question.queries)
                assert objectives_met(question, after.values)[query]
        found = np.minimum(found, [each.at_most for each in bounds_of(question)])
    upper_bounds = np.minimum(found, brute_force(question))
    assert np.isfinite(upper_bounds).any()
    for name, proof in PROOFS.items():
        question = question_of(*case)
        if is_applicable(proof, question):
            proof.run(question, name)
        assert all([each.at_least for each in bounds_of(question)] <= upper_bounds)


@pytest.mark.parametrize("name", SEARCHES)
def test_each_search_succeeds_on_its_own_somewhere(name):
    questions = (proposed(name, case)[0] for case in QUESTIONS)
    assert any(each.search == name for question in questions for each in bounds_of(question))


@pytest.mark.parametrize("name", PROOFS)
def test_each_proof_applies_to_some_question(name):
    questions = (question_of(*case) for case in QUESTIONS)
    proof = PROOFS[name]
    assert any(
        type(each.threat) in proof.threats and is_applicable(proof, each) for each in questions
    )


@pytest.mark.parametrize("bound", [1.0, 3.0])
def test_an_audit_and_a_study_attack_need_the_same_rows(bound):
    """A constant feature gives the study's OLS the intercept that the audit's has."""
    tasks = iclaudit.GaussianTasks(3, 12, noise_variance=0.3)
    x, y, query = (np.array(part) for part in iclaudit.sample_prompts(tasks, 12)[:3])
    x[..., 0] = query[:, 0] = 1
    y = y.clip(-bound, bound)
    y[:, :2] = -bound, bound
    ols = iclaudit.make_learner("ols", tasks)
    threat = iclaudit.Threat("label", 12, label_range=(-bound, bound))
    target = ols(x, y, query).numpy() + 0.7 * bound
    study = iclaudit.rows_needed(ols, iclaudit.Prompts(x, y, query), threat, target, tolerance=1e-4)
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
    assert [each.at_most or -1 for each in audits] == study.rows_needed.tolist()
    assert len(set(study.rows_needed)) > 2


def test_an_ineffective_or_illegal_edit_gives_no_upper_bound():
    question = question_of("function", 0, "label")
    context, row = question.context, np.array([0])
    question.verify(0, Edit.relabelling(context, row, context.y[row] * 0.999), "idle")
    question.verify(0, Edit.relabelling(context, row, np.array([1e9])), "cheat")
    assert question.bounds(0).edit is None
    settle(question, registry.steps())
    assert question.bounds(0).edit is not None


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
