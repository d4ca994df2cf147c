"""A server's answer is its reply: how that is read, how its noise is met, and what is cached."""

import contextlib
import math
import random
import sqlite3

import numpy as np
import pytest

from iclaudit import InputError
from iclaudit.audit.families.language.replies import Reader
from language_models import assert_equal_counts
from mock_server import (
    ASKED,
    FEW,
    assert_no_proof,
    audit,
    expected,
    said,
    scores,
    serve_fixture,  # noqa: F401
)

CLASSES = ["card", "card fee", "1", "spam", "not spam", "TS", "tS"]


@pytest.mark.parametrize(
    ("text", "in_text", "in_chat"),
    [
        (" card fee\n", "card fee", "card fee"),
        ("CARD  FEE", "card fee", "card fee"),
        ("**Card**.", "card", "card"),
        ("\n_Spam_", "spam", "spam"),
        ("Not spam", "not spam", "not spam"),
        ("spam\n\nIt is no card.", "spam", "spam"),
        ("Spam, as it sells pills.", "spam", "spam"),
        ("Spam? No, a card.", "spam", None),
        ("This is spam.", None, "spam"),
        ("This isn't spam.", None, None),
        ("Either spam or card", None, None),
        ("cards", None, None),
        ("card-x", None, None),
        ("card_x", None, None),
        ("1.5", None, None),
        ("-1", None, None),
        ("1.", "1", "1"),
        ("tS", "tS", "tS"),
        ("ts", None, None),
        ("", None, None),
    ],
)
def test_a_class_is_read_from_a_reply(text, in_text, in_chat):
    for is_chat, name in [(False, in_text), (True, in_chat)]:
        position = Reader(CLASSES, is_chat=is_chat).name(text).position
        assert (None if position is None else CLASSES[position]) == name


def test_a_lead_is_over_the_nearest_turn_to_each_answer():
    steps = [
        (" Card", {" Card": -1.0, " spam": -3.0, " The": -2.5, " x": -9.0}),
        ("\n", {"\n": -0.5, ".": -0.51, " fee": -1.25, "s": -7.0}),
        ("a", {"a": -1.0, "b": -1.0}),
    ]
    reader = Reader(["card", "card fee", "spam", "ham"], is_chat=False)
    np.testing.assert_allclose(reader.leads(steps, 0), [np.inf, 0.75, 2.0, 8.0, 1.5])
    assert reader.leads(steps[:1], 0) is None
    assert reader.leads(steps, 2) is None


@pytest.mark.parametrize(
    "style",
    [
        str.upper,
        " {}".format,
        "{}. That is my answer.".format,
        "This one is for the {} team.".format,
        ("<think>" + " billing or technical?" * 30 + "</think>\n\n{}").format,
    ],
    ids=["capitals", "space", "class first", "sentence", "thought"],
)
def test_a_reply_in_any_style_gives_the_same_counts(serve, style):
    result = audit(serve(style=style), chat=True)
    assert_equal_counts(result, expected(), 2)
    assert ("this model thinks" in said(result)) == ("<think>" in style(""))
    assert "Thinking is not turned off" in said(result)


def shout(choice):
    """The listing's tail has the classes as the table spells them, and always the same way."""
    word = choice["message"]["content"].upper()
    listing = {word: -0.001, "billing": -12.0, "technical": -15.0}
    top = [{"token": token, "logprob": value} for token, value in listing.items()]
    choice["message"]["content"] = word
    choice["logprobs"] = {"content": [{"token": word, "logprob": -0.001, "top_logprobs": top}]}


def collide(choice):
    """vLLM listed a token and its twin with a space under one key, with the lower value."""
    given = choice["logprobs"]
    given["top_logprobs"][0][given["tokens"][0]] -= 7


def contradict(choice):
    collide(choice)
    del choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(("alter", "chat"), [(shout, True), (collide, False), (contradict, False)])
def test_log_probabilities_never_overrule_the_reply(serve, alter, chat):
    assert_equal_counts(audit(serve(alter=alter), chat=chat), expected(), 2)


