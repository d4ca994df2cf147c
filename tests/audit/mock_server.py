"""A mock OpenAI-compatible server on loopback, whose predictions are known in closed form."""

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


def vote_scores(rows, query, classes):
    """Return class log-probabilities from a vote of the (text, label) `rows` on a `query`.

    Each example votes for its label, with a pseudo-random weight that depends on its text and on
    the query.
    """
    votes = [
        sum(
            0.4 + zlib.crc32(f"{text}{query}".encode()) % 1000 / 1000
            for text, label in rows
            if label == name
        )
        + 0.2 * index
        for index, name in enumerate(classes)
    ]
    return [vote - math.log(sum(map(math.exp, votes))) for vote in votes]


def tokenize(text):
    """Split `text` into the mock's tokens, which are words, each with any space before it."""
    return re.findall(r"\s*\S+", text)


class MockServer(http.server.ThreadingHTTPServer):
    """A fake language model server that classifies tickets, and can imitate real servers' quirks.

    Args:
        classes: The classes that it may reply with.
        **quirks: Values for any of the attributes.

    Attributes:
        scores: The model, as a function from (rows, query, classes) to log-probabilities.
        logprobs: Whether replies have log-probabilities, or "refused" if asking for them fails.
        completes: Whether it completes plain text, besides chats.
        name: The model's name in its replies.
        window: The most tokens of a prompt that it reads. It silently drops the start.
        fault: A function of the request's number and the first token's top log-probabilities. It
            may change those, or return an HTTP status to fail with, or "drop" to send nothing.
        refuses: A function of the request's body, which may return a status and an error message.
        style: A function that rewrites the reply's text, but not its log-probabilities.
        alter: A function that changes the response's `choice` in place before it is sent.
        requests: The body of each request so far.
        headers: The headers of each request so far.
        most_running: The most requests that it has handled at the same time.
    """

    logprobs = True
    completes = True
    name = "weights.gguf"
    window = math.inf

    def __init__(self, classes, **quirks):
        super().__init__(("127.0.0.1", 0), CompletionHandler)
        self.classes, self.scores = classes, vote_scores
        self.fault = lambda number, top_logprobs: None
        self.refuses = lambda body: None
        self.style = lambda text: text
        self.alter = lambda choice: None
        vars(self).update(quirks)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers = [], []
        self.running, self.most_running = 0, 0
        self.lock = threading.Lock()

    def handle_error(self, *_):
        """Ignore a broken connection, since the client may have given up waiting."""

    def top_logprobs(self, prompt, said):
        """Return the log-probability of each token that may follow a `prompt` and the text `said`.

        The result is empty once the reply is complete.
        """
        *rows, (query, _) = re.findall(r"ticket: (.*)\nteam:(.*)", prompt)
        examples = [(text, label.strip()) for text, label in rows]
        logs = self.scores(examples, query, self.classes)
        following = {}
        for name, chance in zip(self.classes, map(math.exp, logs), strict=True):
            if f" {name}".startswith(f"{said} "):
                word = tokenize(f" {name}"[len(said) :])[0]
                following[word] = following.get(word, 0) + chance
        return {word: math.log(p / sum(following.values())) for word, p in following.items()}


class CompletionHandler(http.server.BaseHTTPRequestHandler):
    """The handler of a `MockServer`'s requests, for both plain completions and chats."""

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
        """Return the HTTP status and the JSON response for the `body` of the `number`th request."""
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
        read = tokenize(prompt)[-min(mock.window, len(prompt)) :]
        said, steps = "", []
        while top_logprobs := mock.top_logprobs("".join(read), said):
            status = None if said else mock.fault(number, top_logprobs)
            if status is not None:
                return status, {"error": {"message": f"No, {self.headers['authorization']}"}}
            steps.append((max(top_logprobs, key=top_logprobs.get), top_logprobs))
            said += steps[-1][0]
        choice = self.choice(mock, body, mock.style(said.strip()), steps)
        mock.alter(choice)
        return 200, {"model": mock.name, "usage": {"prompt_tokens": len(read)}, "choices": [choice]}

    def choice(self, mock, body, text, steps):
        """Return a reply's `text` and decoding `steps` in the format of the API that was called."""
        pieces = tokenize(text)
        kept = pieces[: body.get("max_tokens") or body["max_completion_tokens"]]
        choice = {"finish_reason": "stop" if kept == pieces else "length"}
        if "prompt" in body:
            choice["text"] = " " + "".join(kept)
            logprobs = {
                "tokens": [token for token, _ in steps],
                "token_logprobs": [top[token] for token, top in steps],
                "top_logprobs": [top for _, top in steps],
            }
        else:
            choice["message"] = {"content": "".join(kept)}
            logprobs = {
                "content": [
                    {
                        "token": token,
                        "logprob": top[token],
                        "top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()],
                    }
                    for token, top in steps
                ]
            }
        return choice | {"logprobs": logprobs if mock.logprobs is True else None}


@contextlib.contextmanager
def mock_server(classes, **quirks):
    """Run a `MockServer` with these `classes` and `quirks` in a thread, and yield it."""
    with MockServer(classes, **quirks) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            mock.shutdown()


# Four examples of one class and one of the other, so that one flip is seldom enough.
FEW_SHOTS, QUERIES = SHOTS.iloc[[0, 1, 2, 5, 7]].reset_index(drop=True), TICKETS[:4]
KEY = "sk-made-up-for-this-test"


@pytest.fixture(name="serve")
def serve_fixture(monkeypatch, tmp_path):
    """A function that starts a mock server, with a made-up API key and an empty reply cache."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("iclaudit.audit.families.common.openai_client._FIRST_WAIT", 0.001)
    with contextlib.ExitStack() as stack:

        def start(shots=FEW_SHOTS, **quirks):
            return stack.enter_context(mock_server(sorted(set(shots.team)), **quirks))

        yield start


def audit(mock, shots=FEW_SHOTS, queries=QUERIES, **options):
    """Audit the model of a `mock` server, by default against up to two flipped labels."""
    options = {"model": "openai:m", "base_url": mock.url, "rounding": 1e-6, "max_rows": 2} | options
    return audit_table(shots, "team", queries=queries, **options)


def expected(shots=FEW_SHOTS, most=2, kind="label", scores=vote_scores):
    """Return what brute force finds for each default query, if a server has these `scores`."""
    return list(brute_force(scores, shots, QUERIES, most, kind))


def reported(result):
    """Return the notes and the assumptions of an audit's `result` as one string."""
    return " ".join([*result.notes, *result.assumes])


def assert_no_proof(result, words):
    """Check that an audit's `result` proves nothing, and that its reason has these `words`."""
    assert all(query.at_least <= 1 and query.proof is None for query in result.queries)
    assert result.verdict(2) != "proved"
    assert words in reported(result)
