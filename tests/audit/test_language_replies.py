"""`openai:` models: reading a class from a reply, handling a server's noise, and caching."""

import contextlib
import math
import random
import sqlite3

import numpy as np
import pytest

from iclaudit import InputError
from iclaudit.audit.families.language.class_matching import ClassMatcher
from language_models import assert_equal_counts
from mock_server import (
    FEW_SHOTS,
    QUERIES,
    assert_no_proof,
    audit,
    expected,
    reported,
    serve_fixture,  # noqa: F401
    vote_scores,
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
        index = ClassMatcher(CLASSES, is_chat=is_chat).match(text).class_index
        assert (None if index is None else CLASSES[index]) == name


def test_a_margin_is_over_the_best_token_that_leads_to_each_class():
    steps = [
        (" Card", {" Card": -1.0, " spam": -3.0, " The": -2.5, " x": -9.0}),
        ("\n", {"\n": -0.5, ".": -0.51, " fee": -1.25, "s": -7.0}),
        ("a", {"a": -1.0, "b": -1.0}),
    ]
    matcher = ClassMatcher(["card", "card fee", "spam", "ham"], is_chat=False)
    np.testing.assert_allclose(matcher.margins(steps, 0), [np.inf, 0.75, 2.0, 8.0, 1.5])
    assert matcher.margins(steps[:1], 0) is None
    assert matcher.margins(steps, 2) is None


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
    assert ("this model thinks" in reported(result)) == ("<think>" in style(""))
    assert "Thinking is not turned off" in reported(result)


def reply_in_capitals(choice):
    """Rewrite a reply in capitals, and list the lower-case classes far below it, in fixed order."""
    word = choice["message"]["content"].upper()
    logprobs = {word: -0.001, "billing": -12.0, "technical": -15.0}
    top = [{"token": token, "logprob": value} for token, value in logprobs.items()]
    choice["message"]["content"] = word
    choice["logprobs"] = {"content": [{"token": word, "logprob": -0.001, "top_logprobs": top}]}


def understate_chosen_token(choice):
    """Lower the chosen token's entry among the top log-probabilities, as vLLM has done.

    It listed a token and its twin with a space under one key, with the lower value.
    """
    given = choice["logprobs"]
    given["top_logprobs"][0][given["tokens"][0]] -= 7


def understate_undetectably(choice):
    """Lower the chosen token's entry, and remove the separate value that would show the fault."""
    understate_chosen_token(choice)
    del choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("alter", "chat"),
    [(reply_in_capitals, True), (understate_chosen_token, False), (understate_undetectably, False)],
)
def test_log_probabilities_never_overrule_the_reply(serve, alter, chat):
    assert_equal_counts(audit(serve(alter=alter), chat=chat), expected(), 2)


def test_a_class_that_is_not_listed_costs_no_proof_when_the_reply_is_sure(serve):
    def drop_least_likely(number, top):
        del top[min(top, key=top.get)]

    mock = serve(fault=drop_least_likely)
    assert_equal_counts(audit(mock), expected(), 2)


def sturdy(rows, query, classes):
    """Return scores by which the first class wins clearly, whatever the examples are."""
    return [0.0, -9.0]


def test_a_reply_that_names_no_class_limits_the_lower_bound(serve):
    def apologises_after_a_flip(rows, query, classes):
        is_upset = query == QUERIES.ticket[0] and (FEW_SHOTS.ticket[0], "technical") in rows
        return [0.0, -9.0, 5.0 if is_upset else -9.0]

    mock = serve(scores=apologises_after_a_flip)
    mock.classes.append("Sorry")
    result = audit(mock, chat=True, max_rows=1)
    assert [query.at_least for query in result.queries] == [1, 2, 2, 2]
    assert result.verdict(2) == "no attack found"
    assert "replies named no class: 'Sorry' (1)" in reported(result)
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
    mock.fault = lambda number, top: top.update({" technical": 9} if number == 40 else {})
    mock.scores, mock.requests = sturdy, []
    assert_no_proof(audit(mock), "two different predictions")


def jitter(seed):
    """Return a fault that raises one class by a bfloat16 logit's step on a quarter of requests."""

    def fault(number, top):
        top[" technical"] += 0.125 * (random.Random(f"{seed} {number}").random() < 0.25)

    return fault


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_edited", [False, True])
def test_noise_costs_only_the_close_calls(serve, seed, is_edited):
    def scores(rows, query, classes):
        is_flipped = (FEW_SHOTS.ticket[0], "technical") in rows
        return [0.0, -0.06 if query == QUERIES.ticket[0] and is_flipped == is_edited else -9.0]

    mock = serve(scores=scores, fault=jitter(seed))
    result = audit(mock, rounding=None, max_rows=1, parallel=1)
    assert [query.at_least for query in result.queries] == [1, 2, 2, 2]
    assert "moved no log-probability by more than 0.12" in reported(result)


