"""A migration may commit after a worker has read a suspended thread, and before it adopts the thread."""

import json
from contextlib import contextmanager
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from tests.compat.serverless import EXECUTION, serverless


class State(TypedDict):
    text: str


def graph_with(first):
    builder = StateGraph(State).add_node(first, lambda state: {})
    builder.add_node("ask", lambda state: {"text": interrupt("Go on?")})
    return builder.add_edge(START, first).add_edge(first, "ask").compile()


async def test_adopting_a_thread_keeps_the_renames_of_a_migration_that_came_meanwhile(tmp_path):
    async with serverless(tmp_path, graph_with("draft")) as old:
        await old.start()
        await old.run()
        [before] = old.sql("SELECT version FROM perdure_threads")

    @contextmanager
    def factory():  # entered between the claim and the adoption
        old.sql("""UPDATE perdure_threads SET renames_json = '[{"draft": "write"}]'""")
        yield graph_with("write")

    async with serverless(tmp_path, factory) as new:
        await new.call(None, {"execution": EXECUTION, "sequence": 100, "work": None})
        [after] = new.sql("SELECT version, renames_json FROM perdure_threads")
    assert after["version"] != before["version"]
    assert json.loads(after["renames_json"]) == [{"draft": "write"}]
