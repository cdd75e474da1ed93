"""One answer wins, it reaches the interrupt it names and no other, and its sender is told."""

import asyncio
from collections import Counter

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.types import interrupt
from pydantic import BaseModel, field_validator

import perdure
from tests.graphs import reference
from tests.graphs.traps import say
from tests.support.graphs import at_once, in_turn, recorded_answers


def ask(state):
    return {"value": interrupt("ok?")}


async def asked(client, graph="g", input=None):
    thread = await client.start(graph, input or {})
    return thread, *(await thread.wait()).interrupts


async def test_of_twenty_answers_at_once_one_wins(harness):
    async with harness.serve({"g": in_turn(ask)}) as client:
        thread, question = await asked(client)
        values = ["yes", "no"] * 10
        sent = [thread.answer(question.id, value, by=f"{value}-{n}") for n, value in enumerate(values)]
        outcomes = await asyncio.gather(*sent, return_exceptions=True)
        winner = (await thread.result())["value"]
        recorded = await recorded_answers(client)
        [sender] = [row["sender"] for row in recorded if row["verdict"] == "accepted"]
        assert Counter(row["verdict"] for row in recorded) == {"accepted": 1, "repeated": 9, "refused": 10}
        for value, outcome in zip(values, outcomes, strict=True):
            told = f'That question was already answered with "{winner}" by {sender}.'
            assert outcome is None if value == winner else outcome.reason == told
        await thread.answer(question.id, winner)  # after the end, too


async def test_an_answer_delivered_again_leaves_the_next_interrupt_open(harness):
    async with harness.serve({"g": reference.interrupt_twice}) as client:
        thread, first = await asked(client)
        await thread.answer(first.id, "Ada")
        [second] = (await thread.wait()).interrupts
        await thread.answer(first.id, "Ada")
        workflow = (await client._backend.temporal()).get_workflow_handle(thread.id)
        await workflow.signal("answer", {"interrupt_id": first.id, "value": "Ada"})
        assert (await thread.wait()).interrupts == [second]
        await thread.answer(second.id, "Leeds")
        assert (await thread.result())["log"][0] == "Ada from Leeds"


async def test_an_early_or_unknown_answer_is_refused_recorded_and_never_kept(harness):
    go = asyncio.Event()
    future_id = asyncio.get_running_loop().create_future()

    async def slow(state):
        try:
            return ask(state)
        except Exception as stop:
            if not future_id.done():
                future_id.set_result(stop.args[0][0].id)
            await go.wait()
            raise

    async with harness.serve({"g": in_turn(slow)}) as client:
        thread = await client.start("g", {})
        with pytest.raises(perdure.Refused, match="is running and asks nothing"):
            await thread.answer(await future_id, "early")
        go.set()
        [question] = (await thread.wait()).interrupts
        assert question.id == await future_id
        with pytest.raises(perdure.Refused, match=f"Open interrupts: {question.id}"):
            await thread.answer("made-up\x00", "lost")
        assert [row["verdict"] for row in await recorded_answers(client)] == ["refused"] * 2
        await thread.answer(question.id, "timely")
        assert (await thread.result())["value"] == "timely"


async def test_malformed_signals_are_recorded_and_the_thread_stays_healthy(harness):
    async with harness.serve({"g": in_turn(ask)}) as client:
        thread, question = await asked(client)
        workflow = (await client._backend.temporal()).get_workflow_handle(thread.id)
        good = {"interrupt_id": question.id, "value": "\ud800", "by": "ops\x00"}
        malformed = [
            [],
            ["yes"],
            [None],
            [[1]],
            [b"\xff"],
            [{}],
            [good, good],
            [{"interrupt_id": question.id}],
        ]
        malformed += [[{**good, **flaw}] for flaw in ({"interrupt_id": 5}, {"by": 5}, {"valeu": 1})]
        malformed += [[{"answer_id": "unknown"}]]
        for arguments in malformed:
            await workflow.signal("answer", args=arguments)
        await workflow.signal("resume")
        await workflow.signal("answer", good)
        await workflow.result()
        assert (await thread.result())["value"] == "\ud800"
        verdicts = [row["verdict"] for row in await recorded_answers(client)]
        assert verdicts == ["refused"] * (len(malformed) + 1) + ["accepted"]


async def test_the_node_gets_exactly_the_value_sent(harness):
    values = [None, False, 0, 0.0, "", [], {}, {"a": 1}, {"0" * 32: "like an id"}, (1,), b"\x00", [None]]
    graph = in_turn(("ask", lambda _: {"log": [interrupt(n) for n in range(len(values))]}))
    async with harness.serve({"g": graph}) as client:
        thread = await client.start("g", {})
        for value in values:
            await thread.answer((await thread.wait()).interrupts[0].id, value)
        assert repr((await thread.result())["log"]) == repr(values)


