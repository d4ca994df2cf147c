"""Tests of the proofs for ridge and least squares. full_size.py runs thousands of such cases."""

import dataclasses
import itertools
import math

import numpy as np
import pandas as pd
import pytest

import iclaudit
from iclaudit.audit.core.goal import Goal
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.families.linear.class_flips import ClassFlipProblem
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.families.linear.rows.certificate import RowEditCertificate
from iclaudit.audit.families.linear.rows.region import NewRowRegion, OneHotBlock
from iclaudit.audit.families.linear.rows.subset_fit import SubsetFit
from iclaudit.audit.families.linear.rows.subset_leverage import SubsetLeverageBound
from iclaudit.audit.registry import THREATS
from iclaudit.tables.context import Column, Context
from proof_cases import FAMILIES, checked_cases, proved


def linear_table(rows, width, seed=0):
    """Return a table of Gaussian features, whose label `y` is their sum plus Gaussian noise."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, width))
    return pd.DataFrame(x).add_prefix("x").assign(y=x.sum(axis=1) + random.normal(size=rows))


def ask(table, kind, move, penalty=0.0, widen=0.0, locked=(), max_change=None):
    """Return the question of raising the prediction for the `table`'s first row by `move`."""
    cells = table.to_numpy(float)
    whole = Context(tuple(map(Column, table.columns)), cells[:, :-1], cells[:, -1])
    context = whole.take(slice(1, None))
    limits = Limits.observed(whole, widen, max_change, locked)
    model = LinearModel("linear", penalty).on(context)
    goal = Goal.move(model.predict(context, whole.x[:1]), move, "up")
    return Question(model, THREATS[kind](context, limits), whole.x[:1], goal, model.state)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_proof_exceeds_brute_force_and_many_meet_it(family):
    results = list(checked_cases(family, 20))
    assert sum(at_least == truth > 1 for at_least, truth in results) >= 4


@pytest.mark.parametrize("kind", ["drop", "add", "feature", "joint"])
def test_an_audit_proves_most_of_what_it_finds(kind):
    move = 0.3 if kind == "drop" else 1.2
    result = iclaudit.audit_table(linear_table(120, 2), "y", kind=kind, move=move, holdout=1)
    query = result.queries[0]
    assert query.at_least >= max(2, 0.7 * query.at_most)


def test_added_rows_move_a_mean_by_the_known_amount():
    """k labels at the top of the range move the mean of n by k / (n + k) of the way there."""
    table = pd.DataFrame({"x": 1.0, "y": [0.0, *[0.0, 1.0] * 20]})
    for move, rows in [(0.0999, 10), (0.1001, 11), (0.2499, 40)]:
        assert proved(ask(table, "add", move, penalty=0.1), "linear_rows") == rows


def test_small_changes_are_proved_beyond_what_dropping_allows():
    table = linear_table(60, 2)
    assert proved(ask(table, "drop", 2.0), "linear_rows") < 60
    assert proved(ask(table, "feature", 2.0, max_change=0.01), "linear_rows") == math.inf


def test_a_rare_category_spoils_only_its_own_queries():
    table = linear_table(100, 2)
    plain = proved(ask(table, "drop", 0.4), "linear_rows")
    table.insert(0, "rare", table.index.isin([5, 6]) * 1.0)
    assert proved(ask(table, "drop", 0.4), "linear_rows") >= 0.7 * plain > 4
    table.loc[0, "rare"] = 1.0
    assert proved(ask(table, "drop", 100.0), "linear_rows") == 2


def test_nothing_is_proved_where_a_new_row_would_decide_an_unseen_direction():
    table = linear_table(50, 2)
    table.insert(0, "sum", table.x0 + table.x1)
    assert proved(ask(table, "add", 2.0), "linear_rows") > 3
    table.loc[0, "sum"] += 0.5
    assert proved(ask(table, "add", 2.0), "linear_rows") == 1


@pytest.mark.parametrize("lock", [(), ("x1",)])
def test_one_unbounded_row_reaches_the_closed_form_and_no_further(lock):
    table = linear_table(30, 3)
    # Bisection finds the least move for which one row is proved too few.
    low, high = 0.0, 100.0
    for _ in range(30):
        move = (low + high) / 2
        question = ask(table, "feature", move, penalty=0.1, widen=math.inf, locked=lock)
        if proved(question, "free_row") == 2:
            high = move
        else:
            low = move
    options = {"kind": "feature", "widen": math.inf, "lock": lock, "direction": "up", "max_rows": 1}
    short, far = (
        iclaudit.audit_table(table[1:], "y", queries=table[:1], move=move, **options).queries[0]
        for move in (low * (1 - 1e-5), high)
    )
    assert (short.at_most, far.at_least) == (1, 2)


