"""Tests that embeddings, retrievers and cached vectors are checked before a proof trusts them."""

import contextlib
import itertools
import sqlite3
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.naive_bayes import GaussianNB

from iclaudit import InputError, Retrieve, Vote, audit_table
from mock_server import mock_server
from support import ROOT

STORE = pd.read_csv(ROOT / "examples" / "store.csv")
QUESTIONS = pd.read_csv(ROOT / "examples" / "questions.csv")


def audit(store=STORE, **options):
    """Audit a store of texts, by default with five rows retrieved for each example question."""
    defaults = {"retrieve": 5, "queries": QUESTIONS, "features": "text"}
    return audit_table(store, "intent", **defaults | options)


def letters(texts, alphabet="aeioupdrlg"):
    """Embed each text as its counts of the `alphabet`'s letters, offset so that none is zero."""
    return np.array([[text.lower().count(letter) + 0.01 for letter in alphabet] for text in texts])


def retrieved(result):
    return [query.retrieved for query in result.queries]


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Yield a mock of an OpenAI-compatible embedding server.

    A test may change its function `embed` and its `max_batch`. Its `texts` are those that it has
    embedded, and its `options` point an audit at it.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))

    def answer(mock, body, number):
        if len(body["input"]) > mock.max_batch:
            return 413, {"error": {"message": "The batch is too large."}}
        mock.texts += body["input"]
        rows = [
            {"index": index, "embedding": list(vector)}
            for index, vector in enumerate(mock.embed(body["input"]))
        ]
        del rows[0]["index"]  # Some servers leave out a field that has its default value.
        return 200, {"data": rows}

    with mock_server([], embed=letters, max_batch=999, texts=[]) as mock:
        handler = type("Embeds", (mock.RequestHandlerClass,), {"answer": staticmethod(answer)})
        mock.RequestHandlerClass = handler
        mock.options = {"embed": "openai:e", "base_url": mock.url}
        yield mock


def many_texts(count):
    """Return a store of `count` distinct texts, which are the example store's with suffixes."""
    texts = [
        f"{text} {'a' * (n // 24)}" for n, text in zip(range(count), itertools.cycle(STORE.text))
    ]
    return pd.DataFrame({"text": texts, "intent": np.resize(STORE.intent, count)})


def test_a_server_that_takes_few_texts_at_once_gives_the_same_audit(server):
    server.max_batch = 5
    assert retrieved(audit(**server.options)) == retrieved(audit(embed=letters))


def test_a_dry_run_counts_the_requests_and_sends_no_text_of_the_users(server):
    store = many_texts(600)
    estimate = audit(store, dry_run=True, **server.options)
    assert estimate.requests >= 3 and estimate.tokens > 600
    assert not set(server.texts) & {*store.text, *QUESTIONS.text}


def test_a_finished_audit_keeps_a_servers_vectors_only_in_a_named_cache(server, tmp_path):
    store = many_texts(300)
    for options, is_kept in (({}, False), ({"cache": tmp_path / "named"}, True)):
        first = audit(store, **server.options, **options)
        server.texts.clear()
        assert retrieved(audit(store, **server.options, **options)) == retrieved(first)
        assert (len(set(server.texts)) < 150) == is_kept
    assert b"parcel" not in b"".join(file.read_bytes() for file in (tmp_path / "named").iterdir())


@pytest.mark.parametrize("changed", ["", "parcel"])
def test_a_named_cache_is_dropped_when_the_servers_weights_change(server, tmp_path, changed):
    def new_weights(texts):
        return np.vstack(
            [letters([t], "tnshcmywfb" if changed in t else "aeioupdrlg") for t in texts]
        )

    options = server.options | {"cache": tmp_path / "named"}
    before = audit(**options)
    server.embed = new_weights
    assert retrieved(audit(**options)) == retrieved(audit(embed=new_weights)) != retrieved(before)


def test_damaged_vectors_in_the_cache_are_embedded_again(server, tmp_path):
    options = server.options | {"cache": tmp_path / "named"}
    before = audit(**options)
    for path in (tmp_path / "named").glob("*.sqlite"):
        with contextlib.closing(sqlite3.connect(path)) as cache, cache:
            cache.execute("UPDATE vectors SET vector = zeroblob(length(vector))")
    assert retrieved(audit(**options)) == retrieved(before)


def test_an_audit_goes_on_if_the_default_cache_cannot_be_written(server, tmp_path):
    (tmp_path / "default").write_text("A file is in the folder's place.")
    assert audit(**server.options).has_proofs


