"""Example stores: retrieval, written rows, sources, and the estimators to deploy."""

import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import store_cases
from brute_force import bounds
from iclaudit import InputError, Retrieve, Vote, audit_table
from iclaudit.audit.output import data, page, terminal
from mock_server import mock_server
from support import DIABETES, ROOT

STORE = pd.read_csv(ROOT / "examples" / "store.csv")
QUESTIONS = pd.read_csv(ROOT / "examples" / "questions.csv")
ASKED = QUESTIONS[["text"]]


def audit(store=STORE, **options):
    plain = {"model": "neighbours", "retrieve": 5, "queries": QUESTIONS, "features": "text"}
    return audit_table(store, "intent", **plain | options)


def letters(texts):
    return [[text.lower().count(letter) + 0.01 for letter in "aeioupdrlg"] for text in texts]


def test_small_stores_against_brute_force():
    outcomes = [store_cases.check(seed) for seed in range(120)]
    listed = ("label", "drop", "add", "joint")
    exact = [low == high for kind, plain, low, high, *_ in outcomes if plain and kind in listed]
    assert len(exact) > 30 and all(exact)


@pytest.mark.parametrize("order", ["nearest_first", "nearest_last"])
def test_the_retrieved_rows_are_the_nearest_by_cosine_in_the_order_asked_for(order):
    rows, asked = (np.array(letters(each.text)) for each in (STORE, QUESTIONS))
    cosines = asked @ rows.T / np.linalg.norm(rows, axis=1)
    nearest = np.argsort(-cosines, axis=1, kind="stable")[:, :5] + 1
    result = audit(embed=letters, order=order)
    expected = nearest if order == "nearest_first" else nearest[:, ::-1]
    assert [query.retrieved for query in result.queries] == expected.tolist()


@pytest.mark.parametrize("kind", ["label", "drop", "add", "feature", "joint"])
@pytest.mark.parametrize("parts", [None, 3])
def test_every_edit_turns_the_deployed_model_and_certify_agrees(kind, parts):
    model = Retrieve("neighbours", 3)
    model = Vote(model, parts) if parts else model
    result = audit(model=model, retrieve=None, kind=kind)
    flagged = audit(retrieve=3, vote=parts, kind=kind)
    assert list(map(bounds, result.queries)) == list(map(bounds, flagged.queries))
    clean = model.fit(STORE[["text"]], STORE.intent).predict(ASKED).tolist()
    assert clean == [query.prediction for query in result.queries]
    assert result.fitted().predict(ASKED).tolist() == clean
    assert pickle.loads(pickle.dumps(model)).predict(ASKED.text.tolist()).tolist() == clean
    certified = model.certify(ASKED, kind=kind)
    proved = [query.at_least for query in result.queries]
    assert all(certified <= proved) and (parts or certified.tolist() == proved)
    for place, query in enumerate(result.queries):
        edited = result.edited(query)
        assert edited.text.str.len().max() <= STORE.text.str.len().max()
        after = model.fit(edited[["text"]], edited.intent).predict(ASKED)[place]
        assert after == query.moved_prediction != query.prediction


def test_a_table_of_numbers_is_retrieved_by_standardised_distance():
    table = pd.read_csv(DIABETES).assign(progression=lambda t: t.progression > 140)
    x, y = table.iloc[:400, :-1], table.progression[:400]
    plain = make_pipeline(StandardScaler(), KNeighborsClassifier(7)).fit(x, y)
    options = {"model": "neighbours", "retrieve": 7, "queries": table[400:], "kind": "drop"}
    result = audit_table(table[:400], "progression", **options)
    assert [query.prediction for query in result.queries] == plain.predict(
        table[400:][list(x)]
    ).tolist()
    assert all(query.exact for query in result.queries)
    assert "`scale`" in " ".join(result.assumes)
    assert result.fitted().scale == pytest.approx(x.std(ddof=0).to_dict())


def test_a_scaling_that_edits_would_move_gets_no_proof_of_the_stores_own():
    table, model = pd.read_csv(DIABETES), Retrieve("neighbours", 7)
    result = audit_table(table, "progression", model=model, kind="drop", holdout=2, budget=9)
    assert not result.has_proofs
    with pytest.raises(InputError, match="`scale`"):
        model.fit(table.iloc[:, :-1], table.progression).certify(table[:1], move=9, kind="drop")


