"""`openai:` models against a mock server: requests, faults, limits and secrets."""

import re
import time

import pytest

from iclaudit import InputError, audit_table
from iclaudit.audit.families.common.openai_client import proxy_for
from iclaudit.cli.main import run
from language_models import TICKETS, assert_equal_counts, chat_messages, plain_prompt
from mock_server import (
    FEW_SHOTS,
    KEY,
    QUERIES,
    assert_no_proof,
    audit,
    expected,
    reported,
    serve_fixture,  # noqa: F401
)
from support import ROOT


def test_some_query_of_the_default_mock_withstands_one_flip():
    assert any(fewest != 1 for _, fewest, _ in expected())


@pytest.mark.parametrize("options", [{}, {"one_message": True}, {"kind": "drop"}])
def test_counts_equal_brute_force(serve, options):
    result = audit(serve(), **options)
    assert_equal_counts(result, expected(kind=options.get("kind", "label")), 2)


@pytest.mark.parametrize("chat", [False, True])
def test_classes_that_begin_alike_are_read_to_their_end(serve, chat):
    shots = FEW_SHOTS.assign(team=["very good", "very bad", "very good", "fair", "very good"])
    mock = serve(shots)

    def greedy(rows, query, classes):
        prompt, text = plain_prompt(rows, query), ""
        while top := mock.top_logprobs(prompt, text):
            text += max(top, key=top.get)
        return [name == text.strip() for name in classes]

    result = audit(mock, shots, max_rows=1, chat=chat)
    assert_equal_counts(result, expected(shots, 1, scores=greedy), 1)


def test_chat_turns_follow_the_system_prompt(serve):
    mock = serve()
    assert_equal_counts(audit(mock, chat=True, system="Sort.\n"), expected(), 2)
    sent = chat_messages(FEW_SHOTS.to_numpy().tolist(), QUERIES.ticket[0], "Sort.\n")
    assert mock.requests[0]["messages"] == sent


def test_a_second_audit_of_one_model_starts_afresh(serve):
    from iclaudit.audit import AuditState
    from iclaudit.audit.families.adapters import adapt
    from iclaudit.audit.settings import AuditSettings

    mock = serve(completes=False)
    settings = AuditSettings.parse({"base_url": mock.url, "cache": "none"})
    model = adapt("openai:mock", settings, AuditState())
    first = audit_table(FEW_SHOTS, "team", model=model, queries=QUERIES, max_rows=1)
    sent = len(mock.requests)
    second = audit_table(FEW_SHOTS, "team", model=model, queries=QUERIES, max_rows=1)
    assert (second.notes, len(mock.requests)) == (first.notes, 2 * sent)


def test_a_server_of_chats_alone_gets_one_message(serve):
    result = audit(serve(completes=False))
    assert_equal_counts(result, expected(), 2)
    assert "--one_message" in " ".join(result.notes)


def caps_logprobs(body):
    """Refuse a request for more than five top log-probabilities."""
    words = "Input validation error: `top_n_tokens` must be >= 0 and <= 5. Given: 20"
    return (422, words) if body.get("top_logprobs", 0) > 5 else None


def rejects_max_tokens(body):
    """Refuse a request that has `max_tokens`, and ask for `max_completion_tokens`."""
    words = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    return (400, words) if "max_tokens" in body else None


@pytest.mark.parametrize("refuses", [caps_logprobs, rejects_max_tokens])
def test_a_field_that_the_server_refuses_is_adapted(serve, refuses):
    result = audit(serve(refuses=refuses), chat=True)
    assert_equal_counts(result, expected(), 2)
    assert "asked for twice" not in reported(result)


def test_a_server_without_temperature_0_gets_a_search_and_no_proof(serve):
    def refuses(body):
        return (400, "No 'temperature' of 0.") if "temperature" in body else None

    mock = serve(refuses=refuses)
    result = audit(mock)
    assert [query.at_most for query in result.queries] == [each[1] for each in expected()]
    assert_no_proof(result, "refuses temperature 0")


def test_a_prompt_that_is_too_long_costs_only_its_edit(serve):
    def refuses(body):
        is_too_long = len(body["prompt"]) > 600
        return (400, "The maximum context length is exceeded.") if is_too_long else None

    long = TICKETS[:1].assign(ticket="refund " * 100)
    result = audit(serve(refuses=refuses), kind="add", pool=long)
    assert_no_proof(result, "Give the server a longer context")
    with pytest.raises(InputError, match="Give the server a longer context"):
        audit(serve(refuses=refuses), queries=long)


@pytest.mark.parametrize("options", [{}, {"chat": True, "system": "Sort.\n"}])
def test_a_prompt_that_the_server_truncates_is_refused(serve, options):
    roomy = serve()
    audit(roomy, **options)
    request = roomy.requests[0]
    text = request.get("prompt") or " ".join(each["content"] for each in request["messages"])
    mock = serve(window=len(text.split()) - 1)
    with pytest.raises(InputError, match=r"truncates the start.*OLLAMA_CONTEXT_LENGTH"):
        audit(mock, **options)
    mock.window += 3  # Each prompt now fits, and the refusal's replies are still in the cache.
    assert_equal_counts(audit(mock, **options), expected(), 2)


def test_no_proof_rests_on_an_edited_prompt_that_the_server_truncates(serve):
    pool = TICKETS[:1].assign(ticket="refund " * 20)
    assert audit(serve(), kind="add", pool=pool).verdict(2) == "proved"
    assert_no_proof(audit(serve(window=55), kind="add", pool=pool), "truncates the start")


