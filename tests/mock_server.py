"""An OpenAI-compatible server on loopback, whose answers are known in closed form."""

import contextlib
import http.server
import json
import math
import re
import threading
import zlib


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


class Mock(http.server.ThreadingHTTPServer):
    """A token is a word. `fault` may change a listing, or return a status or "drop"."""

    def __init__(self, classes, fault, logprobs, completes):
        super().__init__(("127.0.0.1", 0), Handler)
        self.classes, self.fault, self.logprobs, self.completes = (
            classes,
            fault,
            logprobs,
            completes,
        )
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.running, self.most_running = [], 0, 0
        self.lock = threading.Lock()

    def handle_error(self, *_):
        """The client may have given up waiting."""

    def listing(self, prompt):
        *rows, (query, said) = re.findall(r"ticket: (.*)\nteam:(.*)", prompt)
        chances = map(math.exp, scores([(t, c.strip()) for t, c in rows], query, self.classes))
        following = {}
        for name, chance in zip(self.classes, chances, strict=True):
            if f" {name}".startswith(f"{said} "):
                word = " " + f" {name}"[len(said) :].split()[0]
                following[word] = following.get(word, 0) + chance
        return {word: math.log(p / sum(following.values())) for word, p in following.items()}


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        with mock.lock:
            mock.requests.append(body)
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
        prompt = body.get("prompt") or "".join(
            f" {m['content']}\n" if m["role"] == "assistant" else m["content"]
            for m in body["messages"]
        )
        listing = mock.listing(prompt)
        if (status := mock.fault(number, listing)) is not None:
            return status, {"error": {"message": f"No, {self.headers['authorization']}"}}
        word = max(listing, key=listing.get)
        if "prompt" in body:
            choice, given = {"text": word}, {"tokens": [word], "top_logprobs": [listing]}
        else:
            top = [{"token": token.strip(), "logprob": p} for token, p in listing.items()]
            choice = {"message": {"content": word.strip()}}
            given = {"content": [{"token": word.strip(), "top_logprobs": top}]}
        return 200, {"choices": [choice | {"logprobs": given if mock.logprobs is True else None}]}


@contextlib.contextmanager
def mock_server(classes, fault=lambda *_: None, logprobs=True, completes=True):
    with Mock(classes, fault, logprobs, completes) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            mock.shutdown()
