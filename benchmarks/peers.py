"""The systems that are compared. Each is a function from a graph's name and its input to the result."""

import asyncio
import os
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.langgraph import LangGraphPlugin
from temporalio.langgraph import graph as plugin_graph
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import perdure
from benchmarks import workloads

CONFIG = {"recursion_limit": 10_000}
TIMEOUT = timedelta(seconds=60)
GRAPHS = {name: getattr(workloads, name) for name in ("loop", "growing", "fan_out", "agent")}


def through(client):
    async def run(graph, input, id=None):
        return await (await client.start(graph, input, id=id, config=CONFIG)).result()

    run.client = client
    return run


@asynccontextmanager
async def ours(mode):
    os.environ |= {"PERDURE_MODE": mode, "PERDURE_TASK_QUEUE": mode}
    async with perdure.embedded(GRAPHS) as client:
        yield through(client)


@asynccontextmanager
async def plain(url):
    """With prepared statements, and a saver for each run: a shared one has one lock for all."""
    graphs = {name: make() for name, make in GRAPHS.items()}
    graphs = {name: each.compile() if hasattr(each, "compile") else each for name, each in graphs.items()}
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(url, kwargs=options, min_size=10, open=False) as pool:
        await AsyncPostgresSaver(pool).setup()

        async def run(graph, input):
            saving = graphs[graph].copy({"checkpointer": AsyncPostgresSaver(pool)})
            config = {**CONFIG, "configurable": {"thread_id": uuid.uuid4().hex}}
            return await saving.ainvoke(input, config, durability="sync")

        yield run


@workflow.defn
class OnPlugin:
    @workflow.run
    async def run(self, graph: str, input: dict) -> dict:
        return await plugin_graph(graph).compile().ainvoke(input, CONFIG)


@activity.defn
async def add_one(n: int) -> int:
    return n + 1


@workflow.defn
class Bare:
    @workflow.run
    async def run(self, graph: str, input: dict) -> dict:
        n = input["n"]
        while n < workloads.STEPS:
            n = await workflow.execute_activity(add_one, n, start_to_close_timeout=TIMEOUT)
        return {"n": n}


@asynccontextmanager
async def on_temporal(target, definition):
    """Without the sandbox, as Perdure runs, and with no checkpointer: the plugin at its quickest."""
    if definition is OnPlugin:
        options = {"execute_in": "activity", "start_to_close_timeout": TIMEOUT}
        graphs = {name: GRAPHS[name](metadata=options) for name in ("loop", "growing")}
        parts = {"plugins": [LangGraphPlugin(graphs=graphs)]}
    else:
        parts = {"activities": [add_one]}
    client, queue = await Client.connect(**target), definition.__name__

    async def run(graph, input):
        return await client.execute_workflow(
            definition.run, args=[graph, input], id=uuid.uuid4().hex, task_queue=queue
        )

    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue=queue, workflows=[definition], workflow_runner=runner, **parts):
        yield run


@asynccontextmanager
async def dbos(url):
    from dbos import DBOS

    DBOS(config={"name": "floor", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def step(n):
        return n + 1

    @DBOS.workflow()
    def count(n):
        while n < workloads.STEPS:
            n = step(n)
        return {"n": n}

    await asyncio.to_thread(DBOS.launch)
    try:
        yield lambda graph, input: asyncio.to_thread(count, input["n"])
    finally:
        await asyncio.to_thread(DBOS.destroy)
