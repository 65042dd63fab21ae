"""Stands between the browser and a member, to hold, lose or replace answers."""

import contextlib
import http.client
import json
import threading
import urllib.parse
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .expect import until

HOP_HEADERS = {"connection", "transfer-encoding", "content-length"}


@dataclass(eq=False)
class Rule:
    """What happens to the requests whose route begins so, for as long as the rule holds."""

    route: str
    kind: str
    answer: dict | None = None
    requests: list = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)

    def await_request(self):
        until(f"a request to {self.route}", lambda: self.requests)


class Handler(BaseHTTPRequestHandler):
    """It closes each connection after one answer. Chromium would repeat a request that is lost on a reused one."""

    def do_GET(self):
        # The page may give up on a request at any time.
        with contextlib.suppress(ConnectionError):
            self.relay()

    do_POST = do_GET

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        rule = next((rule for rule in self.server.rules if self.path.startswith(f"/v3/{rule.route}")), None)
        kind = rule and rule.kind
        if kind in ("hold request", "lose request", "replace answer"):
            rule.requests.append(json.loads(body))
        if kind == "lose request":
            return
        if kind == "replace answer":
            self.begin(200, [("Content-Type", "application/json")])
            self.wfile.write(json.dumps(rule.answer).encode())
            return
        if kind == "hold request":
            rule.ended.wait()
        with contextlib.closing(http.client.HTTPConnection(self.server.member)) as member:
            member.request(self.command, self.path, body, dict(self.headers))
            response = member.getresponse()
            if kind in ("hold answer", "lose answer"):
                rule.requests.append(json.loads(body))
            if kind == "lose answer":
                return
            if kind == "hold answer":
                rule.ended.wait()
            self.begin(response.status, response.getheaders())
            with contextlib.suppress(http.client.IncompleteRead):
                while piece := response.read1():
                    self.wfile.write(piece)

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in HOP_HEADERS:
                self.send_header(name, value)
        self.end_headers()


class Relay(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, member_url, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.member = urllib.parse.urlsplit(member_url).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rules = []
        self.has_lost = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def holding_requests(self, route):
        return self.applying(Rule(route, "hold request"))

    def holding_answers(self, route):
        return self.applying(Rule(route, "hold answer"))

    def losing_requests(self, route):
        self.has_lost = True
        return self.applying(Rule(route, "lose request"))

    def losing_answers(self, route):
        self.has_lost = True
        return self.applying(Rule(route, "lose answer"))

    def answering(self, route, answer):
        return self.applying(Rule(route, "replace answer", answer))

    @contextlib.contextmanager
    def applying(self, rule):
        self.rules = [rule, *self.rules]
        try:
            yield rule
        finally:
            self.rules = [other for other in self.rules if other is not rule]
            rule.ended.set()
