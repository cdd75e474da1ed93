"""A thread's identity, what is refused at the door, and a status that is true."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command
from langgraph_sdk.runtime import ServerRuntime

import perdure
from perdure.core import validation
from perdure.core.lifecycle import Stage
from perdure.threads import runs
from tests.graphs import reference
from tests.graphs.traps import say
from tests.support.graphs import in_turn


async def test_the_same_request_attaches_and_another_conflicts(harness):
    calls = []
    async with harness.serve({"g": in_turn(("count", calls.append)), "other": reference.linear}) as client:
        orders = [{"value": {"a": 1, "b": 2}}, {"value": {"b": 2, "a": 1}}] * 5
        started = await asyncio.gather(*(client.start("g", input, id="t1") for input in orders))
        results = [await thread.result() for thread in started]
        results.append(await (await client.start("g", orders[0], id="t1")).result())
        assert results == [{**orders[0], "log": []}] * 11
        for graph, input, more in [
            ("g", {"value": {"a": True, "b": 2}}, {}),
            ("g", orders[0], {"context": {"user": "eve"}}),
            ("other", {"n": 1}, {}),
        ]:
            with pytest.raises(perdure.Refused, match="Conflict: thread 't1' already exists"):
                await client.start(graph, input, id="t1", **more)
        await (await client._backend.temporal()).get_workflow_handle("t1").describe()
    assert len(calls) == 1


async def test_an_id_that_another_database_is_running_is_a_conflict(perdure_harness, tmp_path):
    async with perdure_harness.serve({"g": reference.interrupt_once}) as first:
        await (await first.start("g", {"n": 1}, id="shared")).wait()
    home, perdure_harness.home = perdure_harness.home, tmp_path / "elsewhere"
    async with perdure_harness.serve({"g": reference.interrupt_once}) as second:
        with pytest.raises(perdure.Refused, match="this database does not know"):
            await second.start("g", {"n": 1}, id="shared")
        assert await second.list() == []
    perdure_harness.home = home


async def test_an_unknown_thread_is_refused(harness):
    async with harness.serve({}) as client:
        thread = client.thread("nobody'; --")
        for call in (
            thread.status,
            thread.wait,
            thread.result,
            thread.resume,
            thread.retry,
            lambda: thread.answer("x", 1),
        ):
            with pytest.raises(perdure.Refused, match="Unknown thread"):
                await call()


async def test_bad_requests_are_refused_and_leave_no_thread(harness, monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALUE_BYTES", 2**20)
    graphs = {
        name: reference.CASES[name]["factory"] for name in ("linear", "pydantic_state", "dataclass_state")
    }
    graphs |= {"chat": reference.messages_append, "greet": reference.runtime_context}
    async with harness.serve(graphs) as client:
        for graph, input, options, told in [
            ("nosuch", {}, {}, "Unknown graph 'nosuch'.*linear"),
            ("linear", None, {}, "it is null"),
            ("linear", [1], {}, "it is a list, not an object"),
            ("linear", {"m": 1}, {}, "there is no field 'm'. The fields are n, log"),
            ("linear", {"n": "three"}, {}, "'n' takes a number, not text"),
            ("linear", {"n": 1, "log": 5}, {}, "the reducer of the field 'log'"),
            ("linear", {"n": threading.Lock()}, {}, "field 'n' of the input cannot be saved"),
            ("linear", {"log": ["x" * 2**20]}, {}, "over the limit of 1 MiB"),
            ("linear", Command(resume=1), {}, "The input is a Command"),
            ("chat", {"messages": [{"role": "nobody"}]}, {}, "the reducer of the field 'messages'"),
            ("dataclass_state", {"tags": []}, {}, "'title' is required"),
            ("pydantic_state", {"lines": [{"sku": "mug", "qty": "many"}]}, {}, "lines.0.qty"),
            ("greet", {"n": 1}, {"context": {"usr": "ada"}}, "The context does not fit.*usr"),
            ("linear", {}, {"config": {"recursion_limit": 0}}, "'recursion_limit' cannot be 0"),
            ("linear", {}, {"config": {"callbacks": [1]}}, "with_config"),
            ("linear", {}, {"config": {"configurable": {"thread_id": "x"}}}, "thread_id differs"),
            ("linear", {}, {"config": {"configurable": {"checkpoint_id": "x"}}}, "belongs to LangGraph"),
            ("linear", {}, {"id": ""}, "not empty"),
            ("linear", {}, {"id": "a\x1b[2J"}, "control character"),
            ("linear", {}, {"id": "é" * 101}, "The limit is 200 bytes"),
        ]:
            with pytest.raises(perdure.Refused, match=told):
                await client.start(graph, input, **{"id": "door", **options})
            assert await client.list() == []
        assert (await (await client.start("linear", {"n": 1}, id="door")).result())["n"] == 4


async def test_status_and_lists_need_no_worker(harness, monkeypatch):
    graphs = {"asks": reference.interrupt_once, "ends": reference.linear}
    async with harness.serve(graphs) as client:
        for name in graphs:
            await (await client.start(name, {"n": 1}, id=f"{name} 你?%")).wait()
    for name, value in harness.environ.items():
        monkeypatch.setenv(name, value)
    async with await perdure.Client.connect() as client:
        await client.start("ends", {"n": 1}, id="queued")
        found = await client.list()
        assert [(each.id, each.state) for each in found] == [
            ("queued", "running"),
            ("ends 你?%", "completed"),
            ("asks 你?%", "waiting"),
        ]
        assert found[1].result == {"n": 4, "log": ["bump", "double"]}
        assert found[2].interrupts[0].value == {"n": 2}
        assert await client.list(state="waiting") == [await client.thread("asks 你?%").status()]
        assert await client.list(graph="ends", limit=1) == found[:1]
        with pytest.raises(perdure.Refused, match="The states are running, waiting"):
            await client.list(state="asleep")


async def test_a_terminated_workflow_shows_as_failed_and_can_be_retried(harness):
    async with harness.serve({"g": reference.interrupt_once}) as client:
        thread = await client.start("g", {"n": 1})
        [question] = (await thread.wait()).interrupts
        await (await client._backend.temporal()).get_workflow_handle(thread.id).terminate(reason="tidying up")
        with pytest.raises(perdure.Refused):
            await thread.answer(question.id, "yes")
        status = await thread.status()
        assert (status.state, status.reason) == (
            "failed",
            "Its workflow was terminated in Temporal: tidying up",
        )
        await thread.retry()
        assert (await thread.wait()).interrupts == [question]
        await thread.answer(question.id, "yes")
        assert (await thread.result())["log"] == ["bump", "approval: yes", "double"]


async def test_cancelling_stops_the_running_node(harness):
    started, stopped = asyncio.Event(), asyncio.Event()

    async def endless(state):
        if not started.is_set():
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

    async with harness.serve({"g": in_turn(say("first"), endless, say("last"))}) as client:
        thread = await client.start("g", {})
        await started.wait()
        await (await client._backend.temporal()).get_workflow_handle(thread.id).cancel()
        assert (await thread.wait()).state == "cancelled"
        assert stopped.is_set()
        await thread.retry()
        assert await thread.result() == {"log": ["first", "last"]}


async def test_starting_again_launches_a_thread_whose_client_died_half_way(perdure_harness):
    async with perdure_harness.serve({"g": reference.linear}) as client:
        request = validation.StartRequest("half", "g", {"n": 1}, None, None)
        await client._backend.database.write(
            lambda session: runs.register(session, request, perdure_harness.task_queue, 1, Stage.REGISTERED)
        )
        assert (await (await client.start("g", {"n": 1}, id="half")).result())["n"] == 4


async def test_factories_get_the_threads_config_and_runtime(perdure_harness):
    closed = []

    async def by_config(config: RunnableConfig):
        return in_turn(say(config["configurable"]["tenant"]))

    @asynccontextmanager
    async def by_runtime(runtime: ServerRuntime):
        yield in_turn(say(runtime.execution_runtime.context["tenant"]))
        closed.append(True)

    async with perdure_harness.serve({"config": by_config, "runtime": by_runtime}) as client:
        for graph in ("config", "runtime"):
            for tenant in ("acme", "globex"):
                given = {"tenant": tenant}
                thread = await client.start(graph, {}, context=given, config={"configurable": given})
                assert await thread.result() == {"log": [tenant]}
    assert closed


@pytest.mark.parametrize(
    ("graph", "told"),
    [
        (5, "is a int"),
        (lambda llm: None, "needs the argument 'llm'"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
    ],
)
async def test_what_is_no_graph_is_refused(perdure_harness, graph, told):
    with pytest.raises(perdure.Refused, match=told):
        async with perdure_harness.serve({"g": graph}):
            pass
