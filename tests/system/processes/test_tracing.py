"""Traces and structured logs of real workers."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.shell import ROOT, eventually, said

SHOP = """
    import logging
    import perdure
    from langgraph.types import interrupt
    from tests.support.graphs import in_turn

    @perdure.effect(idempotent=True)
    def charge(card):
        logging.getLogger("shop").info("Charging\\n\\x1b[2J", extra={"cents": 5})
        return "receipt-9876"

    def pay(state):
        return {"log": [charge(state["value"])]}

    def confirm(state):
        raise KeyError(interrupt("Sure?"))

    graph = in_turn(pay, confirm)
"""


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@pytest.fixture
def collector():
    """The address of an OTLP endpoint, and the spans that it has been sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(
                s for resource in sent.resource_spans for each in resource.scope_spans for s in each.spans
            )
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.sample
def test_one_trace_and_the_logs_follow_a_thread_through_a_crash(perdure_harness, shell, collector):
    url, spans = collector
    perdure_harness.lease_seconds = 2
    shell.write("shop.py", SHOP)
    shell.variables = perdure_harness.environ | {
        "PYTHONPATH": str(ROOT),
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "PERDURE_LOG_FORMAT": "json",
        "PERDURE_CRASH_AT": "after_intent",
    }
    doomed = shell.spawn("worker", "shop.py:graph")
    shell.perdure("start", "shop", "--id", "t1", "--input", '{"value": "card-1234"}')
    assert doomed.wait() == -signal.SIGKILL
    del shell.variables["PERDURE_CRASH_AT"]
    worker = shell.spawn("worker", "shop.py:graph", "--metrics-port", "0")
    metrics = said(worker, r'Metrics (\S+)"')
    said(worker, "(confirm: stopped)")
    [question] = eventually(lambda: shell.json("status", "t1")["interrupts"])
    shell.perdure("answer", "t1", question["id"], "--value", "1", "--wait", exits=1)

    seen = samples(httpx.get(metrics, trust_env=False).text)
    assert seen["perdure_lease_takeovers_total", "shop"] == seen["perdure_threads", "shop", "failed"] == 1
    assert seen["perdure_step_seconds_count", "shop", "confirm"] == 2
    worker.terminate()
    assert worker.wait() == 0

    named, by_id = {each.name: each for each in spans}, {each.span_id: each for each in spans}
    [start] = [each for each in spans if each.name.startswith("StartWorkflow")]
    parent = by_id[(effect := named["effect charge"]).parent_span_id]
    assert (parent.name, by_id[parent.parent_span_id].name) == ("node pay", "RunActivity:pay")
    assert effect.trace_id == named["node confirm"].trace_id == start.trace_id
    assert [each.status.message for each in spans if each.name == "node confirm"] == ["", "KeyError"]
    assert not any(secret in str(spans) for secret in ("card-1234", "receipt-9876"))

    lines = [json.loads(line) for line in worker.log.read_text().splitlines()]
    [own] = [line for line in lines if line["logger"] == "shop"]
    assert (own["thread_id"], own["node"], own["cents"]) == ("t1", "pay", 5)
    assert (own["trace_id"], own["message"]) == (start.trace_id.hex(), "Charging\n\x1b[2J")
    assert any("takes over" in line["message"] and line["thread_id"] == "t1" for line in lines)
    assert [(each["thread_id"], each["node"]) for each in lines if each["level"] == "error"] == [
        ("t1", "confirm")
    ]
