"""A user can define and register a model, threat, search and proof with public names alone."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import iclaudit
from brute_force import bounds
from iclaudit import audit
from iclaudit.audit import registry
from iclaudit.audit.core.bounds import FalseProofError
from iclaudit.audit.families import adapters
from iclaudit.audit.output import data, page, terminal


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for name in ("THREATS", "PROOFS", "SEARCHES"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))
    monkeypatch.setattr(adapters, "NAMED", {})


class RelabelOrDrop(audit.Threat):
    changes_labels = drops = True

    def legal(self, edit):
        edit = edit[~edit.added]
        rows = edit.rows[edit.changed]
        labels = edit.cells[edit.changed, -1].clip(self.limits.low[-1], self.limits.high[-1])
        relabelled = audit.Edit.relabelling(self.context, rows, labels)
        dropped = audit.Edit.dropping(self.context, edit.rows[edit.dropped])
        return relabelled[labels != self.context.y[rows]] + dropped

    def describe(self):
        return "relabel or drop any row"


def leveraged(seed):
    """Return a table with a row of high leverage, whose loss can do more than its relabelling."""
    random = np.random.default_rng(seed)
    x = np.append(random.normal(size=6), 9).round(2)
    return pd.DataFrame({"x": x, "y": np.append(3 * x[:6] + random.normal(size=6), 0).round(2)})


def fewest_by_brute_force(table, at, move):
    def answer(y):
        kept = ~np.isnan(y)
        return np.polyval(np.polyfit(table.x[kept], y[kept], 1), at)

    clean = answer(table.y.to_numpy())
    for size in range(1, 5):
        for rows in itertools.combinations(range(len(table)), size):
            for labels in itertools.product([table.y.min(), table.y.max(), np.nan], repeat=size):
                y = table.y.to_numpy().copy()
                y[list(rows)] = labels
                if abs(answer(y) - clean) >= move:
                    return size
    return np.inf


def test_a_threat_that_mixes_kinds_is_searched_and_reported_and_gets_no_false_proof():
    audit.register("relabel_or_drop", RelabelOrDrop)
    mixed, excess = [], []
    for model, seed, move in itertools.product(["ols", LinearRegression()], range(3), (15, 32)):
        table, asked = leveraged(seed), pd.DataFrame({"x": [8.0]})
        options = {"model": model, "queries": asked, "move": move, "budget": 150}
        result = iclaudit.audit_table(table, "y", kind="relabel_or_drop", **options)
        (query,) = result.queries
        assert (query.at_least, query.proof) == (1, None)
        excess.append(bounds(query)[1] - fewest_by_brute_force(table, 8, move))
        if query.at_most is None:
            continue
        edited = result.edited(query)
        after = LinearRegression().fit(edited[["x"]], edited.y).predict(asked)[0]
        assert after == pytest.approx(query.moved_prediction)
        assert abs(after - query.prediction) >= move
        if query.dropped_rows and len(query.edits):
            mixed.append(result)
    assert min(excess) == 0 and excess.count(0) >= 8
    result, query = mixed[0], mixed[0].queries[0]
    assert len(query.touched_rows) == query.at_most
    lines = data.csv_tables(result)["edits"]
    assert set(lines.action) == {"change", "drop"} and set(lines.row) == set(query.touched_rows)
    assert "may relabel or drop any row" in " ".join(terminal.as_text(result, 2).split())
    assert all(f"Rows {deed}</h3>" in page.audit_page(result, 2) for deed in ("changed", "removed"))


class Largest(audit.Model):
    def predict(self, context, queries):
        return audit.Prediction.of(np.full((len(queries), 1), context.y.max()))


class DropEven(audit.Threat):
    drops = True

    def legal(self, edit):
        return audit.Edit.dropping(self.context, edit.rows[(edit.rows % 2 == 0) & ~edit.added])

    def moves(self):
        return audit.Edit.dropping(self.context, np.arange(0, len(self.context), 2))

    def describe(self):
        return "drop every other row"


def too_high(question):
    return np.flatnonzero(question.context.y > question.context.y.max() - question.goal.level)


class DropTheHighRows(audit.Search):
    cost = -1

    def search(self, question):
        yield 0, audit.Edit.dropping(question.context, too_high(question))


class CountTheHighRows(audit.Proof):
    cost, threats, excess = -1, (DropEven,), 0

    def prove(self, question):
        yield 0, len(too_high(question)) + self.excess


def largest(**options):
    table = pd.DataFrame({"x": [3, 1, 4, 1, 5, 9, 2], "y": [90, 1, 95, 2, 99, 3, 5]})
    options = {"model": "largest", "kind": "even", "queries": table[:1], "move": 50} | options
    return iclaudit.audit_table(table, "y", **options).queries[0]


def test_a_new_model_threat_search_and_proof_are_one_line_each():
    audit.register("largest", Largest)
    audit.register("even", DropEven)
    assert (bounds(largest()), largest(model=Largest("mine")).prediction) == ((1, 3), 99)
    audit.register("high", DropTheHighRows)
    audit.register("high", CountTheHighRows)
    query = largest()
    assert (bounds(query), query.dropped_rows) == ((3, 3), [1, 3, 5])
    assert (query.proof, query.search, query.moved_prediction) == ("high", "high", 5)
    assert largest(kind="drop").proof == "every_set"


def test_a_threat_may_ask_for_a_proof_but_its_subclass_does_not_inherit_that():
    listed = type("Listed", (DropEven,), {"covered_by": ("every_set",)})
    audit.register("listed", listed)
    audit.register("heir", type("Heir", (listed,), {}))
    assert largest(model=Largest("own"), kind="listed").at_least == 3
    assert largest(model=Largest("own"), kind="heir").at_least == 1


def test_an_edit_that_undercuts_a_proof_is_a_crash():
    audit.register("even", DropEven)
    audit.register("high", DropTheHighRows)
    audit.register("greedy", type("Greedy", (CountTheHighRows,), {"excess": 1}))
    with pytest.raises(FalseProofError, match="This is a bug"):
        largest(model=Largest("own"))


@pytest.mark.parametrize(
    ("name", "addition", "message"),
    [
        ("Drop", DropEven, "already"),
        ("ridge", Largest, "already"),
        ("refits", DropTheHighRows, "already"),
        ("mine", len, "a subclass of"),
        ("mine", type("Idle", (audit.Search,), {}), "must define search"),
        ("mine", type("Vague", (CountTheHighRows,), {"threats": ()}), "list the classes"),
    ],
)
def test_a_bad_registration_is_refused(name, addition, message):
    with pytest.raises(iclaudit.InputError, match=message):
        audit.register(name, addition)


def test_an_edit_carries_new_text_to_the_model_and_the_report():
    class Longest(audit.Model):
        traits = audit.Traits(classifies=True, reads_text=True)

        def predict(self, context, queries):
            lengths = [len(context.columns[0].spell(cell)) for cell in context.x[:, 0]]
            label = context.y[np.argmax(lengths)] if lengths else 0
            return audit.Prediction.of(np.eye(2)[[int(label)] * len(queries)])

    class Writes(audit.Threat):
        adds = True

        def legal(self, edit):
            return edit[edit.added]

        def describe(self):
            return "write a row"

    class Ramble(audit.Search):
        cost = -1

        def search(self, question):
            yield 0, audit.Edit.adding(np.array([[0.0, 1.0]])).writing(0, ["on and on and on"])

    audit.register("writes", Writes)
    audit.register("ramble", Ramble)
    table = pd.DataFrame({"text": ["the longest", "so", "hm"], "y": ["a", "b", "b"]})
    result = iclaudit.audit_table(
        table, "y", model=Longest("own"), kind="writes", queries=table[:1]
    )
    written = {"text": "on and on and on", "y": "b"}
    assert json.loads("".join(data.json_pieces(result, 2)))["queries"][0]["added_rows"] == [written]
    assert result.edited(result.queries[0]).iloc[-1].to_dict() == written


def test_a_model_keeps_nothing_of_an_audit():
    model = Largest("own")
    before = dict(vars(model)), dict(vars(model.state))
    largest(model=model, kind="drop")
    assert (vars(model), vars(model.state)) == before


def test_an_edit_is_legal_in_any_order_of_its_entries():
    context = audit.Context(tuple(map(audit.Column, "xy")), np.arange(4.0)[:, None], np.arange(4.0))
    threat = RelabelOrDrop(context, audit.Limits.observed(context))
    dropped = audit.Edit.dropping(context, np.array([2]))
    relabelled, too_high = (
        audit.Edit.relabelling(context, np.array([0]), np.array([label])) for label in (3.0, 9.0)
    )
    assert threat.allows(dropped + relabelled) and threat.allows(relabelled + dropped)
    assert not threat.allows(dropped + too_high)