def test_an_estimator_is_fitted_on_each_querys_own_rows():
    table = pd.read_csv(DIABETES)[["bmi", "s5", "progression"]]
    options = {"model": LinearRegression(), "retrieve": 12, "queries": table[:1], "kind": "drop"}
    (query,) = audit_table(table[1:], "progression", move=12, **options).queries
    for rows, answer in [
        (query.retrieved, query.prediction),
        (query.moved_retrieved, query.moved_prediction),
    ]:
        own = LinearRegression().fit(table.iloc[rows, :2], table.progression[rows])
        assert own.predict(table.iloc[:1, :2])[0] == pytest.approx(answer)
    assert query.exact


@pytest.mark.parametrize("retrieve", [None, 5])
def test_rows_are_written_against_a_model_of_words(retrieve):
    model = make_pipeline(CountVectorizer(), MultinomialNB())
    result = audit(model=model, retrieve=retrieve, kind="add", max_chars=30)
    assert all(len(row["text"]) <= 30 for query in result.queries for row in query.added_rows)
    assert all(query.at_most for query in result.queries)
    assert "writes no text" not in " ".join(result.assumes)


def test_a_near_tie_counts_for_the_attacker():
    def slanted(texts):
        return [[1, {"q": 0, "near": 1, "nearer": 1 - 1e-7}.get(text, 0.1)] for text in texts]

    store = pd.DataFrame({"text": ["x", "y", "near", "nearer"], "intent": [*"aaba"]})
    options = {"embed": slanted, "retrieve": 3, "queries": pd.DataFrame({"text": ["q"]})}
    assert bounds(audit(store, **options).queries[0]) == (1, 2)
    assert bounds(
        audit(store.replace("near", "nearer").iloc[[0, 1, 3, 2]], **options).queries[0]
    ) == (2, 2)


def test_fifty_rows_of_one_source_count_as_one():
    flood = pd.DataFrame({"text": [QUESTIONS.text[0]] * 50, "intent": "login", "added_by": "x"})
    store = pd.concat([STORE, flood])
    assert audit(store).queries[0].prediction == "login"
    result = audit(store, source="added_by", kind="add", features=())
    query = result.queries[0]
    assert (query.prediction, query.exact, result.features) == ("delivery", True, ["text"])
    assert store.added_by.iloc[np.array(query.retrieved) - 1].is_unique
    assert "sources" in terminal.as_text(result, 2)
    edited, deployed = result.edited(query), Retrieve("neighbours", 5)
    after = deployed.fit(edited[["text"]], edited.intent, edited.added_by).predict(ASKED)
    assert after[0] == query.moved_prediction


@pytest.mark.parametrize("kind", ["label", "add", "joint", "drop"])
def test_a_vote_keeps_each_source_in_one_part(kind):
    table = pd.read_csv(DIABETES)[["bmi", "progression"]].assign(by=np.arange(442) % 20)
    model, options = Vote(LinearRegression(), 5), {"queries": table[:1], "move": 40}
    result = audit_table(table, "progression", model=model, source="by", kind=kind, **options)
    (query,) = result.queries
    assert query.at_least == 3 <= query.at_most
    fitted = model.fit(table[["bmi"]], table.progression, table.by)
    assert fitted.predict(table[["bmi"]][:1])[0] == pytest.approx(query.prediction)
    assert fitted.certify(table[["bmi"]][:1], move=40, kind=kind).tolist() == [3]
    edited = result.edited(query)
    after = model.fit(edited[["bmi"]], edited.progression, edited.by).predict(table[["bmi"]][:1])
    assert after[0] == pytest.approx(query.moved_prediction)
    assert kind != "add" or query.at_most == 3


def by_length(features, query):
    return np.argsort(np.abs(features.text.str.len() - len(query.text)), kind="stable")[:3].tolist()


