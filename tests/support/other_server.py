"""A server that is not ours, for a router to pass requests to."""

import contextlib
import http.client
import http.server
import json
import threading
import uuid
from types import SimpleNamespace

USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 2,
    "prompt_tokens_details": {"cached_tokens": 16},
}
EVENTS = [
    {"id": "c", "choices": [{"index": 0, "delta": {"content": "Hi"}}], "usage": None},
    {"id": "c", "choices": [], "usage": USAGE},
]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        server.awake.wait()
        if self.path in ("/v1/models", "/health"):
            server.polls.append(self.headers)
            return self.whole({"data": [{"id": "m"}]}, server.health)
        server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        if server.status is None:
            self.close_connection = True
        elif b'"stream":true' in body:
            self.events()
        else:
            self.whole({"id": f"resp_{uuid.uuid4().hex}", "usage": USAGE}, server.status)

    do_GET = do_POST = do_PUT = answer

    def whole(self, reply, status):
        self.send_response(status)
        self.send_header("Content-Length", len(data := json.dumps(reply).encode()))
        self.send_header("Set-Cookie", "a=b")
        self.send_header("Location", "/moved")
        self.end_headers()
        self.wfile.write(data)

    def events(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for data in *map(json.dumps, self.server.events), "[DONE]":
            self.wfile.write(b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data.encode()))
            self.server.go.wait()
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def other_server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.awake, server.go = threading.Event(), threading.Event()
        reset(server)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.awake.set()
            server.go.set()
            server.shutdown()


def reset(server):
    server.seen, server.polls, server.status, server.health = [], [], 200, 200
    server.events = EVENTS
    server.awake.set()
    server.go.set()
