"""The audit of a store or a vote reads a table as the deployed class does."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from combination_cases import deployed_answers
from iclaudit import InputError, Retrieve, Vote, audit_table
from iclaudit.audit import Model, Prediction, Traits
from support import ROOT

STORE = pd.read_csv(ROOT / "examples" / "store.csv")
QUESTIONS = pd.read_csv(ROOT / "examples" / "questions.csv")


def predictions(result):
    return [query.prediction for query in result.queries]


def vector_tables():
    """Return a store of vectors, its queries, a reference classifier, and the queries' vectors.

    The vectors' lengths vary widely, so that cosine and distance disagree.
    """
    random = np.random.default_rng(3)
    vectors = (random.normal(size=(48, 5)) * random.uniform(0.1, 9, (48, 1))).round(4)
    table = pd.DataFrame({"vector": list(vectors), "y": np.where(vectors[:, 0] > 0, "p", "q")})
    plain = KNeighborsClassifier(5, metric="cosine").fit(vectors[:40], table.y[:40])
    return table[:40], table[40:][["vector"]], plain, vectors[40:]


@pytest.mark.parametrize("suffix", [None, ".jsonl", ".parquet", ".csv"])
def test_a_column_of_vectors_is_the_embedding(suffix, tmp_path):
    def saved(table, name):
        if suffix is None:
            return table
        path, lists = (
            tmp_path / f"{name}{suffix}",
            table.assign(vector=table.vector.map(np.ndarray.tolist)),
        )
        if suffix == ".jsonl":
            lists.to_json(path, orient="records", lines=True)
        else:
            (lists.to_csv if suffix == ".csv" else lists.to_parquet)(path, index=False)
        return path

    store, asked, plain, vectors = vector_tables()
    result = audit_table(
        saved(store, "store"), "y", queries=saved(asked, "asked"), retrieve=5, kind="add"
    )
    assert [query.retrieved for query in result.queries] == (
        plain.kneighbors(vectors)[1] + 1
    ).tolist()
    assert predictions(result) == plain.predict(vectors).tolist()
    assert all(query.exact for query in result.queries)
    edited = result.edited(result.queries[0])
    after = plain.fit(np.stack(edited.vector), edited.y).predict(vectors[:1])
    assert after[0] == result.queries[0].moved_prediction


@pytest.mark.parametrize("kind", ["label", "add", "feature"])
def test_a_vote_of_stores_takes_vectors(kind):
    store = vector_tables()[0]
    asked = pd.DataFrame({"vector": [np.array([9.0, n, 0, 0, 0]) for n in range(3)]})
    result = audit_table(store, "y", queries=asked[:3], retrieve=1, vote=9, kind=kind)
    assert result.has_proofs and deployed_answers(result, store, asked[:3])[0] == predictions(
        result
    )
    query = result.queries[0]
    assert deployed_answers(result, result.edited(query), asked[:1])[0] == [query.moved_prediction]


@pytest.mark.parametrize(
    ("cell", "message"),
    [([1.0, 2.0], "has 2 numbers"), ([0.0] * 5, "all zeros"), ("soon", "no list of numbers")],
)
def test_a_bad_vector_is_named(cell, message):
    store, asked, *_ = vector_tables()
    store = store.assign(vector=[*store.vector[:-1], cell])
    with pytest.raises(InputError, match=f"row 40.*{message}"):
        audit_table(store, "y", queries=asked, retrieve=5)


def test_an_estimator_that_takes_no_text_gets_the_embeddings():
    def embed(texts):
        return np.array([[text.count(letter) + 0.1 for letter in "aeilnoprst"] for text in texts])

    model = KNeighborsClassifier(5, weights="distance", metric="cosine")
    asked = pd.DataFrame({"text": [STORE.text[0] + "s", *QUESTIONS.text]})
    options = {"model": model, "retrieve": 5, "embed": embed, "features": "text"}
    result = audit_table(STORE, "intent", queries=asked, **options)
    assert (
        predictions(result)
        == model.fit(embed(STORE.text), STORE.intent).predict(embed(asked.text)).tolist()
    )
    # The near copy outweighs the other four rows, so its label alone decides.
    assert (result.queries[0].at_least, result.queries[0].at_most) == (1, 1)


@pytest.mark.parametrize(
    ("texts", "query"),
    [
        (
            ["荷物がまだ届きません", "パスワードを忘れました", "返金をお願いします"],
            "荷物が届きません",
        ),
        (["พัสดุยังไม่มาถึง", "ลืมรหัสผ่านของฉัน", "ขอคืนเงินได้ไหม"], "พัสดุมาถึงเมื่อไร"),
        (
            ["택배가 안 왔어요", "비밀번호를 잊었어요", "환불 해 주세요"],
            unicodedata.normalize("NFD", "택배가 왔어요"),
        ),
        (["मेरा काम कब", "मेरा कम कब", "मेरा कोम कब"], "काम"),
    ],
)
def test_text_in_any_script_is_embedded(texts, query):
    texts = [texts[1] + "!", texts[2] + "!", *texts[::-1]]
    store = pd.DataFrame({"text": texts, "likes": [1, 2, 3, 5, 9], "y": [*"bccba"]})
    asked = pd.DataFrame({"text": [query], "likes": [1]})
    result = audit_table(store, "y", queries=asked, retrieve=1, features=["text", "likes"])
    assert predictions(result) == ["a"]


def test_sources_and_classes_are_taken_as_they_are_spelled(tmp_path):
    rows = {"at": range(6), "who": ["kim", "kim ", "Kim", "lee", "max", "ned"]}
    pd.DataFrame(rows).assign(y=["spam"] * 3 + ["ham", "ham", "Ham"]).to_csv(
        tmp_path / "t.csv", index=False
    )
    asked = pd.DataFrame({"at": [0, 5]})
    options = {"model": "neighbours", "retrieve": 3, "source": "who", "queries": asked}
    result = audit_table(tmp_path / "t.csv", "y", **options)
    assert [query.retrieved for query in result.queries] == [[1, 2, 3], [6, 5, 4]]
    assert result.classes == ["Ham", "ham", "spam"]
    assert "one row of each source" in " ".join(result.assumes)
    assert "source=rows['who']" in result.deploy


def test_classes_that_are_numbers_are_deployed_as_classes():
    store, asked = (
        pd.DataFrame({"at": range(6), "y": [3, 3, 3, 40, 52, 60]}),
        pd.DataFrame({"at": [2]}),
    )
    result = audit_table(store, "y", model="neighbours", retrieve=6, classify=True, queries=asked)
    by_option = Retrieve("neighbours", 6, options={"classify": True}).fit(store[["at"]], store.y)
    assert predictions(result) == deployed_answers(result, store, asked)[0] == [3]
    assert by_option.predict(asked).tolist() == result.fitted().predict(asked).tolist() == [3]


@pytest.mark.parametrize("scale", [None, {"price": 1}])
def test_a_word_among_numbers_is_refused_when_deployed(scale):
    x = pd.DataFrame({"price": ["10", "11", "12", "on request"]})
    with pytest.raises(InputError, match="'on request'"):
        Retrieve("neighbours", 3, scale=scale).fit(x, [*"aabb"])


def test_losing_a_categorys_last_row_moves_no_other_row_of_a_vote():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": random.normal(size=60), "town": ["rare", *random.choice([*"pq"], 59)]}
    )
    table["y"] = np.where(table.a + random.normal(size=60) > 0, "yes", "no")
    model, asked = DecisionTreeClassifier(random_state=0), table[1:21]
    result = audit_table(
        table, "y", model=model, vote=7, queries=asked, kind="drop", budget=1, max_rows=1
    )
    (_, before, x), (_, after, _) = (
        deployed_answers(result, rows, asked, model) for rows in (table, table[1:])
    )
    assert (before.votes(x) != after.votes(x)).any(axis=1).sum() <= 1


def test_a_true_or_false_label_may_be_an_amount_in_a_vote():
    table = pd.DataFrame({"a": np.arange(30.0), "y": np.arange(30) > 14})
    result = audit_table(table, "y", vote=3, threshold=0.5, queries=table[[False] * 29 + [True]])
    plain = Vote("ridge", 3).fit(table[["a"]], table.y.astype(float)).predict(table[["a"]][29:])
    assert predictions(result) == pytest.approx(plain) and result.has_proofs


class Doubtful(Model):
    """A model that predicts the commonest class, and withholds proofs for queries below 0."""

    traits = Traits(classifies=True)

    def predict(self, context, queries):
        counts = np.bincount(context.y.astype(int), minlength=len(context.classes))
        return Prediction.of(np.tile(counts.astype(float), (len(queries), 1)))

    def withheld(self, context, queries):
        return {int(place): "It is below 0." for place in np.flatnonzero(queries[:, 0] < 0)}


@pytest.mark.parametrize("wrappers", [{"retrieve": 5}, {"vote": 5}, {"retrieve": 3, "vote": 5}])
def test_a_wrapper_withholds_what_its_model_withholds(wrappers):
    table = pd.DataFrame({"at": np.arange(40.0), "y": ["a"] * 39 + ["b"]})
    asked = pd.DataFrame({"at": [-1, 1]})
    result = audit_table(table, "y", model=Doubtful("doubtful"), queries=asked, **wrappers)
    assert [query.at_least > 1 for query in result.queries] == [False, True]


@pytest.mark.parametrize("model", [Retrieve("neighbours", 4), Vote(Retrieve("neighbours", 1), 4)])
def test_certify_lets_the_attacker_write_a_new_class(model):
    x, y = pd.DataFrame({"text": [f"note number {n}" for n in range(24)]}), ["m"] * 23 + ["z"]
    asked = pd.DataFrame({"text": ["note"]})
    # Two rows of a class that sorts first tie with the other two, and two of "z" lose that tie.
    assert model.fit(x, y).certify(asked, kind="add").tolist() == [2]
    model.set_params(options={"classes": ["m", "z"]})
    assert model.fit(x, y).certify(asked, kind="add").tolist() == [3]


@pytest.mark.parametrize("k", [1, 7, 15])
def test_certify_counts_the_rows_that_move_a_median(k):
    x, y = pd.DataFrame({"a": np.arange(30.0) ** 1.1}), np.arange(30) % 2 / 10
    model = Retrieve("neighbours", k).fit(x, y)
    assert model.certify(x[12:13], move=3).tolist() == [k // 2 + 1]


def test_an_added_copy_of_a_stored_row_may_come_first():
    options = {"retrieve": 1, "features": "text", "kind": "add"}
    assert audit_table(STORE, "intent", queries=STORE[:2], **options).verdict(2) != "proved"
