"""Real processes, really killed."""

import signal
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.postgres import free_port
from tests.support.shell import TICKET, eventually

# Each node notes that it ran. `slow` then waits for the file "go", which the test writes.
GATED = """
    import operator, os, pathlib, time
    from typing import Annotated, TypedDict
    from langgraph.func import entrypoint, task
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        log: Annotated[list, operator.add]

    def ran(name):
        with open("ran", "a") as file:
            print(name, file=file)
        while name == "slow" and not pathlib.Path("go").exists():
            time.sleep(0.02)
        return {"log": [name]}

    def line(*names):
        builder = StateGraph(State).add_sequence([(name, lambda _, name=name: ran(name)) for name in names])
        return builder.add_edge(START, names[0])

    flat = line("first", "slow", "last")
    nested = StateGraph(State).add_node("inner", flat.compile()).add_edge(START, "inner")
    remembering = StateGraph(State).add_node("inner", flat.compile(checkpointer=True))
    remembering.add_edge(START, "inner")

    @entrypoint()
    def functional(input):
        return {"log": [task(ran)(name).result()["log"][0] for name in ("first", "slow", "last")]}
"""
WHOLE = {"log": ["first", "slow", "last"]}


def until_slow(shell):
    eventually(lambda: "slow" in shell.lines("ran"))


def test_a_thread_pauses_in_one_process_and_finishes_in_another(shell, database_url, tmp_path):
    shell.variables = {"PERDURE_DATABASE_URL": database_url or "", "PERDURE_HOME": str(shell.folder / "home")}
    paused = shell.json("run", TICKET, "--id", "t1", "--input", '{"title": "VPN down"}', exits=3)
    assert shell.servers() == []
    assert shell.json("status", "t1") == paused
    [question] = paused["interrupts"]
    done = shell.json("answer", "t1", question["id"], "--value", '"yes"', cwd=tmp_path)
    assert (done["state"], done["result"]["priority"], done["result"]["approved"]) == (
        "completed",
        "high",
        True,
    )
    assert shell.servers() == []


@pytest.mark.parametrize("graph", ["flat", "nested", "remembering", "functional"])
def test_a_second_worker_finishes_what_a_killed_one_began(shell, harness, graph, mode):
    harness.lease_seconds = 2
    shell.variables = harness.environ
    shell.write("gated.py", GATED)
    first = shell.worker(f"gated.py:{graph}")
    thread = shell.json("start", "gated")["id"]
    until_slow(shell)
    shell.worker(f"gated.py:{graph}")
    first.kill()
    first.wait()
    shell.write("go", "")
    assert shell.json("start", "gated", "--id", thread, "--wait")["result"] == WHOLE
    assert shell.lines("ran") == ["first", "slow", "slow", "last"]


@pytest.mark.parametrize(("how", "exits"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_an_interrupted_run_leaves_no_server_and_is_carried_on(shell, how, exits):
    shell.variables = {"PERDURE_LEASE_SECONDS": "2"}
    shell.write("gated.py", GATED)
    process = shell.spawn("run", "gated.py:flat", "--id", "t1")
    until_slow(shell)
    assert len(shell.servers()) == 1
    process.send_signal(how)
    assert process.wait() == exits
    eventually(lambda: not shell.servers())
    shell.write("go", "")
    assert shell.json("run", "--id", "t1")["result"] == WHOLE
    assert shell.lines("ran") == ["first", "slow", "slow", "last"]


def test_four_workers_start_on_an_empty_database_and_share_one_server(shell, database_url):
    shell.variables = {"PERDURE_DATABASE_URL": database_url or ""}
    workers = [shell.spawn("worker", TICKET) for _ in range(4)]
    for worker in workers:
        shell.ready(worker)
    assert len(shell.servers()) == 1
    assert shell.json("start", "ticket", "--input", '{"title": "x"}', "--wait", exits=3)["state"] == "waiting"
    for worker in workers:
        assert len(shell.servers()) == 1
        worker.terminate()
        assert worker.wait() == 0
    assert shell.servers() == []


def test_a_node_that_calls_exit_fails_its_thread_and_not_its_worker(shell):
    shell.write("quits.py", GATED + "\n    import sys; ran = lambda name: sys.exit(7)")
    assert "sys.exit(7)" in shell.json("run", "quits.py:flat", exits=1)["reason"]


def test_dev_serves_graphs_with_temporals_ui(shell):
    port = min(free_port(), 64000)
    dev = shell.ready(shell.spawn("dev", TICKET, "--temporal-port", str(port)))
    ui = urlsplit(next(line.split()[-1] for line in dev.log.read_text().splitlines() if "Its UI" in line))
    assert ui.hostname == "127.0.0.1"
    shell.json("start", "ticket", "--id", "t1", "--input", '{"title": "x"}', "--wait", exits=3)
    seen = httpx.get(f"{ui.geturl()}/api/v1/namespaces/default/workflows/t1", trust_env=False)
    assert seen.json()["workflowExecutionInfo"]["type"]["name"] == "PerdureThread"
    listening = [each.laddr.ip for each in shell.servers()[0].net_connections() if each.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
