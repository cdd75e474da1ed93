"""Small helpers for tests that make a graph on the spot."""

import operator
from typing import Annotated, Any

from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict


class Bag(TypedDict, total=False):
    value: Any
    log: Annotated[list, operator.add]


def in_turn(*nodes, schema=Bag, **options):
    builder = StateGraph(schema)
    previous = START
    for node in nodes:
        name, action = node if isinstance(node, tuple) else (node.__name__, node)
        builder.add_node(name, action, **options).add_edge(previous, name)
        previous = name
    return builder


def at_once(*nodes, schema=Bag):
    builder = StateGraph(schema)
    for node in nodes:
        name, action = node if isinstance(node, tuple) else (node.__name__, node)
        builder.add_node(name, action).add_edge(START, name)
    return builder


async def histories(client, thread_id):
    """Temporal's history of the thread's latest execution: one list of events for each run."""
    temporal, runs, run_id = await client._backend.temporal(), [], None
    while not runs or run_id:
        runs.insert(0, await temporal.get_workflow_handle(thread_id, run_id=run_id).fetch_history())
        run_id = runs[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return runs


async def activity_names(client, thread_id):
    events = [event for run in await histories(client, thread_id) for event in run.events]
    names = [event.activity_task_scheduled_event_attributes.activity_type.name for event in events]
    return [name for name in names if name and not name.startswith("perdure.")]


async def recorded_answers(client):
    sql = "SELECT question_id, verdict, reason, sender FROM perdure_answers ORDER BY sent_at"
    return await client._backend.database.read(lambda session: session.rows(sql))