async def test_parallel_tool_calls_get_their_own_answers_across_a_restart(harness):
    paid = []

    @tool
    def pay(who: str) -> str:
        """Pay someone."""
        if interrupt(who) == "approve":
            paid.append(who)
        return who

    calls = [{"name": "pay", "args": {"who": who}, "id": who} for who in "abc"]
    graphs = {"g": create_agent(reference.ScriptedModel(calls=calls), [pay])}
    async with harness.serve(graphs) as client:
        thread, a, b, c = await asked(client, input={"messages": "pay"})
        await thread.answer(c.id, "approve")
        assert (await thread.wait()).interrupts == [a, b]
        assert paid == ["c"]
    async with harness.serve(graphs) as client:
        thread = client.thread(thread.id)
        assert (await thread.status()).interrupts == [a, b]
        await thread.answer(a.id, "deny")
        await thread.answer(b.id, "approve")
        await thread.result()
    assert paid == ["c", "b"]


async def test_an_interrupt_can_be_answered_while_a_sibling_still_runs(perdure_harness):
    answered = asyncio.Event()

    async def asks(state):
        value = interrupt("ok?")
        answered.set()
        return {"value": value}

    async def waits(state):
        await answered.wait()

    async with perdure_harness.serve({"g": at_once(asks, waits)}) as client:
        thread = await client.start("g", {})
        while not (status := await thread.status()).interrupts:
            pass
        assert status.state == "running"
        await thread.answer(status.interrupts[0].id, "yes")
        assert (await thread.result())["value"] == "yes"


class Refund(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def whole_euros(cls, cents):
        if cents % 100:
            raise ValueError("whole euros only")
        return cents


@pytest.mark.parametrize("nested", [False, True])
async def test_an_answer_that_misfits_the_schema_is_refused_with_the_field(harness, nested):
    graph = in_turn(
        ("ask", lambda _: {"log": [interrupt("who?"), interrupt("sum?", response_schema=Refund)]})
    )
    async with harness.serve({"g": in_turn(("inner", graph.compile())) if nested else graph}) as client:
        thread, first = await asked(client)
        await thread.answer(first.id, "Ada")
        [question] = (await thread.wait()).interrupts
        assert question.response_schema == Refund.model_json_schema()
        for misfit, told in [
            ({}, "'cents' is a required"),
            ({"cents": "x"}, "cents: 'x'"),
            ({"cents": 5}, "cents: .*euros"),
        ]:
            with pytest.raises(perdure.Refused, match=told):
                await thread.answer(question.id, misfit)
            assert (await thread.wait()).interrupts == [question]
        await thread.answer(question.id, {"cents": 500})
        assert (await thread.result())["log"] == ["Ada", Refund(cents=500)]


async def test_a_schema_given_as_a_dict_binds_too(perdure_harness):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
    async with perdure_harness.serve(
        {"g": in_turn(("ask", lambda _: interrupt(1, response_schema=schema)))}
    ) as client:
        thread, question = await asked(client)
        with pytest.raises(perdure.Refused, match="ok: 1 is not of type 'boolean'"):
            await thread.answer(question.id, {"ok": 1})


async def test_a_nested_task_that_finished_before_the_interrupt_runs_once(harness):
    calls = Counter()

    @task
    def fetch():
        calls["task"] += 1

    def research(state):
        calls["node"] += 1

    inner = in_turn(research, ("ask", lambda state: fetch().result() or ask(state)))
    graphs = {"g": in_turn(("inner", inner.compile()))}
    async with harness.serve(graphs) as client:
        thread, question = await asked(client)
    async with harness.serve(graphs) as client:
        await client.thread(thread.id).answer(question.id, "yes")
        assert (await client.thread(thread.id).result())["value"] == "yes"
    assert calls == {"task": 1, "node": 1}


async def test_an_answer_gets_its_verdict_with_no_worker_up(harness, monkeypatch):
    async with harness.serve({"g": in_turn(ask)}) as client:
        thread, question = await asked(client)
    for name, value in harness.environ.items():
        monkeypatch.setenv(name, value)
    async with await perdure.Client.connect() as client:
        await client.thread(thread.id).answer(question.id, "yes", by="ops")
        with pytest.raises(perdure.Refused, match='"yes" by ops'):
            await client.thread(thread.id).answer(question.id, "no")
        status = await client.thread(thread.id).status()
        assert (status.state, status.interrupts) == ("running", [])
        async with harness.serve({"g": in_turn(ask)}):
            assert (await client.thread(thread.id).result())["value"] == "yes"


async def test_a_breakpoint_is_lifted_by_resume_alone(harness):
    graph = in_turn(say("first"), ask).compile(interrupt_before=["first"])
    async with harness.serve({"g": graph}) as client:
        thread = await client.start("g", {})
        status = await thread.wait()
        assert (status.state, status.reason, status.interrupts) == (
            "paused",
            "At a breakpoint before first.",
            [],
        )
        with pytest.raises(perdure.Refused, match="no result yet: it is paused"):
            await thread.result()
        await thread.resume()
        assert (await thread.wait()).state == "waiting"
        with pytest.raises(perdure.Refused, match="is waiting, not paused"):
            await thread.resume()