def test_forcing_a_class_is_exact_where_single_rivals_understate_it():
    random = np.random.default_rng(0)
    table = linear_table(150, 3).assign(y=random.choice(list("abcd"), 150, p=[0.3, 0.3, 0.3, 0.1]))
    queries = iclaudit.audit_table(table, "y", to="d", holdout=8).queries
    assert all(query.exact for query in queries)
    assert "class_flips" in {query.proof for query in queries}


def test_an_average_of_rivals_is_as_strong_as_the_linear_program():
    labels = np.repeat([0.0, 1.0, 2.0], [20, 20, 2])
    weights = np.full(42, 1 / 42)
    clean = Prediction.of(np.array([[20, 20, 2]]) / 42)
    problem = ClassFlipProblem(labels, weights, 0.0, Goal.change_class(clean, 2).sides(0))
    gains, need = problem.averaged_constraint()
    # Each flip gains 2 on one rival and 1 on the other, and both lead by 18.
    assert need / gains.max() == pytest.approx(12, rel=0.01)


def test_leverage_bounds_hold_for_every_set_of_rows():
    random = np.random.default_rng(0)
    points = np.linalg.qr(random.standard_t(3, size=(11, 3)))[0]
    leverage = SubsetLeverageBound(points)
    scaling = random.random(11)
    for k in (1, 2, 4):
        by_row = leverage.row_bounds(scaling, k)
        intercept, slope = leverage._moment_bound(3)
        for bound in (by_row[:, None], intercept + slope * k, leverage.uniform_bound(k)):
            sets = (points / np.sqrt(bound))[list(itertools.combinations(range(11), k))]
            assert np.linalg.norm(sets, 2, axis=(1, 2)).max() <= 1 + 1e-9


def test_the_uniform_leverage_bound_on_a_long_table_is_nearly_attained():
    points = np.linalg.qr(np.random.default_rng(0).normal(size=(3000, 6)))[0]
    attained = np.sort(points[:, 0] ** 2)[-240:].sum()
    assert attained < SubsetLeverageBound(points).uniform_bound(240) < 1.4 * attained


def test_no_sampled_row_of_a_region_exceeds_its_maximum_or_its_distance_bound():
    random = np.random.default_rng(0)
    radius = random.random((40, 8)) * [1, 1, 0, 0, 0, 0, 0, 1]
    middle = random.normal(size=(40, 8)) * [1, 1, 0, 0, 0, 0, 1, 1]
    block = OneHotBlock(np.arange(2, 6), np.eye(4))
    region = NewRowRegion(middle, radius, [block], np.zeros(6, bool))
    projection, whitening = random.normal(size=(8, 2)), random.normal(size=(7, 3))
    quadratic, linear = random.normal(size=(2, 40)) * 3
    cells = middle + radius * np.clip(random.uniform(-3, 3, (3000, 40, 8)), -1, 1)
    cells[..., 2:6] = np.eye(4)[random.integers(4, size=(3000, 40))]

    def value(cells):
        a, b = np.moveaxis(cells @ projection, -1, 0)
        return a**2 + quadratic * b**2 + linear * b

    best = region.maximise(projection, quadratic, linear)
    assert (value(best) >= value(cells) - 1e-9).all()
    assert (np.abs(best - middle) <= radius + 1e-12)[:, [0, 1, 6, 7]].all()
    lengths = ((cells[..., :-1] @ whitening) ** 2).sum(axis=-1)
    assert (lengths <= region.max_squared_distance(np.zeros(3), whitening) + 1e-9).all()


@pytest.mark.parametrize("kind", ["drop", "add", "joint"])
def test_the_certificates_gradient_matches_finite_differences(kind):
    question = ask(linear_table(30, 2), kind, 1.0, max_change=0.2)
    design = question.model.linear_fit(question.context).design
    region = None if kind == "drop" else NewRowRegion.of(question.threat, design)
    full = SubsetFit(question, region, np.ones(29, bool))
    certificate = RowEditCertificate(full, full, 0, question.goal.sides(0)[0])
    rows = len(certificate.editable.count)
    editable = dataclasses.replace(
        certificate.editable,
        leverage_bound=np.full(rows, 0.0 if kind == "add" else 0.3),
        step_leverage_bound=np.full(rows, 0.3),
    )

    def bound(parameters):
        return certificate.bound_and_gradient(parameters, editable, 3)[0]

    point = certificate.initial_parameters() + 0.3
    steps = 1e-6 * np.eye(len(point))
    differences = [(bound(point + step) - bound(point - step)) / 2e-6 for step in steps]
    _, gradient = certificate.bound_and_gradient(point, editable, 3)
    assert gradient == pytest.approx(differences, abs=1e-6)
