"""A stand-in for an OpenAI-compatible judge, on loopback."""

import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

JUDGE = "openai:mock"


def stars(text):
    return text.count("*")


def shown_in(request):
    """The completions, from between the tags that have the message's own code."""
    material = request["messages"][-1]["content"]
    code = re.search(r"-(\w{8})>$", material)
    return (
        re.findall(rf"<(completion\w*)-{code[1]}>\n(.*?)\n</\1-{code[1]}>", material, re.DOTALL)
        if code
        else []
    )


def said(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}


def refused(status, message):
    return status, {"error": {"message": message}}


class JudgeServer(ThreadingHTTPServer):
    """It prefers the completion of more `quality`, and says A where there is nothing to choose.

    `fault` gets the texts, how often they were asked before, and the request. It may reply in its place.
    """

    key = "sk-secret-0123456789"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models = {"mock"}
        self.quality, self.fault = stars, lambda texts, before, request: None
        self.requests, self.asked, self.answered, self.lock = [], Counter(), Counter(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reply(self, request):
        texts, question = [text for _, text in shown_in(request)], request["messages"][-1]["content"]
        if request["model"] not in self.models:
            return refused(404, f"there is no model {request['model']}")
        if not texts:
            return said("OK")
        with self.lock:
            self.requests.append(request)
            self.asked[question] += 1
            before = self.asked[question] - 1
        if fault := self.fault(texts, before, request):
            return fault
        values = [*map(self.quality, texts)]
        with self.lock:
            self.answered[question] += 1
        if len(values) == 1:
            return said(json.dumps({"reason": "So.", "score": min(10, 1 + values[0])}))
        return said(json.dumps({"reason": "So.", "winner": "A" if values[0] >= values[1] else "B"}))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*refused(404, "no such route"))

    def do_POST(self):
        request, key = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
            self.headers["Authorization"],
        )
        if key != f"Bearer {self.server.key}":
            self._send(*refused(401, f"Incorrect API key provided: {key}"))
        else:
            self._send(*self.server.reply(request))

    def _send(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):  # the client has timed out, or was killed
            self.send_response(status)
            for name, value in (
                {"Content-Type": "application/json", "Retry-After-Ms": 1} | (headers or {})
            ).items():
                self.send_header(name, value)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
