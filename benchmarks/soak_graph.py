"""What the soak's workers run: five tickets for each thread, in turn and side by side."""

import operator
import os
from typing import Annotated

import httpx
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from typing_extensions import TypedDict

import perdure

URL, SETTLE = os.environ["SOAK_URL"], float(os.environ["SOAK_SETTLE"])
http = httpx.AsyncClient(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


class State(TypedDict):
    name: str
    filed: Annotated[list[str], operator.add]


async def find(key):
    found = (await http.get(f"{URL}/find", params={"key": key})).json()
    return perdure.Done(found[0]) if found else perdure.Absent()


@perdure.effect(lookup=find, settle=SETTLE)
async def file(title):
    return (
        await http.get(
            f"{URL}/file", params={"key": perdure.idempotency_key(), "title": title, "pid": os.getpid()}
        )
    ).json()


async def entered(node, name):
    await http.get(f"{URL}/entered", params={"task": f"{name}/{node}", "pid": os.getpid()})


async def in_turn(state):
    await entered("turn", state["name"])
    return {"filed": [await file(f"{state['name']}/turn/{n}") for n in range(2)]}


async def branch(state):
    await entered(f"branch{state['n']}", state["name"])
    return {"filed": [await file(f"{state['name']}/branch{state['n']}/0")]}


builder = StateGraph(State).add_node(in_turn).add_node(branch).add_edge(START, "in_turn")
builder.add_conditional_edges("in_turn", lambda state: [Send("branch", {**state, "n": n}) for n in range(3)])
graph = builder.compile()
