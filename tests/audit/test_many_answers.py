"""Shared edits, blame for changed predictions, the choice of queries, --allow and dry runs."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import shared_cases
from iclaudit import InputError, audit_table
from iclaudit.audit.output import data, page, terminal
from iclaudit.audit.workflow import runner
from iclaudit.cli.main import run
from mock_server import mock_server
from support import DIABETES, ROOT

FEATURES = ["debt", "age"]


def loans(rows, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 2)).round(3), columns=FEATURES)
    late = table.debt + 0.4 * random.normal(size=rows) > 0
    return table.assign(town=random.choice(["Ayr", "Ely"], rows), late=late)


def audit(table, **options):
    return audit_table(table, "late", **{"features": FEATURES} | options)


def test_shared_bounds_enclose_brute_force():
    outcomes = [shared_cases.check(seed) for seed in range(36)]
    assert np.mean([at_most == truth for _, _, at_most, truth in outcomes]) > 0.9


@pytest.mark.parametrize("kind", ["label", "feature", "joint", "drop", "add"])
@pytest.mark.parametrize("options", [{}, {"model": LogisticRegression()}, {"vote": 3}], ids=str)
def test_one_edit_turns_the_share_on_a_fresh_fit(kind, options):
    table, asked = loans(60), loans(12, 1)
    result = audit(table, queries=asked, kind=kind, to=True, share=0.75, budget=8, **options)
    shared = result.shared
    assert shared.share_before < 0.75 <= shared.share_after and shared.at_least <= shared.at_most
    assert len(shared.turned) >= round(12 * (shared.share_after - shared.share_before)) > 0
    if "model" in options:
        edited = result.edited(shared)
        fresh = LogisticRegression().fit(edited[FEATURES], edited.late).predict(asked[FEATURES])
        assert fresh.mean() == shared.share_after
    assert result.verdict(shared.at_most + 1) == "broken" != result.verdict(shared.at_most)


def test_the_program_proves_more_than_each_query_alone():
    result = audit_table(DIABETES, "progression", move=15, share=1, direction="up", holdout=4)
    assert result.shared.proof == "shared_labels"
    assert result.shared.at_least > max(query.at_least for query in result.queries)
    assert result.shared.at_most <= result.shared.at_least + 1
    report = json.loads("".join(data.json_pieces(result, 3)))["shared"]
    assert len({edit["row"] for edit in report["edits"]}) == report["at_most"]
    assert 'class="curve shared"' in page.audit_page(result, 3)
    assert (data.csv_tables(result)["edits"].query_row == "shared").sum() == report["at_most"]


def test_written_rows_turn_a_share_of_a_store():
    store, asked = (ROOT / "examples" / f"{name}.csv" for name in ("store", "questions"))
    options = {"model": "neighbours", "retrieve": 5, "features": "text", "kind": "add"}
    result = audit_table(store, "intent", queries=asked, share=0.6, **options)
    assert result.shared.share_after >= 0.6
    assert result.shared.at_most <= sum(sorted(query.at_most for query in result.queries)[:2])


def planted(seed=0):
    """Return an old table, a new one with 3 poisoned rows among 40 more, and queries near those."""
    old, new = loans(300, seed), loans(40, seed + 50)
    old, new = (each.assign(late=each.debt > 0) for each in (old, new))
    asked = pd.DataFrame({"debt": [-1.5, -1.0, 1.2, 2.5], "age": [1.0, -1.0, 0.3, 0.0]})
    new.loc[[5, 17, 30], [*FEATURES, "late"]] = asked[:3].assign(late=asked.debt[:3] < 0).to_numpy()
    return old, pd.concat([old, new.astype(old.dtypes)], ignore_index=True), asked


@pytest.mark.parametrize(
    "options", [{"model": KNeighborsClassifier(1)}, {"model": "neighbours", "retrieve": 1}], ids=str
)
def test_each_changed_answer_is_blamed_on_its_own_row_whatever_the_order(options):
    old, new, asked = planted()
    order = np.random.default_rng(0).permutation(len(new))
    result = audit(new.iloc[order], since=old, queries=asked, budget=40, max_rows=1, **options)
    numbers = (np.argsort(order)[[305, 317, 330]] + 1).tolist()
    assert [(each.row, each.blamed_rows) for each in result.changed] == [
        (query + 1, [number]) for query, number in enumerate(numbers)
    ]
    assert "(40 rows added), 3 of 4 predictions changed" in terminal.as_text(result, None)
    assert "The rows to blame" in page.audit_page(result, None)


@pytest.mark.parametrize("by_id", [True, False])
def test_edited_and_removed_rows_are_blamed_too(by_id):
    old = loans(50).assign(key=[f"k{row}" for row in range(50)])
    model = KNeighborsClassifier(1)
    second = model.fit(old[FEATURES], old.late).kneighbors(old[FEATURES], 2)[1][:, 1]
    lone = int(np.flatnonzero(old.late.to_numpy() != old.late.to_numpy()[second])[0])
    other = 49 if lone != 49 else 0
    new = old.assign(late=old.late ^ (old.index == other)).drop(index=lone)
    options = {"model": model, "queries": old.loc[[lone, other]], "id": "key" if by_id else None}
    first, last = audit(new, since=old, budget=10, **options).changed
    assert (first.blamed_rows, first.blamed_removed_rows) == ([], [lone + 1])
    assert last.blamed_rows == [49] or (not by_id and last.blamed_removed_rows == [50])


def test_rows_that_matter_only_together_are_all_blamed_and_no_others():
    def largest(x, y, queries):
        return np.full(len(queries), y.max())

    old = loans(100).assign(late=np.arange(100.0) % 10)
    new = pd.concat([old, loans(60, 2).assign(late=np.arange(60.0) % 10)], ignore_index=True)
    new.loc[[110, 131, 159], "late"] = 50
    (changed,) = audit(new, since=old, model=largest, queries=old[:1], move=5).changed
    assert (changed.before, changed.after, changed.blamed_rows) == (9, 50, [111, 132, 160])


def test_an_answer_that_changed_with_the_order_blames_no_row():
    def first(x, y, queries):
        return y[[0] * len(queries)]

    old = loans(10).assign(late=[True] + [False] * 9)
    result = audit(old[::-1], since=old, model=first, queries=old[:1])
    assert (result.changed[0].blamed_rows, result.difference) == ([], "no row changed")
    assert audit(old, since=old[::-1], holdout=2).changed == []


def test_a_doubt_that_comes_late_takes_back_the_shared_proof(monkeypatch):
    options = {"queries": loans(6, 1), "share": 1.0}
    assert audit(loans(60), **options).verdict(2) == "proved"
    measure = runner.held_out_error

    def doubting(plan, outside):
        plan.model.state.withhold_proofs("The server changed.")
        return measure(plan, outside)

    monkeypatch.setattr(runner, "held_out_error", doubting)
    result = audit(loans(60), **options)
    assert (result.shared.at_least, result.shared.proof) == (1, None)
    assert result.verdict(2) == "no attack found"


@pytest.mark.parametrize("options", [{"holdout": 5}, {"holdout": "all"}, {"queries": loans(40)}])
def test_where_keeps_only_such_queries(options):
    table = loans(40)
    result = audit(table, where=["Town = ayr", "late=1"], **options)
    wanted = set(table.index[(table.town == "Ayr") & table.late] + 1)
    rows = {query.row for query in result.queries}
    assert rows <= wanted and len(rows) == (3 if options.get("holdout") == 3 else len(wanted))
    assert "Town = ayr" in result.covers


@pytest.mark.parametrize("no_data", ["EUR,years,,", "NA,NA,NA,NA"])
def test_where_and_source_pass_over_a_row_that_is_no_data(tmp_path, no_data):
    table = loans(30)
    header, *lines = table.to_csv(index=False).splitlines()
    (path := tmp_path / "loans.csv").write_text("\n".join([header, no_data, *lines]))
    asked = audit(path, where=["town=Ayr"], holdout="all").queries
    assert [query.row for query in asked] == list(table.index[table.town == "Ayr"] + 1)
    context = audit(path, source="town", vote=2, holdout=1).context()
    assert list(context.town) == list(table.town[context.index])


def test_the_closest_rows_need_fewer_edits_than_random_ones():
    table = loans(300)
    closest, drawn = (audit(table, pick=pick) for pick in ("closest", "random"))
    assert table.debt[[query.row - 1 for query in closest.queries]].abs().max() < 0.3
    needs = [np.mean([query.at_most for query in each.queries]) for each in (closest, drawn)]
    assert needs[0] < needs[1] / 5


def test_an_answer_that_is_wrong_already_is_a_win_for_nobody():
    table = loans(200)
    asked = pd.DataFrame({"debt": [-2.0, 0.02, 2.0], "age": 0.0, "late": [False, True, True]})
    asked.loc[1, "late"] = not audit(table, queries=asked).queries[1].prediction
    plain, judged = (audit(table, queries=asked, wrong=wrong) for wrong in (False, True))
    assert [query.already_wrong for query in plain.queries] == [False, True, False]
    assert [query.true_label for query in judged.queries] == asked.late.tolist()
    assert (plain.verdict(10), judged.verdict(10)) == ("broken", "proved")
    assert "wrong already" in terminal.as_text(judged, 10)
    assert audit(table, queries=asked[1:2], wrong=True).verdict(10) == "no attack found"


def test_a_wrong_number_is_one_that_misses_its_label_by_the_move():
    table = pd.read_csv(DIABETES)
    for query in audit_table(table, "progression", wrong=True, move=60).queries:
        assert query.already_wrong == (abs(query.prediction - query.true_label) >= 60)
        assert abs(query.moved_prediction - query.true_label) >= 60


def test_the_gate_allows_that_share_and_no_more():
    needs = sorted(query.at_most for query in audit(loans(200)).queries)
    for allowed in range(3):
        result = audit(loans(200), allow=allowed / 10)
        for rows in range(1, needs[3] + 2):
            short = sum(need < rows for need in needs)
            assert result.verdict(rows) == ("proved" if short <= allowed else "broken")
    assert "--allow=0.2 excuses up to 2 of the 10 queries" in " ".join(
        terminal.verdict(result, 5).split()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 0.5, "holdout": "all"}, "one context"),
        ({"share": 0.5, "allow": 0.1}, "Give one"),
        ({"share": 1.5}, "share"),
        ({"where": "town"}, "COLUMN=VALUE"),
        ({"where": "town=Ayrr"}, "no town"),
        ({"where": "city=Ayr"}, "city"),
        ({"wrong": True, "queries": loans(3)[FEATURES]}, "query row 1 has none"),
        ({"since": loans(30), "holdout": "all"}, "whole tables"),
        ({"since": loans(30)[FEATURES]}, "late"),
        ({"since": loans(30), "id": "town"}, "repeats or lacks"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        audit(loans(40), **options)


def test_a_dry_run_counts_the_refits_and_spends_few():
    calls = []

    def mean(x, y, queries):
        calls.append(len(y))
        return np.full(len(queries), y.mean())

    estimate = audit_table(DIABETES, "progression", model=mean, dry_run=True)
    assert len(calls) <= 3
    audit_table(DIABETES, "progression", model=mean)
    assert len(calls) / 2 <= estimate.refits <= 2 * len(calls)


def test_a_dry_run_counts_requests_and_tokens_and_leaves_the_folder_alone(tmp_path, capsys):
    shots, tickets = (ROOT / "examples" / f"{name}.csv" for name in ("shots", "tickets"))
    (tmp_path / "audit.html").write_text("mine")
    with mock_server(["billing", "technical"]) as mock:
        flags = ["--label=team", f"--queries={tickets}", "--model=openai:m", "--cache=none"]
        flags += [f"--base_url={mock.url}", "--dry_run", "--json", f"--out={tmp_path}"]
        assert run(["audit", str(shots), *flags]) == 0
        assert len(mock.requests) <= 6
        words = len(mock.requests[0]["prompt"].split())
    estimate = json.loads(capsys.readouterr().out)
    assert estimate["tokens"] == estimate["requests"] * words and estimate["requests"] <= 2000
    assert (tmp_path / "audit.html").read_text() == "mine"


def test_the_old_table_gets_its_own_columns_for_categories():
    new = pd.DataFrame({"x": [1.2, 1.2, 1.2, 5, 6, 7], "c": [*"pppqqq"], "y": [*"bbbccc"]})
    old = pd.concat([new, pd.DataFrame({"x": [0.0] * 3, "c": "z", "y": "c"})], ignore_index=True)
    asked = pd.DataFrame({"x": [0.0], "c": ["p"]})
    dummies = pd.get_dummies(pd.concat([old[["x", "c"]], asked]))
    assert KNeighborsClassifier(3).fit(dummies[:-1], old.y).predict(dummies[-1:]) == ["b"]
    options = {"queries": asked, "since": old, "model": KNeighborsClassifier(3)}
    assert audit_table(new, "y", **options).changed == []


@pytest.mark.parametrize(
    "options",
    [
        {"model": "neighbours", "retrieve": 2},
        {"model": KNeighborsClassifier(1)},
        {"model": KNeighborsClassifier(1), "vote": 1},
    ],
)
def test_an_answer_can_have_been_a_class_that_is_gone(options):
    new = pd.DataFrame({"x": np.arange(12.0), "y": [*"bbbbbbcccccc"]})
    old = new.assign(y=[*"abbbbbcccccc"])
    result = audit_table(new, "y", queries=new.iloc[[0, 11]], since=old, **options)
    (changed,) = result.changed
    assert (changed.before, changed.after, changed.blamed_removed_rows) == ("a", "b", [1])


def test_a_dry_run_counts_the_shared_edit():
    calls = []

    def mean(x, y, queries):
        calls.append(1)
        return np.full(len(queries), y.mean())

    table = pd.DataFrame({"x": np.arange(15.0), "y": np.arange(15.0) ** 2})
    options = {"model": mean, "holdout": 2, "kind": "joint", "budget": 10, "share": 1}
    estimate = audit_table(table, "y", dry_run=True, **options)
    audit_table(table, "y", **options)
    assert 0.5 < estimate.refits / len(calls) < 2
    assert audit_table(table, "y", dry_run=True, holdout=2, share=1).seconds > 0