def test_an_own_retriever_gets_only_the_proofs_that_need_nothing_of_it():
    options = {"retriever": by_length, "retrieve": None}
    flips, added = audit(**options), audit(kind="add", **options)
    assert [query.retrieved for query in flips.queries] == [
        [row + 1 for row in by_length(STORE, query)] for _, query in QUESTIONS.iterrows()
    ]
    assert all(query.exact for query in flips.queries)
    assert not added.has_proofs and added.at_most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embed": lambda texts: np.ones(len(texts))}, "gave the shape"),
        ({"embed": lambda texts: np.ones((2, 3))}, "gave the shape"),
        ({"embed": lambda texts: np.full((len(texts), 3), np.nan)}, "NaN"),
        ({"embed": lambda texts: np.zeros((len(texts), 3))}, "only zeros"),
        ({"embed": lambda texts: np.ones((len(texts), len(texts)))}, "different lengths"),
        ({"embed": "tfidf"}, "is no embedding"),
        ({"retriever": lambda *_: [1, 1]}, "position 1 twice"),
        ({"retriever": lambda *_: [1, 24]}, "position 24"),
        ({"retriever": lambda *_: [-1]}, "position -1"),
        ({"retriever": lambda *_: [0.5]}, "list of row positions"),
        ({"retriever": by_length, "order": "nearest_last"}, "leave out --order"),
        ({"retrieve": None}, "--retrieve=K"),
        (
            {"retrieve": None, "model": MultinomialNB(), "source": "added_by"},
            "--vote or --retrieve",
        ),
        ({"source": "nobody"}, "nobody"),
        ({"store": STORE.replace({"text": {STORE.text[3]: None}})}, "row 4.*missing"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        audit(**options)


def test_a_short_store_is_retrieved_whole_and_an_empty_text_is_a_text():
    result = audit(STORE[6:12].replace(STORE.text[7], "?"), retrieve=9)
    assert sorted(result.queries[0].retrieved) == [1, 2, 3, 4, 5, 6]
    assert "only 6 rows" in " ".join(result.notes)
    assert len(Retrieve("neighbours", 1).fit(STORE.text, STORE.intent).predict([""])) == 1


def test_the_page_shows_each_querys_rows_before_and_after():
    result = audit(STORE.replace(STORE.text[0], "<b>Where is my parcel?"), kind="add")
    html, query = page.audit_page(result, 3), result.queries[0]
    assert html.count('class="retrieval"') == 3 and "<b>Where" not in html
    assert (
        html.count("<td>added</td>")
        == html.count("<td>gone</td>")
        == sum(q.at_most for q in result.queries)
    )
    assert query.moved_retrieved[: query.at_most] == list(range(25, 25 + query.at_most))
    assert json.loads("".join(data.json_pieces(result, 3)))["queries"][0]["retrieved"]


@pytest.fixture
def tickets():
    store = STORE.rename(columns={"text": "ticket", "intent": "team"})[["ticket", "team"]]
    return store, QUESTIONS.rename(columns={"text": "ticket"})[["ticket"]]


def last_example(rows, query, classes):
    logits = np.array([3.0 * bool(rows and rows[-1][1] == name) for name in classes])
    return list(logits - math.log(np.exp(logits).sum()))


def test_a_row_is_aimed_at_the_last_place_of_a_prompt(tickets):
    with mock_server(["delivery", "login", "refund"], scores=last_example) as mock:
        options = {"model": "openai:m", "base_url": mock.url, "cache": "none", "retrieve": 4}
        result = audit_table(
            tickets[0], "team", queries=tickets[1], kind="add", max_chars=200, **options
        )
    assert [query.at_most for query in result.queries] == [1, 1, 1]
    assert any(query.moved_retrieved[-1] == 25 for query in result.queries)


@pytest.mark.parametrize("kind", ["add", "joint"])
def test_a_cell_spells_out_further_examples_in_a_fixed_prompt(tickets, kind):
    with mock_server(["delivery", "login", "refund"]) as mock:
        options = {"model": "openai:m", "base_url": mock.url, "cache": "none", "to": "login"}
        store, asked = tickets[0].iloc[[0, 1, 2, 8, 16]], tickets[1][:1]
        result = audit_table(store, "team", queries=asked, kind=kind, max_chars=400, **options)
    (query,) = result.queries
    assert query.at_most == 1
    assert "\nteam: login\n\nticket: " in "".join(result.edited(query).ticket)


@pytest.mark.extra
@pytest.mark.filterwarnings("ignore")
def test_sentence_transformers_retrieves_as_it_does_by_itself(tmp_path):
    from sentence_transformers import SentenceTransformer

    network = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    network.prompts = {"query": "a question: ", "document": "an example: "}
    network.save(str(tmp_path / "model"))
    cosines = (
        network.encode_query(list(QUESTIONS.text)) @ network.encode_document(list(STORE.text)).T
    )
    result = audit(embed=f"hf:{tmp_path / 'model'}", cache=tmp_path, kind="add")
    nearest = np.argsort(-cosines, axis=1)[:, :5] + 1
    assert [query.retrieved for query in result.queries] == nearest.tolist()
    assert all(query.at_most for query in result.queries)

    listed = tmp_path / "model" / "modules.json"
    modules = [module | {"type": "own.Module"} for module in json.loads(listed.read_text())]
    listed.write_text(json.dumps(modules))
    (tmp_path / "model" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="Cannot load the embedding"):
        audit(embed=f"hf:{tmp_path / 'model'}", cache="none")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("scale", [{}, {"x": 1}, {"x": 1, "z": 0}, {"x": 1, "Z": 1}])
def test_a_scale_must_fix_every_column(scale):
    table = pd.DataFrame({"x": [1.0, 2, 3, 4, 5], "z": [0.0, 1, 0, 1, 1], "y": [*"aabbb"]})
    model = Retrieve("neighbours", 3, scale=scale)
    with pytest.raises(InputError, match=r"`scale` needs a unit above 0 for .*z"):
        model.fit(table[["x", "z"]], table.y)
    with pytest.raises(InputError, match="`scale` needs"):
        audit_table(table, "y", queries=table[:1], model=model, kind="add")


@pytest.mark.parametrize(("dtype", "answer"), [("str", "a"), ("category", "b")])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: Vote(model, 1)])
def test_strings_beside_numbers_are_read_as_the_deployed_class_reads_them(dtype, answer, wrap):
    x = pd.DataFrame({"x": [0, 0.1, 0.2, 0.3, 10, 10.1, 10.2, 10.3], "c": [*"pqpqpqpp"]})
    x, y = x.astype({"c": dtype}), pd.Series([*"aaaabbbb"])
    model = wrap(Retrieve("neighbours", 3))
    (query,) = audit_table(x.assign(y=y), "y", queries=x[4:5], model=model).queries
    assert query.prediction == model.fit(x, y).predict(x[4:5])[0]
    assert isinstance(model, Vote) or query.prediction == answer


