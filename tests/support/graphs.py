"""Small helpers for tests that make a graph on the spot."""

import asyncio
import inspect
import operator
import textwrap
import uuid
from typing import Annotated, Any

from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from typing_extensions import TypedDict

from perdure.core.messages import PLAN
from tests.support.shell import pauses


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


def node(action):
    return in_turn(("node", action))


async def until(check):
    """The first true value of `check()`, sync or async. The test's timeout ends a wait that never does."""
    for pause in pauses():
        found = check()
        if found := await found if inspect.isawaitable(found) else found:
            return found
        await asyncio.sleep(pause)


async def in_state(thread, state):
    async def reached():
        return (status := await thread.status()).state == state and status

    return await until(reached)


async def asked(client, input=None, **options):
    """A thread of the graph "g", and its one interrupt."""
    thread = await client.start("g", input or {}, **options)
    [question] = (await thread.wait()).interrupts
    return thread, question


async def signal(client, thread_id, name, *body):
    """As a stock Temporal client sends it."""
    await (await client._backend.temporal()).get_workflow_handle(thread_id).signal(name, *body)


def configure(harness, text):
    harness.home.mkdir(exist_ok=True)
    harness.config = harness.home / "perdure.toml"
    harness.config.write_text(textwrap.dedent(text))


async def histories(client, thread_id):
    """Temporal's history of the thread's latest execution: one list of events for each run."""
    temporal, runs, run_id = await client._backend.temporal(), [], None
    while not runs or run_id:
        runs.insert(0, await temporal.get_workflow_handle(thread_id, run_id=run_id).fetch_history())
        run_id = runs[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return runs


async def activity_names(client, thread_id, *, plans=False):
    events = [event for run in await histories(client, thread_id) for event in run.events]
    names = [event.activity_task_scheduled_event_attributes.activity_type.name for event in events]
    return [name for name in names if name and (not name.startswith("perdure.") or (plans and name == PLAN))]


async def recorded_answers(client):
    sql = "SELECT question_id, verdict, reason, sender FROM perdure_answers ORDER BY sent_at"
    return await client._backend.database.read(lambda session: session.rows(sql))


async def rows(client):
    """Each table that has any, as stored."""

    def count(session):
        sql = (
            "SELECT tablename AS name FROM pg_tables WHERE schemaname = 'public'"
            if session.lock_row
            else "SELECT name FROM sqlite_master WHERE type = 'table'"
        )
        return {t["name"]: session._send(f"SELECT * FROM {t['name']}", ())() for t in session.rows(sql)}

    return {name: found for name, found in (await client._database.read(count)).items() if found}


class Deltas(TypedDict):
    log: Annotated[list, DeltaChannel(lambda held, writes: held + [x for write in writes for x in write])]


async def reset(client, id, run, event_id):
    temporal = await client._backend.temporal()
    request = ResetWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_execution=WorkflowExecution(workflow_id=id, run_id=run.run_id),
        workflow_task_finish_event_id=event_id,
        request_id=uuid.uuid4().hex,
    )
    await temporal.workflow_service.reset_workflow_execution(request)


def points(run):
    return [
        event.event_id for event in run.events if event.HasField("workflow_task_completed_event_attributes")
    ]