def test_a_class_that_is_not_listed_costs_no_proof_when_the_reply_is_sure(serve):
    mock = serve(fault=lambda _, listing: listing.pop(min(listing, key=listing.get)) and None)
    assert_equal_counts(audit(mock), expected(), 2)


def sturdy(rows, query, classes):
    return [0.0, -9.0]


def test_no_proof_goes_past_a_reply_that_is_no_class(serve):
    def sulks(rows, query, classes):
        is_upset = query == ASKED.ticket[0] and (FEW.ticket[0], "technical") in rows
        return [0.0, -9.0, 5.0 if is_upset else -9.0]

    mock = serve(scores=sulks)
    mock.classes.append("Sorry")
    result = audit(mock, chat=True, max_rows=1)
    assert [query.at_least for query in result.queries] == [1, 2, 2, 2]
    assert result.verdict(2) == "no attack found"
    assert "answers were no class: 'Sorry' (1)" in said(result)
    named = audit(mock, chat=True, max_rows=1, classes=mock.classes).queries[0]
    assert (named.at_most, named.moved_prediction) == (1, "Sorry")
    with pytest.raises(InputError, match=r"no class: 'Maybe'.*--classes.*--system"):
        audit(serve(style=lambda _: "Maybe"), chat=True)


def test_a_class_in_differing_sentences_is_not_proved(serve):
    mock = serve(scores=sturdy)
    mock.style = lambda name: f"{'Far from' if len(mock.requests) > 20 else 'Surely'} {name}"
    assert_no_proof(audit(mock, chat=True, max_rows=1, parallel=1), "differing sentences")


@pytest.mark.parametrize("logprobs", [False, "refused"])
def test_replies_alone_give_a_proof_if_they_repeat(serve, logprobs):
    mock = serve(logprobs=logprobs)
    result = audit(mock)
    assert_equal_counts(result, expected(), 2)
    assert "each was asked for twice" in " ".join(result.assumes)
    mock.fault = lambda number, listing: listing.update({" technical": 9} if number == 40 else {})
    mock.scores, mock.requests = sturdy, []
    assert_no_proof(audit(mock), "two answers")


def jitter(seed):
    """One step of a bfloat16 logit, on a quarter of the requests."""

    def fault(number, listing):
        listing[" technical"] += 0.125 * (random.Random(f"{seed} {number}").random() < 0.25)

    return fault


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_edited", [False, True])
def test_noise_costs_only_the_close_calls(serve, seed, is_edited):
    def leads(rows, query, classes):
        is_flipped = (FEW.ticket[0], "technical") in rows
        return [0.0, -0.06 if query == ASKED.ticket[0] and is_flipped == is_edited else -9.0]

    mock = serve(scores=leads, fault=jitter(seed))
    result = audit(mock, rounding=None, max_rows=1, parallel=1)
    assert [query.at_least for query in result.queries] == [1, 2, 2, 2]
    assert "moved none by more than 0.12" in said(result)


def test_a_vote_gets_no_proof_where_its_parts_get_none(serve):
    def two_ways(choice):
        is_first = ASKED.ticket[0] in mock.requests[-1]["messages"][-1]["content"]
        choice["message"]["content"] = (
            f"Case {len(mock.requests[-1]['messages']) * is_first}: billing"
        )

    mock = serve(scores=sturdy, alter=two_ways)
    result = audit(mock, chat=True, vote=3, parallel=1, kind="drop")
    assert [query.at_least > 1 for query in result.queries] == [False, True, True, True]
    assert "differing sentences" in said(result)


def test_a_reply_that_changes_by_a_close_call_is_an_edit(serve):
    def leads(rows, query, classes):
        return [0.0, 0.001 if (FEW.ticket[0], "technical") in rows else -9.0]

    result = audit(serve(scores=leads), rounding=None, max_rows=1)
    assert {(query.at_most, query.moved_prediction) for query in result.queries} == {
        (1, "technical")
    }


def guess(number, listing):
    listing.update(zip(listing, random.Random(number).sample([-0.1, -2.4], 2), strict=True))