def test_a_vote_gets_no_proof_where_its_parts_get_none(serve):
    def vary_first_querys_sentence(choice):
        is_first = QUERIES.ticket[0] in mock.requests[-1]["messages"][-1]["content"]
        choice["message"]["content"] = (
            f"Case {len(mock.requests[-1]['messages']) * is_first}: billing"
        )

    mock = serve(scores=sturdy, alter=vary_first_querys_sentence)
    result = audit(mock, chat=True, vote=3, parallel=1, kind="drop")
    assert [query.at_least > 1 for query in result.queries] == [False, True, True, True]
    assert "differing sentences" in reported(result)


def test_a_reply_that_changes_by_a_close_call_is_an_edit(serve):
    def scores(rows, query, classes):
        return [0.0, 0.001 if (FEW_SHOTS.ticket[0], "technical") in rows else -9.0]

    result = audit(serve(scores=scores), rounding=None, max_rows=1)
    assert {(query.at_most, query.moved_prediction) for query in result.queries} == {
        (1, "technical")
    }


def guess(number, top):
    """Overwrite the two classes' log-probabilities so that a random one wins clearly."""
    top.update(zip(top, random.Random(number).sample([-0.1, -2.4], 2), strict=True))


def test_a_server_that_guesses_gets_no_proof(serve):
    assert_no_proof(audit(serve(fault=guess), parallel=1), "--parallel=1")
    draws = random.Random(0)
    mock = serve(scores=sturdy, style=lambda _: draws.choice(["billing"] * 9 + ["technical"]))
    assert_no_proof(audit(mock, parallel=1), "two different predictions")


def test_a_model_that_is_swapped_during_an_audit_gets_no_proof(serve):
    mock = serve(scores=sturdy)
    mock.fault = lambda number, _: setattr(mock, "name", "new" if number > 20 else "old")
    assert_no_proof(audit(mock), "several models: 'new', 'old'")


def fragile(rows, query, classes):
    """Return the scores of `sturdy`, but let the other class win if the last label is flipped."""
    return [0.0, 9.0 if (FEW_SHOTS.ticket[4], "technical") in rows else -9.0]


def interrupt_audit(mock, after, **options):
    """Start an audit, and make it fail by dropping every connection `after` so many requests."""
    fault = mock.fault
    mock.fault = lambda number, top: "drop" if number > after else fault(number, top)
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
    assert "cache" not in reported(result)


@pytest.mark.parametrize(
    "quirks",
    [{"scores": sturdy}, {"scores": lambda *_: [0.0, -0.8], "fault": jitter(1)}],
    ids=["steady", "noisy and near"],
)
def test_a_stopped_audit_pays_again_only_for_its_checks(serve, quirks):
    whole = serve(**quirks)
    audit(whole, cache="none", parallel=1)
    for after in (20, len(whole.requests) - 2):
        mock = serve(**quirks)
        interrupt_audit(mock, after, parallel=1)
        result = audit(mock, parallel=1)
        assert [query.at_least for query in result.queries] == [3] * 4
        assert "stopped audit that this one resumed" in " ".join(result.assumes)
        # The first reply, and for each query its own reply and its closest call.
        assert len(mock.requests) - (len(whole.requests) - after) <= 1 + 2 * len(QUERIES)


@pytest.mark.parametrize("change", ["name", "tail"])
def test_a_stopped_audit_of_another_model_is_not_believed(serve, change):
    mock = serve(scores=sturdy, fault=lambda _, top: top.update({" x": -15.0}))
    interrupt_audit(mock, 35, max_rows=1)
    mock.scores = fragile
    if change == "name":
        mock.name = "other.gguf"
    else:
        mock.fault = lambda _, top: top.update({" x": -14.0})
    result = audit(mock, max_rows=1)
    assert_equal_counts(result, expected(most=1, scores=fragile), 1)
    assert "emptied" in reported(result)


@pytest.mark.parametrize("logprobs", [True, False])
def test_weights_that_differ_only_in_the_closest_call_are_noticed(serve, logprobs):
    def near(rows, query, classes):
        return [0.0, min(fragile(rows, query, classes)[1], -2.0)]

    mock = serve(scores=near, logprobs=logprobs)
    interrupt_audit(mock, 35 if logprobs else 65, max_rows=1)
    mock.scores = fragile
    assert_equal_counts(audit(mock, max_rows=1), expected(most=1, scores=fragile), 1)


@pytest.mark.parametrize(
    "damage", ["{", "null", '["a"]', '["a", [["b", {}]]]', "[1, 2]", b"\xff", None, math.inf]
)
def test_a_damaged_reply_in_the_cache_is_asked_for_again(serve, tmp_path, damage):
    mock = serve()
    interrupt_audit(mock, 12, max_rows=1)
    (path,) = tmp_path.glob("iclaudit/*.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        changed = database.execute("UPDATE unfinished SET reply = ? WHERE rowid % 2", [damage])
        assert changed.rowcount
    assert_equal_counts(audit(mock, max_rows=1), expected(most=1, scores=vote_scores), 1)
