"""A small help desk over HTTP. It does not deduplicate: every POST files a ticket."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit


@contextmanager
def help_desk() -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Serve the desk on loopback, and yield its URL and its tickets."""
    tickets: list[dict[str, Any]] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            given = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            tickets.append({**given, "number": f"T-{len(tickets) + 1}"})
            self._reply(tickets[-1])

        def do_GET(self) -> None:
            references = parse_qs(urlsplit(self.path).query).get("reference", [])
            self._reply([ticket for ticket in tickets if ticket["reference"] in references])

        def log_message(self, format: str, *args: Any) -> None:
            pass

        def _reply(self, body: Any) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/tickets", tickets
        finally:
            server.shutdown()
