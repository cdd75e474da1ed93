"""The graphs that the benchmarks run. The official plugin needs its nodes in an importable module."""

import operator
from typing import Annotated

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from typing_extensions import TypedDict

STEPS = 40


class Count(TypedDict):
    n: int


async def bump(state: Count):
    return {"n": state["n"] + 1}


async def until_done(state: Count):
    return END if state["n"] >= STEPS else "bump"


def loop(**options):
    builder = StateGraph(Count).add_node(bump, **options).add_edge(START, "bump")
    return builder.add_conditional_edges("bump", until_done)


class Fan(TypedDict):
    width: int
    total: Annotated[int, operator.add]


async def leaf(job: dict):
    return {"total": job["n"]}


def fan_out():
    def spread(state):
        return [Send("leaf", {"n": n}) for n in range(state["width"])]

    return StateGraph(Fan).add_node(leaf).add_conditional_edges(START, spread, ["leaf"])
