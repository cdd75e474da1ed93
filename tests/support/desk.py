"""A real HTTP ticket service that does not deduplicate, and that a test can make misbehave."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class Desk:
    def __init__(self):
        self.tickets = []
        self.lookups = 0
        self.hidden_for = 0
        """Its search misses this many times, as if it lagged."""
        self.script = []
        """What it does with the next POSTs: "hold" files and then waits, "stall" waits and then files."""
        self.arrived, self.release = threading.Event(), threading.Event()

    @property
    def titles(self):
        return [ticket["title"] for ticket in self.tickets]

    def __enter__(self):
        desk = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                given = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                act = desk.script.pop(0) if desk.script else None
                if act == "stall":
                    desk._wait()
                desk.tickets.append(ticket := {**given, "number": len(desk.tickets) + 1})
                if act == "hold":
                    desk._wait()
                self.reply(ticket)

            def do_GET(self):
                desk.lookups += 1
                [reference] = parse_qs(urlsplit(self.path).query)["reference"]
                found = [ticket for ticket in desk.tickets if ticket["reference"] == reference]
                self.reply(found if desk.lookups > desk.hidden_for else [])

            def reply(self, body):
                with suppress(ConnectionError):
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(json.dumps(body).encode())

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        self.release.set()
        self._server.shutdown()
        self._server.server_close()

    def _wait(self):
        self.arrived.set()
        self.release.wait()
