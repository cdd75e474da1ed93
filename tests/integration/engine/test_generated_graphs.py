"""Graphs that nobody wrote by hand behave as in plain LangGraph too."""

import asyncio
import operator
import zlib
from typing import Annotated, Any

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from langgraph.channels import UntrackedValue
from langgraph.graph import END, START, StateGraph
from langgraph.managed import RemainingSteps
from langgraph.types import Command, Send, interrupt
from typing_extensions import TypedDict

from tests.support.parity import Finishes, build, on_perdure, on_plain


def latest(_, new):
    return new


class Tracked(TypedDict, total=False):
    log: Annotated[list, operator.add]
    value: Annotated[Any, latest]


class Everything(Tracked, total=False):
    remaining: RemainingSteps
    scratch: Annotated[Any, UntrackedValue(Any, guard=False)]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.integers(0, 3), inner, max_size=2)
    ),
    max_leaves=3,
)


@st.composite
def blueprints(draw, depth=0):
    size = draw(st.integers(1, 3) if depth else st.integers(2, 5))
    names = [f"n{depth}{index}" for index in range(size)]
    nodes = []
    for index, name in enumerate(names):
        later = names[index + 1 :]
        nodes.append(
            {
                "name": name,
                "sync": draw(st.booleans()),
                "value": draw(VALUES),
                "asks": draw(st.sampled_from([0, 0, 0, 1, 2])),
                "inner": draw(blueprints(depth + 1)) if depth < 2 and draw(st.integers(0, 4)) == 0 else None,
                "defer": draw(st.integers(0, 5)) == 0,
                "route": draw(st.sampled_from(["edges", "router", "command", "send", "loop"])),
                "to": draw(st.lists(st.sampled_from(later), min_size=1, max_size=2, unique=True))
                if later
                else [],
            }
        )
    some = st.lists(st.sampled_from(names), max_size=1) if depth == 0 else st.just([])
    return {
        "nodes": nodes,
        "schema": draw(st.sampled_from([Tracked, Tracked, Everything])),
        "entries": names[: draw(st.integers(1, 2))],
        "join": size > 2 and draw(st.booleans()),
        "before": draw(some),
        "after": draw(some),
    }


def make_node(spec):
    inner = spec["inner"] and make_graph(spec["inner"])

    def finish(state, nested):
        seen = [len(state["log"]), state.get("value"), state.get("scratch"), state.get("remaining")]
        answers = [interrupt([spec["name"], state.get("sent"), n]) for n in range(spec["asks"])]
        update = {
            "log": [[spec["name"], *seen, answers, nested]],
            "value": spec["value"],
            "scratch": spec["name"],
        }
        return Command(update=update, goto=spec["to"]) if spec["route"] == "command" else update

    def plain(state):
        return finish(state, inner and inner.invoke({"log": []})["log"])

    async def awaited(state):
        return finish(state, inner and (await inner.ainvoke({"log": []}))["log"])

    return plain if spec["sync"] else awaited


def make_graph(blueprint):
    builder = StateGraph(blueprint["schema"])
    for spec in blueprint["nodes"]:
        name, to = spec["name"], spec["to"]
        builder.add_node(name, make_node(spec), defer=spec["defer"])
        if spec["route"] == "edges":
            for target in to:
                builder.add_edge(name, target)
        elif spec["route"] != "command":
            builder.add_conditional_edges(name, make_router(spec["route"], name, to))
    for name in blueprint["entries"]:
        builder.add_edge(START, name)
    if blueprint["join"]:
        names = [spec["name"] for spec in blueprint["nodes"]]
        builder.add_edge(names[:2], names[-1])
    return builder.compile(interrupt_before=blueprint["before"], interrupt_after=blueprint["after"])


def make_router(route, name, to):
    def router(state):
        if route == "send":
            return [Send(target, {"log": [], "sent": n}) for target in to[:1] for n in range(2)]
        if route == "loop" and len(state["log"]) < 3:
            return name
        return to[len(state["log"]) % len(to)] if to else END

    return router


def in_memory_answer(question):
    return [None, False, {"k": 1}, "yes"][zlib.crc32(repr(question).encode()) % 4]


def sync_all_the_way_down(blueprint, sync=False):
    """LangGraph cannot run an async node under `invoke`."""
    nodes = [{**spec, "sync": sync or spec["sync"]} for spec in blueprint["nodes"]]
    nodes = [
        {**spec, "inner": spec["inner"] and sync_all_the_way_down(spec["inner"], spec["sync"])}
        for spec in nodes
    ]
    return {**blueprint, "nodes": nodes}


@pytest.mark.more
def test_generated_graphs_behave_as_in_plain_langgraph(harness, mode):
    @settings(max_examples=15, phases=[Phase.generate])
    @given(blueprints().map(sync_all_the_way_down), st.sampled_from([4, 25, 25]))
    def check(blueprint, limit):
        case = {
            "factory": lambda: make_graph(blueprint),
            "input": {"log": []},
            "resumes": [],
            "answer": in_memory_answer,
            "config": {"recursion_limit": limit},
            "keeps_tuples": True,
        }

        async def compare():
            async with harness.serve({"generated": build(case, Finishes())}) as client:
                assert await on_perdure(client, "generated", case) == await on_plain(case)

        asyncio.run(compare())

    check()