def test_a_function_is_never_cached(tmp_path, monkeypatch):
    (tmp_path / "own_embedding.py").write_text(
        "alphabet = 'aeioupdrlg'\n"
        "def embed(texts):\n"
        "    return [[text.lower().count(c) + 0.01 for c in alphabet] for text in texts]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = {"embed": "own_embedding:embed", "cache": tmp_path / "cache"}
    before = audit(**options)
    sys.modules["own_embedding"].alphabet = "tnshcmywfb"
    after = audit(**options)
    del sys.modules["own_embedding"]
    assert retrieved(before) != retrieved(after)
    assert retrieved(after) == retrieved(audit(embed=lambda texts: letters(texts, "tnshcmywfb")))
    assert not list((tmp_path / "cache").glob("*"))


def fitted_on_each_batch(texts):
    return TfidfTransformer().fit_transform(
        HashingVectorizer(n_features=256, norm=None).transform(texts)
    )


def centred_on_each_batch(texts):
    return letters(texts) - letters(texts).mean(axis=0) + 0.5


@pytest.mark.parametrize("embed", [fitted_on_each_batch, centred_on_each_batch])
@pytest.mark.parametrize("vote", [None, 3])
def test_an_embedding_that_depends_on_its_batch_gets_no_proof(embed, vote):
    result = audit(embed=embed, vote=vote, kind="add")
    assert not result.has_proofs and "embedded with other texts" in " ".join(result.notes)
    with pytest.raises(InputError, match="Nothing can be certified"):
        Retrieve("neighbours", 5, embed).fit(STORE.text, STORE.intent).certify(QUESTIONS.text)


def test_the_attacker_wins_every_tie_within_an_embeddings_noise():
    angles = {"query": 0, "a one": 0.1, "a two": 0.2, "a three": 0.8, "b one": 0.801, "b two": 2}
    store = pd.DataFrame({"text": list(angles)[1:], "intent": [*"aaabb"]})
    random = np.random.default_rng(0)

    def lower_bound(noise):
        def embed(texts):
            noisy = [angles[text] for text in texts] + noise * random.uniform(-1, 1, len(texts))
            return np.column_stack([np.cos(noisy), np.sin(noisy)])

        queries = pd.DataFrame({"text": ["query"]})
        return audit(store, embed=embed, retrieve=3, queries=queries).at_least

    # With more noise, "b one" may be retrieved in place of "a three", which saves one flip.
    assert (lower_bound(1e-7), lower_bound(0.004)) == (2, 1)


def shared_words(store, query):
    """Return the indices of all the `store`'s rows, by most words in common with the `query`."""
    overlap = [len(set(query.text.lower().split()) & set(t.lower().split())) for t in store.text]
    return np.argsort(-np.array(overlap), kind="stable")


@pytest.mark.parametrize("period", [2, 7, 40])
def test_a_retriever_that_sometimes_misses_a_row_gets_no_proof(period):
    calls = itertools.count(1)

    def approximate(store, query):
        rows = shared_words(store, query)
        if next(calls) % period == 0:
            rows = rows[1:]
        return rows[:5].tolist()

    result = audit(retriever=approximate, retrieve=None, model="neighbours")
    assert not result.has_proofs and "gave other rows" in " ".join(result.notes)


def test_a_query_that_retrieves_nothing_has_no_prediction_and_the_others_are_audited():
    def above_a_threshold(store, query):
        return [] if query.text == QUESTIONS.text[1] else shared_words(store, query)[:3].tolist()

    result = audit(retriever=above_a_threshold, retrieve=None, model="neighbours")
    assert [query.row for query in result.queries] == [1, 3] and list(result.unanswered) == [2]
    assert result.verdict(1) == "no attack found"


@pytest.mark.parametrize(
    "model",
    [
        Retrieve("neighbours", 5),
        Retrieve(GaussianNB(), 9, letters),
        Vote(Retrieve("neighbours", 3, letters), 3),
    ],
)
def test_several_threads_get_the_same_predictions_as_one(model):
    store = many_texts(96)
    queries = [f"{text} {n}" for n, text in enumerate([*STORE.text] * 2)]
    expected = model.fit(store.text, store.intent).predict(queries).tolist()
    model.fit(
        store.text, store.intent
    )  # This empties the caches, so the threads race to fill them.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda text: model.predict([text])[0], queries)) == expected
    finally:
        sys.setswitchinterval(interval)
    assert model.predict(queries).tolist() == expected


@pytest.mark.parametrize("parts", [None, 2])
def test_a_deployed_model_keeps_nothing_of_its_queries(parts):
    model = Retrieve("neighbours", 3, lambda texts: np.tile(letters(texts), 100))
    model = (Vote(model, parts) if parts else model).fit(STORE.text, STORE.intent)
    model.predict(["a first call may import something"])
    tracemalloc.start()
    try:
        for batch in range(4):
            model.predict([f"query {batch} {n}" for n in range(50)])
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 50 * 1000 * 8  # The vectors of a single batch would take this many bytes.


def static_model(folder, vectors, **options):
    """Save a model that averages fixed word `vectors`, and return an audit's options for it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel(dict(zip(vectors, itertools.count())), unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    table = StaticEmbedding(tokenizer, np.float32(list(vectors.values())))
    SentenceTransformer(modules=[table], **options).save(str(folder), create_model_card=False)
    return {"embed": f"hf:{folder}", "retrieve": 1, "queries": pd.DataFrame({"text": ["q q"]})}


VECTORS = {
    "?": (1, 1),
    "q": (1, 0),
    "along": (5, 0.1),
    "long": (9, 5),
    "near": (1, 0.5),
    "up:": (1, 9),
}
WORD_STORE = pd.DataFrame(
    [(f"{w} {w}", w) for w in ("along", "long", "near")], columns=["text", "intent"]
)


@pytest.mark.extra
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("measure", "nearest"), [("cosine", "along"), ("dot", "long"), ("euclidean", "near")]
)
def test_a_sentence_transformers_own_similarity_measure_is_used(measure, nearest, tmp_path):
    options = static_model(tmp_path, VECTORS, similarity_fn_name=measure)
    assert audit(WORD_STORE, cache="none", **options).queries[0].prediction == nearest


@pytest.mark.extra
@pytest.mark.filterwarnings("ignore")
def test_cached_vectors_follow_the_models_files_and_prefixes(tmp_path):
    def prediction(vectors, **more):
        options = static_model(tmp_path / "model", vectors) | more
        return audit(WORD_STORE, cache=tmp_path / "cache", **options).queries[0].prediction

    assert prediction(VECTORS) == "along"
    assert prediction(VECTORS | {"near": (1, 0)}) == "near"
    assert prediction(VECTORS, query_prefix="up: ") == "long"