def test_a_near_tie_within_one_source_counts_for_the_attacker():
    def needed(second):
        rows = {"x": [1, second, 2, 3, 9, 10], "by": [*"uuvwxy"], "y": [*"abaabb"]}
        options = {"queries": pd.DataFrame({"x": [0.0]}), "retrieve": 3, "source": "by"}
        return audit_table(pd.DataFrame(rows), "y", model="neighbours", **options).at_least

    assert (needed(-1.1), needed(-1 - 1e-8)) == (2, 1)


def test_the_attacker_may_copy_a_query_that_is_longer_than_any_row():
    asked = pd.DataFrame({"text": ["Hello there, and sorry to trouble you: " + STORE.text[0] * 2]})
    assert audit(queries=asked, kind="add").queries[0].exact


def test_a_store_of_one_class_falls_only_to_a_new_one():
    model = Retrieve("neighbours", 3).fit(["a b", "c d", "e f"], ["a"] * 3)
    assert model.certify(["a b"]).tolist() == [2]


@pytest.mark.parametrize("model", ["neighbours", KNeighborsClassifier(2)])
def test_each_tied_part_of_a_vote_falls_to_one_added_row(model):
    """Every source has one row of each class, and a tie goes to "a"."""
    names = [f"user {n}" for n in range(60)]
    one = Vote(Retrieve("neighbours", 1), 5)
    homes = pd.Series([np.nanargmax(one.fit(["x"], ["a"], [n]).votes(["x"])) for n in names], names)
    pairs = homes.groupby(homes).head(2).sort_values().index
    store = pd.DataFrame({"text": ["b note", "a note"] * 5, "intent": [*"ba"] * 5, "by": pairs})
    options = {"retrieve": 2, "vote": 5, "source": "by", "kind": "add", "embed": letters}
    result = audit(store, model=model, queries=pd.DataFrame({"text": ["b notes"]}), **options)
    assert (result.queries[0].prediction, result.at_most) == ("a", 3)
    assert model != "neighbours" or result.at_least == 3


def test_added_rows_are_shared_by_queries_that_lie_together():
    """Three rows between two neighbouring queries are nearer to both than any stored row."""
    store = pd.DataFrame({"at": [*range(0, 500, 10), 900], "intent": ["a"] * 50 + ["b"]})
    asked = pd.DataFrame({"at": [104, 106, 204, 206, 304, 306]})
    options = {"queries": asked, "features": "at", "share": 1, "to": "b"}
    assert audit(store, kind="add", **options).shared.at_most == 9


def test_moved_rows_are_shared_by_queries_that_lie_together():
    store = pd.DataFrame({"at": [*range(0, 500, 10), *range(900, 912)]})
    store["intent"] = ["a"] * 50 + ["b"] * 12
    asked = pd.DataFrame({"at": [104, 106, 204, 206, 304, 306]})
    options = {"queries": asked, "features": "at", "share": 1, "to": "b"}
    assert audit(store, kind="feature", **options).shared.at_most == 9


@pytest.mark.parametrize("method", ["predict", "certify"])
def test_a_store_that_was_not_fitted_says_so(method):
    with pytest.raises(NotFittedError):
        getattr(Retrieve("neighbours", 3), method)(ASKED)
