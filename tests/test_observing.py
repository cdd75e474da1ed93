"""Traces, metrics, structured logs, search attributes and `perdure doctor`."""

import json
import signal
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from langgraph.types import interrupt
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

import perdure
from perdure.gateway.options import hashed
from tests.support.chat import Gate
from tests.support.gateway import bearer, served
from tests.support.graphs import asked, in_turn, node, until
from tests.support.postgres import free_port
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


async def test_the_gateway_counts_threads_questions_and_unknown_effects(harness):
    @perdure.effect(settle=0)
    def ship():
        raise RuntimeError("no reply")

    graphs = {"g": node(lambda state: interrupt("?") and None), 'un"sure': node(lambda state: ship())}
    monitor = (
        f'[gateway.users.prometheus]\ntoken_sha256 = "{hashed("token-of-prometheus")}"\nroles = ["monitor"]'
    )
    async with served(harness, graphs, monitor) as (client, http):
        thread, question = await asked(client)
        await (await client.start('un"sure', {})).wait()
        assert (await http.get("/metrics", headers=bearer("alice"))).status_code == 403
        seen = samples((await http.get("/metrics", headers=bearer("prometheus"))).text)
        assert seen["perdure_threads", "g", "waiting"] == seen["perdure_threads", 'un"sure', "blocked"] == 1
        assert seen["perdure_unknown_effects",] == seen["perdure_open_questions", "g"] == 1
        assert seen["perdure_oldest_open_question_age_seconds", "g"] > 0
        await thread.answer(question.id, 1)
        await thread.result()
        seen = samples((await http.get("/metrics")).text)
        assert (
            seen["perdure_threads", "g", "waiting"]
            == seen["perdure_oldest_open_question_age_seconds", "g"]
            == 0
        )


async def test_temporal_lists_threads_by_their_state(perdure_harness):
    gate = Gate()

    async def work(state):
        await gate()

    async def listed_as(state):
        query = f"PerdureState = '{state}' AND PerdureGraph = 'g' AND WorkflowId = '{thread.id}'"
        return (await (await client._backend.temporal()).count_workflows(query)).count

    async with perdure_harness.serve(
        {"g": in_turn(("ask", lambda _: interrupt("?") and None), work)}
    ) as client:
        thread, question = await asked(client)
        await until(lambda: listed_as("waiting"))
        await thread.answer(question.id, 1)
        await until(lambda: listed_as("running"))
        await thread.pause()
        await until(lambda: listed_as("paused"))
        await thread.cancel()
        await until(lambda: listed_as("cancelled"))
        assert (await thread.replay()).agree


def test_the_doctor_changes_nothing_and_names_each_fault(shell):
    def found(**options):
        return {
            each["name"]: (each["result"], each["detail"])
            for each in shell.json("doctor", **options)["checks"]
        }

    assert found()["Temporal"][0] == "ok"
    assert list(shell.folder.iterdir()) == []

    shell.perdure("list")
    with closing(sqlite3.connect(shell.folder / ".perdure/perdure.sqlite")) as database, database:
        database.execute("INSERT INTO perdure_migrations VALUES (99, 0)")
    assert "newer Perdure" in found(exits=1)["Migrations"][1]

    shell.variables = {
        "TEMPORAL_ADDRESS": f"127.0.0.1:{free_port()}",
        "PERDURE_DATABASE_URL": f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db",
    }
    told = shell.perdure("doctor", exits=1).stdout
    assert "✗ Database" in told and "✗ Temporal" in told and "hunter2" not in told
