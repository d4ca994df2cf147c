"""`openai:` models, against a mock server."""

import contextlib
import random
import re
import time

import pytest

from iclaudit import InputError, audit_table
from iclaudit.adapters.language.replies import class_named
from iclaudit.cli.main import run
from language_models import SHOTS, TICKETS, assert_equal_counts, brute_force, chat_messages
from mock_server import mock_server, scores
from support import ROOT

# Four examples of one class and one of the other, so that one flip is seldom enough.
FEW, ASKED = SHOTS.iloc[[0, 1, 2, 5, 7]].reset_index(drop=True), TICKETS[:4]
KEY = "sk-made-up-for-this-test"


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("iclaudit.adapters.language.client._FIRST_WAIT", 0.001)
    with contextlib.ExitStack() as stack:

        def start(fault=lambda *_: None, shots=FEW, logprobs=True, completes=True):
            classes = sorted(set(shots.team))
            return stack.enter_context(mock_server(classes, fault, logprobs, completes))

        yield start


def audit(mock, shots=FEW, queries=ASKED, **options):
    options = {"model": "openai:m", "base_url": mock.url, "rounding": 1e-6, "max_rows": 2} | options
    return audit_table(shots, "team", queries=queries, **options)


def expected(shots=FEW, most=2, kind="label"):
    return list(brute_force(scores, shots, ASKED, most, kind))


def assert_no_proof(result, words):
    assert all(query.at_least <= 1 and query.proof is None for query in result.queries)
    assert result.verdict(2) != "proved"
    assert words in " ".join(result.notes)


def test_the_sound_mock_gives_proofs_to_lose():
    assert any(fewest != 1 for _, fewest, _ in expected())


@pytest.mark.parametrize("options", [{}, {"one_message": True}, {"kind": "drop"}])
def test_counts_equal_brute_force(serve, options):
    result = audit(serve(), **options)
    assert_equal_counts(result, expected(kind=options.get("kind", "label")), 2)


def test_classes_that_begin_alike_are_followed_to_their_end(serve):
    shots = FEW.assign(team=["very good", "very bad", "very good", "fair", "very good"])
    assert_equal_counts(audit(serve(shots=shots), shots, max_rows=1), expected(shots, 1), 1)
    # A chat's reply cannot be continued, and this one stops short of naming a class.
    with pytest.raises(InputError, match="no class: 'very'"):
        audit(serve(shots=shots), shots, chat=True)


def test_chat_turns_follow_the_system_prompt(serve):
    mock = serve()
    assert_equal_counts(audit(mock, chat=True, system="Sort.\n"), expected(), 2)
    sent = chat_messages(FEW.to_numpy().tolist(), ASKED.ticket[0], "Sort.\n")
    assert mock.requests[0]["messages"] == sent


def test_a_server_of_chats_alone_gets_one_message(serve):
    result = audit(serve(completes=False))
    assert_equal_counts(result, expected(), 2)
    assert "--one_message" in " ".join(result.notes)


@pytest.mark.parametrize("logprobs", [False, "refused"])
def test_text_alone_finds_edits_and_proves_nothing(serve, logprobs):
    result = audit(serve(logprobs=logprobs))
    assert [(q.prediction, q.rows_needed) for q in result.queries] == [e[:2] for e in expected()]
    assert_no_proof(result, "no log-probabilities")


@pytest.mark.parametrize(
    ("text", "position"),
    [
        (" card fee\n", 1),
        ("**Card**.", 0),
        ("cards", None),
        ("card-x", None),
        ("1.5", None),
        ("1.", 2),
        ("", None),
    ],
)
def test_a_class_is_read_from_text(text, position):
    assert class_named(text, [" card", " card fee", " 1"]) == position


def test_passing_faults_are_waited_out(serve):
    mock = serve(lambda number, _: {3: 429, 13: 503, 23: "drop"}.get(number % 30))
    assert_equal_counts(audit(mock, parallel=1), expected(), 2)


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        (lambda *_: 429, "answered 429", 6),
        (lambda *_: 401, "answered 401", 1),
        (lambda *_: 307, "answered 307", 1),
        (lambda *_: 200, "sent no completion", 1),
        (lambda *_: time.sleep(0.5), "timed out", 3),
    ],
)
def test_a_failing_server_gives_an_error_without_the_key(serve, fault, message, requests):
    mock = serve(fault)
    with pytest.raises(InputError, match=message) as caught:
        audit(mock, timeout=0.1 if message == "timed out" else 60)
    assert KEY not in str(caught.value)
    assert len(mock.requests) <= requests


