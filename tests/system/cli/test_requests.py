"""Pause, budgets, callbacks, later runs, cancel, compensation and retention, from the command line."""

import uuid

import pytest

from tests.support.shell import eventually

AGENT = """
import asyncio, pathlib
from langgraph.graph import START, MessagesState, StateGraph
import perdure

@perdure.effect(compensate=lambda receipt: pathlib.Path("undone").touch())
def book():
    return "receipt"

async def think(state):
    pathlib.Path("thinking").touch()
    while len(state["messages"]) == 1:
        await asyncio.sleep(0.02)
    return {"messages": [("ai", book())]}

def await_job(state):
    perdure.sleep(0.1)
    return {"messages": [("ai", perdure.wait_for(f"job {len(state['messages'])}").value)]}

graph = StateGraph(MessagesState).add_sequence([think, await_job]).add_edge(START, "think")
"""


@pytest.mark.sample
def test_a_thread_is_driven_through_its_whole_life(shell, perdure_harness):
    shell.variables, id = perdure_harness.environ, uuid.uuid4().hex
    shell.write("agent.py", AGENT)
    shell.worker("agent.py:graph")
    limits = ["--budget", '{"steps": 1}', "--deadline", "1h"]
    assert shell.json("start", "agent", "--id", id, "--input", '{"messages": "one"}', *limits)["deadline"]
    eventually((shell.folder / "thinking").exists)
    assert shell.json("pause", id, "--wait")["state"] == "paused"
    blocked = shell.perdure("resume", id, "--message", "two", "--wait", exits=3).stdout
    assert f"perdure budget {id} --steps N" in blocked
    assert (
        f"perdure callback {id} 'job 3'"
        in shell.perdure("budget", id, "--steps", "9", "--wait", exits=3).stdout
    )
    assert "busy" in shell.refusal("send", id, "-m", "three")
    shell.perdure("send", id, "-m", "three", "--if-busy", "enqueue")
    assert shell.json("callback", id, "job 3", "--value", '"ok"', "--wait", exits=3)["callbacks"] == ["job 6"]
    assert "Committed, and not undone: book (2 times)." in shell.perdure("cancel", id, "--wait").stdout
    assert shell.json("compensate", id, "--wait")["reason"] == "Compensated: book (2 times)."
    assert "kept for 7d, and business keys for 365d" in shell.perdure("retention", "7d").stdout
    assert shell.json("prune", "--older-than", "0", "--dry-run")["threads"] == [id]
    shell.perdure("delete", id)
    assert "Unknown thread" in shell.refusal("budget", id)