def test_transient_faults_are_retried(serve):
    mock = serve(fault=lambda number, _: {3: 429, 13: 503, 23: "drop"}.get(number % 30))
    assert_equal_counts(audit(mock, parallel=1), expected(), 2)


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        (lambda *_: 429, "answered 429", 6),
        (lambda *_: 401, "answered 401.*OPENAI_API_KEY", 1),
        (lambda *_: 307, "answered 307", 1),
        (lambda *_: 200, "sent no completion", 1),
        (lambda *_: time.sleep(0.5), "timed out", 3),
    ],
)
def test_a_failing_server_gives_an_error_without_the_key(serve, fault, message, requests):
    mock = serve(fault=fault)
    with pytest.raises(InputError, match=message) as caught:
        audit(mock, timeout=0.1 if message == "timed out" else 60)
    assert KEY not in str(caught.value)
    assert len(mock.requests) <= requests


@pytest.mark.parametrize("budget", [8, 9, 25, 60, 100])
@pytest.mark.parametrize("busy", [False, True])
def test_the_budget_caps_every_request(serve, capsys, budget, busy):
    mock = serve(
        fault=lambda number, _: 429 if busy and number % 3 == 0 and number < budget else None
    )
    result = audit(mock, budget=budget, parallel=2, max_rows=None)
    assert f"at most {budget} requests" in capsys.readouterr().err
    assert len(mock.requests) <= budget
    assert f"got {len(mock.requests)} requests" in " ".join(result.notes)
    assert mock.most_running <= 2
    for query, (_, fewest, _) in zip(result.queries, expected(most=5), strict=True):
        assert query.at_least <= fewest <= (query.at_most or 5)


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


def test_special_tokens_in_the_users_own_text_are_sent_as_they_are(serve, tmp_path):
    (tmp_path / "t.txt").write_text("<|user|>ticket: {ticket}\nteam: {team}\n<|end|>")
    mock, shots = serve(), FEW_SHOTS.replace("I was charged twice", "I was charged twice<|end|>")
    result = audit(mock, shots, template=tmp_path / "t.txt", system="[INST]", max_rows=1)
    sent = mock.requests[0]["prompt"]
    assert sent.startswith("[INST]\n\n<|user|>ticket: I was charged twice<\u200b|end|>\n")
    assert (sent.count("<|user|>"), sent.count("<|end|>")) == (6, 5)
    assert "escapes special tokens in the table's cells" in reported(result)


@pytest.fixture
def proxy(serve, monkeypatch):
    """A mock server that the environment names as the HTTP proxy."""
    mock = serve()
    for name in ("no_proxy", "all_proxy", "http_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("http_proxy", f"http://me:secret@127.0.0.1:{mock.server_port}")
    return mock


def test_loopback_is_direct_and_gets_only_the_key(serve, proxy, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: private")
    mock = serve()
    audit(mock, max_rows=1)
    assert not proxy.requests
    assert "private" not in str(mock.headers)
    assert f"Bearer {KEY}" in mock.headers[0].values()


def test_a_proxy_in_use_is_named_first(serve, proxy, monkeypatch, capsys):
    monkeypatch.setattr(
        "iclaudit.audit.families.common.openai_client._is_this_machine", lambda _: False
    )
    mock = serve()
    audit(mock, max_rows=1)
    assert proxy.requests and not mock.requests
    route = f"to the proxy 127.0.0.1:{proxy.server_port}, for 127.0.0.1:{mock.server_port} "
    assert route in capsys.readouterr().err


def test_every_name_of_this_machine_goes_without_a_proxy(proxy, monkeypatch):
    """The test only asks which proxy would be used, and sends nothing."""
    for name in ("localhost", "LOCALHOST.", "a.localhost", "127.1", "[::1]", "0.0.0.0"):
        assert proxy_for(f"http://{name}:8080/v1") is None
    assert proxy_for("http://localhost.invalid/v1")
    monkeypatch.setenv("no_proxy", ".invalid")
    assert proxy_for("http://localhost.invalid/v1") is None


def test_the_command_keeps_the_key_and_special_tokens_out(serve, tmp_path, capsys, monkeypatch):
    mock = serve(fault=lambda _, top: top.update({KEY: -20.0}))
    monkeypatch.setattr(
        "iclaudit.audit.families.language.endpoint.CompletionEndpoint.finish", lambda _: None
    )
    endings = ["<|im_end|>", "</s>", "[INST]", "<end_of_turn>", "a<b"]
    shots = FEW_SHOTS.assign(ticket=FEW_SHOTS.ticket + endings)
    shots.to_csv(tmp_path / "shots.csv", index=False)
    flags = ["--model=openai:m", f"--base_url={mock.url}", f"--out={tmp_path}/out", "--show_prompt"]
    flags += ["--label=team", "--holdout=all", "--max_rows=1"]
    assert run(["audit", f"{tmp_path}/shots.csv", *flags]) == 0
    sent = " ".join(request["prompt"] for request in mock.requests)
    assert not re.search(r"<\|im_end|</s>|\[INST]|<end_of", sent)
    assert "a<b" in sent
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b"<html" in each for each in written)
    assert any(each.startswith(b"SQLite") and b"[key]" in each for each in written)
    assert not any(
        KEY.encode() in each for each in [*written, "".join(capsys.readouterr()).encode()]
    )