def test_a_server_that_guesses_gets_no_proof(serve):
    assert_no_proof(audit(serve(fault=guess), parallel=1), "--parallel=1")
    draws = random.Random(0)
    mock = serve(scores=sturdy, style=lambda _: draws.choice(["billing"] * 9 + ["technical"]))
    assert_no_proof(audit(mock, parallel=1), "two answers")


def test_a_model_that_is_swapped_during_an_audit_gets_no_proof(serve):
    mock = serve(scores=sturdy)
    mock.fault = lambda number, _: setattr(mock, "name", "new" if number > 20 else "old")
    assert_no_proof(audit(mock), "answered as 'new', 'old'")


def fragile(rows, query, classes):
    """As `sturdy` on the clean examples, and broken by a flip of the last."""
    return [0.0, 9.0 if (FEW.ticket[4], "technical") in rows else -9.0]


def stop(mock, after, **options):
    fault = mock.fault
    mock.fault = lambda number, listing: "drop" if number > after else fault(number, listing)
    with pytest.raises(InputError, match="cannot be reached"):
        audit(mock, **options)
    mock.fault, mock.requests = fault, []


@pytest.mark.parametrize("logprobs", [True, False])
def test_a_finished_audit_supports_no_later_proof(serve, logprobs):
    mock = serve(scores=sturdy, logprobs=logprobs)
    assert audit(mock, max_rows=1).verdict(2) == "proved"
    mock.scores = fragile
    result = audit(mock, max_rows=1)
    assert_equal_counts(result, expected(most=1, scores=fragile), 1)
    assert "cache" not in said(result)


@pytest.mark.parametrize(
    "quirks",
    [{"scores": sturdy}, {"scores": lambda *_: [0.0, -0.8], "fault": jitter(1)}],
    ids=["steady", "noisy and near"],
)
def test_a_stopped_audit_pays_again_only_for_its_checks(serve, quirks):
    whole = serve(**quirks)
    audit(whole, cache="none", parallel=1)
    for after in (20, len(whole.requests) - 2):
        stop(mock := serve(**quirks), after, parallel=1)
        result = audit(mock, parallel=1)
        assert [query.at_least for query in result.queries] == [3] * 4
        assert "stopped audit that this one resumed" in " ".join(result.assumes)
        # The first reply, and for each query its own reply and its closest call.
        assert len(mock.requests) - (len(whole.requests) - after) <= 1 + 2 * len(ASKED)


@pytest.mark.parametrize("change", ["name", "tail"])
def test_a_stopped_audit_of_another_model_is_not_believed(serve, change):
    mock = serve(scores=sturdy, fault=lambda _, listing: listing.update({" x": -15.0}))
    stop(mock, 35, max_rows=1)
    mock.scores = fragile
    if change == "name":
        mock.name = "other.gguf"
    else:
        mock.fault = lambda _, listing: listing.update({" x": -14.0})
    result = audit(mock, max_rows=1)
    assert_equal_counts(result, expected(most=1, scores=fragile), 1)
    assert "emptied" in said(result)


@pytest.mark.parametrize("logprobs", [True, False])
def test_weights_that_differ_only_in_the_closest_call_are_noticed(serve, logprobs):
    def near(rows, query, classes):
        return [0.0, min(fragile(rows, query, classes)[1], -2.0)]

    mock = serve(scores=near, logprobs=logprobs)
    stop(mock, 35 if logprobs else 65, max_rows=1)
    mock.scores = fragile
    assert_equal_counts(audit(mock, max_rows=1), expected(most=1, scores=fragile), 1)


@pytest.mark.parametrize(
    "damage", ["{", "null", '["a"]', '["a", [["b", {}]]]', "[1, 2]", b"\xff", None, math.inf]
)
def test_a_damaged_reply_in_the_cache_is_asked_for_again(serve, tmp_path, damage):
    stop(mock := serve(), 12, max_rows=1)
    (path,) = tmp_path.glob("iclaudit/*.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        changed = database.execute("UPDATE unfinished SET reply = ? WHERE rowid % 2", [damage])
        assert changed.rowcount
    assert_equal_counts(audit(mock, max_rows=1), expected(most=1, scores=scores), 1)