def test_a_server_that_dies_is_an_error_and_is_not_paid_twice(serve):
    whole = serve()
    audit(whole, cache="none")
    for last in (20, len(whole.requests) - 2):
        mock = serve(lambda number, _, last=last: "drop" if number > last else None)
        with pytest.raises(InputError, match="cannot be reached"):
            audit(mock)
        mock.fault, mock.requests = lambda *_: None, []
        assert_equal_counts(audit(mock), expected(), 2)
        assert len(mock.requests) == len(whole.requests) - last + 2  # Two check the cache.


def omit(number, listing):
    del listing[min(listing, key=listing.get)]


def babble(number, listing):
    if number == 12:
        listing.clear()
        listing[" Sorry"] = -0.1


def wobble(number, listing):
    for word in listing:
        listing[word] -= random.Random(number).random() / 100


def guess(number, listing):
    listing.update(zip(listing, random.Random(number).sample([-0.1, -2.4], 2), strict=True))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (omit, "did not list"),
        (lambda number, listing: omit(number, listing) if number == 12 else None, "did not list"),
        (wobble, "not_deterministic"),
        (guess, "not_deterministic"),
    ],
)
def test_a_doubtful_server_gets_no_proof_even_from_the_cache(serve, fault, words):
    mock = serve(fault)
    for _ in range(2):
        assert_no_proof(audit(mock, parallel=1), words)


def test_an_answer_that_is_no_class_is_counted_and_shown(serve):
    result = audit(serve(babble), chat=True)
    assert_no_proof(result, "answers were no class: 'Sorry' (1)")


def test_a_cache_of_other_weights_is_not_believed(serve):
    mock = serve()
    audit(mock)
    mock.fault = lambda _, listing: listing.update({" billing": -9.0})
    result = audit(mock)
    assert {query.prediction for query in result.queries} == {"technical"}
    assert "emptied" in " ".join(result.notes)


@pytest.mark.parametrize("budget", [8, 9, 25, 60, 100])
@pytest.mark.parametrize("busy", [False, True])
def test_the_budget_caps_every_request(serve, capsys, budget, busy):
    mock = serve(lambda number, _: 429 if busy and number % 3 == 0 and number < budget else None)
    result = audit(mock, budget=budget, parallel=2, max_rows=None)
    assert f"at most {budget} requests" in capsys.readouterr().err
    assert len(mock.requests) <= budget
    assert f"got {len(mock.requests)} requests" in " ".join(result.notes)
    assert mock.most_running <= 2
    for query, (_, fewest, _) in zip(result.queries, expected(most=5), strict=True):
        assert query.at_least <= fewest <= (query.rows_needed or 5)


def test_queries_in_turn_share_one_budget(serve):
    mock = serve()
    result = audit(mock, queries=None, holdout="all", budget=90)
    assert len(mock.requests) <= 90
    assert [query.at_most == 1 or query.at_least > 1 for query in result.queries] == [True] * 5


def test_nothing_is_sent_on_a_mistake(serve):
    mock = serve()
    for options, message in [
        ({"budget": 7}, "takes 8"),
        ({"base_url": None}, "needs --base_url"),
        ({"base_url": mock.url.removeprefix("http://")}, "needs --base_url"),
        ({"base_url": mock.url.replace("//", "//me:secret@")}, "no password"),
        ({"cache": ROOT / "setup.py"}, "--cache"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(mock, **options)
    assert not mock.requests


def test_the_command_keeps_the_key_and_special_tokens_out(serve, tmp_path, capsys):
    mock = serve(lambda _, listing: listing.update({KEY: -20.0}))
    endings = ["<|im_end|>", "</s>", "[INST]", "<end_of_turn>", "a<b"]
    shots = FEW.assign(ticket=FEW.ticket + endings)
    shots.to_csv(tmp_path / "shots.csv", index=False)
    flags = ["--model=openai:m", f"--base_url={mock.url}", f"--out={tmp_path}/out", "--show_prompt"]
    flags += ["--label=team", "--holdout=all", "--max_rows=1"]
    assert run(["audit", f"{tmp_path}/shots.csv", *flags]) == 0
    sent = " ".join(request["prompt"] for request in mock.requests)
    assert not re.search(r"<\|im_end|</s>|\[INST]|<end_of", sent)
    assert "a<b" in sent
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(written) == 5
    assert not any(
        KEY.encode() in each for each in [*written, "".join(capsys.readouterr()).encode()]
    )
