"""Upgrades and deployments with real processes: paused on the old code, and resumed on the new."""

import asyncio
import signal
import uuid

import pytest

import perdure
from tests.support.shell import eventually

GRAPH = """
import operator, pathlib, time
from typing import Annotated, TypedDict
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
import perdure

class State(TypedDict, total=False):
    log: Annotated[list, operator.add]

@perdure.effect
def book():
    with open("booked", "a") as file:
        print("once", file=file)
    return "receipt"

def {name}(state):
    return {{"log": [book(), {asks}, "{build}"]}}

graph = StateGraph(State).add_node({name}).add_edge(START, "{name}")
"""


def deploy(shell, name="ask", asks='interrupt("Ship?")', build="v1", file="flow.py"):
    shell.write(file, GRAPH.format(name=name, asks=asks, build=build))
    shell.variables["PYTHONDONTWRITEBYTECODE"] = "1"  # two versions can have one size and one second


@pytest.fixture
def on_a_cluster(shell, perdure_harness):
    shell.variables = perdure_harness.environ
    return uuid.uuid4().hex


def test_a_renamed_node_is_caught_by_check_blocks_and_is_migrated(shell):
    deploy(shell)
    [question] = shell.json("run", "flow.py:graph", "--id", "t1", exits=3)["interrupts"]
    deploy(shell, name="review", build="v2")
    assert (
        "t1  breaks   The graph no longer has the node 'ask'"
        in shell.perdure("check", "flow.py:graph", exits=1).stdout
    )
    assert shell.json("answer", "t1", question["id"], "--value", '"yes"', exits=3)["state"] == "blocked"
    assert shell.json("migrate", "flow.py:graph", "--rename", "ask=review")[0]["verdict"] == "migrated"
    assert shell.json("run", "--id", "t1")["result"] == {"log": ["receipt", "yes", "v2"]}
    assert shell.lines("booked") == ["once"]


def test_swapped_interrupts_block_until_the_code_is_rolled_back(shell, on_a_cluster):
    in_order, swapped = 'interrupt("Name?"), interrupt("Sum?")', 'interrupt("Sum?"), interrupt("Name?")'
    deploy(shell, asks=in_order)
    [question] = shell.json("run", "flow.py:graph", "--id", on_a_cluster, exits=3)["interrupts"]
    shell.perdure("answer", on_a_cluster, question["id"], "--value", '"ada"')
    deploy(shell, asks=swapped)
    assert 'the saved answer is to "Name?"' in shell.json("run", "--id", on_a_cluster, exits=3)["reason"]
    deploy(shell, asks=in_order)
    assert shell.json("run", "--id", on_a_cluster, exits=3)["interrupts"][0]["value"] == "Sum?"


async def connected(shell, monkeypatch):
    for name, value in shell.variables.items():
        monkeypatch.setenv(name, value)
    return await perdure.Client.connect()


async def test_old_threads_stay_on_the_old_build_as_a_deployment_rolls_forward(
    shell, on_a_cluster, monkeypatch
):
    deploy(shell, file="v1.py")
    deploy(shell, name="review", build="v2", file="v2.py")
    workers = [
        shell.spawn("worker", f"flow={v}.py:graph", "--deployment", on_a_cluster, "--build-id", v)
        for v in ("v1", "v2")
    ]

    def make_current(build):
        flags = ["--deployment-name", on_a_cluster, "--build-id", build, "--yes"]
        eventually(
            lambda: (
                shell.temporal("worker", "deployment", "set-current-version", *flags, exits=None).returncode
                == 0
            )
        )

    async def start(client):
        await (thread := await client.start("flow", {})).wait()
        return thread

    async def finish(thread):
        await thread.answer((await thread.wait()).interrupts[0].id, "yes")
        return (await thread.result())["log"][-1]

    async with await connected(shell, monkeypatch) as client:
        [shell.ready(each) for each in workers]
        make_current("v1")
        old = await start(client)
        make_current("v2")
        while await finish(await start(client)) != "v2":  # the switch takes a moment to reach the queues
            pass
        assert await finish(old) == "v1"


SLOW = """
import os, pathlib, time
from langgraph.graph import START, StateGraph

def work(state):
    with open("runs", "a") as file:
        print(os.getpid(), file=file)
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    return {"by": os.getpid()}

graph = StateGraph(dict).add_node(work).add_edge(START, "work")
"""


@pytest.mark.parametrize("finishes_in_time", [True, False])
async def test_a_stopping_worker_drains_and_hands_over_without_waiting_for_its_lease(
    shell, on_a_cluster, monkeypatch, finishes_in_time
):
    shell.write("slow.py", SLOW)
    shell.variables["PERDURE_LEASE_SECONDS"] = "3600"
    first = shell.worker("slow.py:graph", "--drain", "3600" if finishes_in_time else "0")
    async with await connected(shell, monkeypatch) as client:
        thread = await client.start("slow", {"by": None})
        eventually(lambda: shell.lines("runs"))
        second = shell.worker("slow.py:graph")
        first.send_signal(signal.SIGTERM)
        eventually(
            lambda: "Draining" in first.log.read_text() if finishes_in_time else len(shell.lines("runs")) == 2
        )
        shell.write("go", "")
        assert await thread.result() == {"by": first.pid if finishes_in_time else second.pid}
        assert await asyncio.to_thread(first.wait) == 0
