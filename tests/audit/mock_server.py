"""An OpenAI-compatible server on loopback, whose answers are known in closed form."""

import contextlib
import http.server
import json
import math
import re
import threading
import zlib

import pytest

from iclaudit import audit_table
from language_models import SHOTS, TICKETS, brute_force


def scores(rows, query, classes):
    """Each example votes for its label, with a weight that depends on it and the query."""
    votes = [
        sum(
            0.4 + zlib.crc32(f"{text}{query}".encode()) % 1000 / 1000
            for text, own in rows
            if own == name
        )
        + 0.2 * at
        for at, name in enumerate(classes)
    ]
    return [vote - math.log(sum(map(math.exp, votes))) for vote in votes]


def words(text):
    """The mock's tokens: words, each with any space before it."""
    return re.findall(r"\s*\S+", text)


class Mock(http.server.ThreadingHTTPServer):
    """The attributes make it behave as one real server or another does."""

    logprobs = True  # Or False, or "refused".
    completes = True
    name = "weights.gguf"
    window = math.inf  # The most tokens of a prompt that it reads. It drops the front silently.

    def __init__(self, classes, **quirks):
        super().__init__(("127.0.0.1", 0), Handler)
        self.classes, self.scores = classes, scores
        self.fault = lambda number, listing: None  # May change a listing, or give a status.
        self.refuses = lambda body: None  # May give a status and a message.
        self.style = lambda text: text  # Changes the reply, and leaves the listings as they are.
        self.alter = lambda choice: None
        vars(self).update(quirks)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers, self.running, self.most_running = [], [], 0, 0
        self.lock = threading.Lock()

    def handle_error(self, *_):
        """The client may have given up waiting."""

    def listing(self, prompt, said):
        *rows, (query, _) = re.findall(r"ticket: (.*)\nteam:(.*)", prompt)
        logs = self.scores([(text, own.strip()) for text, own in rows], query, self.classes)
        following = {}
        for name, chance in zip(self.classes, map(math.exp, logs), strict=True):
            if f" {name}".startswith(f"{said} "):
                word = words(f" {name}"[len(said) :])[0]
                following[word] = following.get(word, 0) + chance
        return {word: math.log(p / sum(following.values())) for word, p in following.items()}


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        with mock.lock:
            mock.requests.append(body)
            mock.headers.append(dict(self.headers))
            number, mock.running = len(mock.requests), mock.running + 1
            mock.most_running = max(mock.most_running, mock.running)
        status, reply = self.answer(mock, body, number)
        with mock.lock:
            mock.running -= 1
        if status != "drop":
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("Location", mock.url + "/completions")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def answer(self, mock, body, number):
        if "prompt" in body and not mock.completes:
            return 404, {}
        if mock.logprobs == "refused" and body.get("logprobs"):
            return 400, {"error": {"message": "logprobs are not supported"}}
        if refusal := mock.refuses(body):
            return refusal[0], {"error": {"message": refusal[1]}}
        prompt = body.get("prompt") or "".join(
            f" {m['content']}\n" if m["role"] == "assistant" else m["content"]
            for m in body["messages"]
        )
        read = words(prompt)[-min(mock.window, len(prompt)) :]
        said, steps = "", []
        while listing := mock.listing("".join(read), said):
            if not said and (status := mock.fault(number, listing)) is not None:
                return status, {"error": {"message": f"No, {self.headers['authorization']}"}}
            steps.append((max(listing, key=listing.get), listing))
            said += steps[-1][0]
        choice = self.choice(mock, body, mock.style(said.strip()), steps)
        mock.alter(choice)
        return 200, {"model": mock.name, "usage": {"prompt_tokens": len(read)}, "choices": [choice]}

    def choice(self, mock, body, text, steps):
        pieces = words(text)
        kept = pieces[: body.get("max_tokens") or body["max_completion_tokens"]]
        choice = {"finish_reason": "stop" if kept == pieces else "length"}
        if "prompt" in body:
            choice["text"] = " " + "".join(kept)
            given = {
                "tokens": [token for token, _ in steps],
                "token_logprobs": [listing[token] for token, listing in steps],
                "top_logprobs": [listing for _, listing in steps],
            }
        else:
            choice["message"] = {"content": "".join(kept)}
            given = {
                "content": [
                    {
                        "token": token,
                        "logprob": listing[token],
                        "top_logprobs": [{"token": t, "logprob": p} for t, p in listing.items()],
                    }
                    for token, listing in steps
                ]
            }
        return choice | {"logprobs": given if mock.logprobs is True else None}


@contextlib.contextmanager
def mock_server(classes, **quirks):
    with Mock(classes, **quirks) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            mock.shutdown()


# Four examples of one class and one of the other, so that one flip is seldom enough.
FEW, ASKED = SHOTS.iloc[[0, 1, 2, 5, 7]].reset_index(drop=True), TICKETS[:4]
KEY = "sk-made-up-for-this-test"


@pytest.fixture(name="serve")
def serve_fixture(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("iclaudit.audit.families.common.openai_client._FIRST_WAIT", 0.001)
    with contextlib.ExitStack() as stack:

        def start(shots=FEW, **quirks):
            return stack.enter_context(mock_server(sorted(set(shots.team)), **quirks))

        yield start


def audit(mock, shots=FEW, queries=ASKED, **options):
    options = {"model": "openai:m", "base_url": mock.url, "rounding": 1e-6, "max_rows": 2} | options
    return audit_table(shots, "team", queries=queries, **options)


def expected(shots=FEW, most=2, kind="label", scores=scores):
    return list(brute_force(scores, shots, ASKED, most, kind))


def said(result):
    return " ".join([*result.notes, *result.assumes])


def assert_no_proof(result, words):
    assert all(query.at_least <= 1 and query.proof is None for query in result.queries)
    assert result.verdict(2) != "proved"
    assert words in said(result)
