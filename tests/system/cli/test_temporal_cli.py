"""The stock `temporal` CLI is a full client."""

import asyncio
import json

import pytest

from tests.support.bank import Bank
from tests.support.graphs import in_state, in_turn
from tests.support.shell import TICKET, eventually

PAUSING = """
    from typing import TypedDict
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        n: int

    builder = StateGraph(State).add_node("bump", lambda state: {"n": state["n"] + 1}).add_edge(START, "bump")
    graph = builder.compile(interrupt_before=["bump"])
"""


class Stock:
    def __init__(self, shell, harness):
        self.shell, self.queue = shell, harness.task_queue
        self.id = harness.task_queue
        shell.variables = harness.environ

    def __call__(self, command, *arguments, **options):
        return self.shell.temporal("workflow", command, "-w", self.id, *arguments, **options)

    def start(self, request, command="start", **options):
        given = ["--input", json.dumps(request)]
        return self(command, "--type", "PerdureThread", "--task-queue", self.queue, *given, **options)

    def signal(self, name, *bodies):
        self("signal", "--name", name, *(part for body in bodies for part in ("--input", json.dumps(body))))

    def status(self):
        return json.loads(self("query", "--type", "status", "-o", "json").stdout)["queryResult"][0]

    def once(self, state):
        return eventually(lambda: (status := self.status())["state"] == state and status)


@pytest.fixture
def stock(shell, perdure_harness):
    return Stock(shell, perdure_harness)


@pytest.mark.sample
def test_a_thread_is_started_queried_and_answered(shell, harness):
    stock = Stock(shell, harness)
    shell.worker(TICKET)
    request = {"graph": "ticket", "input": {"title": "VPN down"}}
    stock.start(request)
    [question] = stock.once("waiting")["interrupts"]
    assert question["value"]["title"] == "VPN down"

    stock.signal("answer", "yes")
    assert "must be one JSON object" in eventually(lambda: stock.status()["last_signal_refused"])
    stock.signal("answer", {"interrupt_id": question["id"], "value": "yes", "by": "ops"})
    result = json.loads(stock("result", "-o", "json").stdout)["result"]
    assert (result["state"], result["result"]["approved"]) == ("completed", True)
    assert stock.status() == result
    assert shell.json("status", stock.id)["result"] == result["result"]

    assert result["result"]["ticket"] in stock.start(request, "execute").stdout
    assert "Conflict" in stock.start({**request, "input": {"title": "other"}}, "execute", exits=1).stdout
    assert shell.json("status", stock.id)["state"] == "completed"


def test_a_thread_is_resumed(shell, stock):
    shell.write("pausing.py", PAUSING)
    shell.worker("pausing.py:graph")
    stock.start({"graph": "pausing", "input": {"n": 1}})
    stock.once("paused")
    stock.signal("resume")
    assert stock.once("completed")["result"] == {"n": 2}


@pytest.mark.parametrize("worker_is_up", [True, False])
def test_a_thread_is_cancelled(shell, stock, worker_is_up):
    stock.start({"graph": "ticket", "input": {"title": "x"}})
    if worker_is_up:
        shell.worker(TICKET)
        stock.once("waiting")
    stock("cancel")
    if not worker_is_up:
        shell.worker(TICKET)
    assert "CANCELED" in stock("result", exits=1).stdout
    assert stock.status()["state"] == shell.json("status", stock.id)["state"] == "cancelled"


def test_a_bad_start_fails_with_the_reason_and_makes_no_thread(shell, stock):
    shell.worker(TICKET)
    for request, told in [
        ("ticket", "must be one JSON object"),
        ({"input": {}}, "names no graph"),
        ({"graph": "ticket", "inputs": {}}, "unknown key 'inputs'"),
        ({"graph": "nosuch"}, "Unknown graph 'nosuch'"),
        ({"graph": "ticket", "input": {"title": 5}}, "'title' takes text"),
    ]:
        assert told in stock.start(request, "execute", exits=1).stdout
    assert shell.json("list") == []


async def test_an_ended_thread_gets_a_run_a_retry_and_a_compensation_from_a_start(perdure_harness, shell):
    undone, bugs = [], [ValueError()]
    bank = Bank(compensate=lambda receipt: undone.append(receipt))

    def work(state):
        if state["value"] == "buggy" and bugs:
            raise bugs.pop()
        return {"log": [bank.pay(state["value"])]}

    async def execute(id, given, exits=0):
        flags = ["--type", "PerdureThread", "--task-queue", perdure_harness.task_queue, "-w", id]
        command = ["workflow", "execute", *flags, "--input", json.dumps(given)]
        return (await asyncio.to_thread(shell.temporal, *command, exits=exits)).stdout

    shell.variables = perdure_harness.environ
    async with perdure_harness.serve({"g": in_turn(work)}) as client:
        await (thread := await client.start("g", {"value": "ada"})).result()
        assert "Only a failed or cancelled" in await execute(thread.id, {"retry": {}}, exits=1)
        await execute(thread.id, {"send": {"input": {"value": "buggy"}}}, exits=1)
        assert "paid buggy #2" in await execute(thread.id, {"retry": {}})
        assert "Compensated: pay (2 times)" in await execute(thread.id, {"compensate": {}})
    assert undone == ["paid buggy #2", "paid ada #1"]


async def test_the_stock_cli_resets_a_failed_thread_into_a_retry(perdure_harness, shell):
    bank, bugs = Bank(), [ValueError()]

    def buggy(state):
        if bugs:
            raise bugs.pop()

    shell.variables = perdure_harness.environ
    async with perdure_harness.serve(
        {"g": in_turn(("pay", lambda _: {"log": [bank.pay("ada")]}), buggy)}
    ) as client:
        thread = await client.start("g", {})
        assert (await thread.wait()).state == "failed"
        await asyncio.to_thread(
            shell.temporal,
            "workflow",
            "reset",
            "-w",
            thread.id,
            "--type",
            "FirstWorkflowTask",
            "--reason",
            "fixed",
        )
        assert (await in_state(thread, "completed")).result == {"log": ["paid ada #1"]}
