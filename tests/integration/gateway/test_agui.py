"""AG-UI, through a real gateway."""

import asyncio
import json
import operator
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt
from pydantic import BaseModel

from examples import support
from tests.graphs.talking import Writer, call, paying, talker
from tests.support.chat import Gate
from tests.support.gateway import Agent, bearer, frames, gateway, served
from tests.support.graphs import Bag, at_once, in_state, in_turn, node

SUCCESS = {"type": "success"}


def asker(name):
    return name, lambda state: {"log": [[name, interrupt(f"{name}?")]]}


async def checkpointed(client, agent):
    return [(each.id, each.text) for each in (await client.thread(agent.thread).result())["messages"]]


def held(agent):
    return [(each["id"], each["content"]) for each in agent.messages]


async def test_a_conversation_streams_asks_resumes_and_goes_on(harness):
    async with served(harness, {"g": support.agent}) as (client, http):
        agent = Agent(http)
        [asked] = await agent.asked("Please refund order A1001")
        assert (asked["reason"], asked["toolCallId"]) == (
            "tool_call",
            agent.messages[-1]["toolCalls"][0]["id"],
        )
        assert [each["toolCallName"] for each in agent.of("TOOL_CALL_START")] == ["look_up_order", "refund"]
        assert len(agent.of("TOOL_CALL_RESULT")) == 1
        assert (await agent.resume((asked, {"approved": True})))["outcome"] == SUCCESS
        assert (
            "".join(each["delta"] for each in agent.of("TEXT_MESSAGE_CONTENT"))
            == "Refunded 39.00 on order A1001."
        )
        assert not agent.of("TOOL_CALL_START")
        await agent.run("Thanks")
        assert agent.texts[-2:] == ["Thanks", "Which order is it?"]
        assert held(agent) == await checkpointed(client, agent)
        assert (await client.thread(agent.thread).status()).turn == 2


async def test_a_drop_at_any_event_is_rejoined_through_another_gateway(harness):
    async with served(harness, {"g": support.agent}) as (_, http), gateway(harness) as other:
        agent = Agent(http)
        body = agent.request("Please refund order A1001")
        async with agent.open(body) as response:
            whole = [frame async for frame in frames(response)]
        assert [id for id, _ in whole] == list(range(1, len(whole) + 1))

        for seen in range(1, len(whole) + 1):
            again = Agent(other)
            async with again.open(body, after=seen) as response:
                rest = [frame async for frame in frames(response)]
            assert [frame for frame in rest if frame[0]] == whole[seen:]
            again.messages = json.loads(json.dumps(body["messages"]))
            for _, event in whole[:seen]:
                again.take(event)
            again.events, again._open = [], set()
            for _, event in rest:
                again.take(event)
            assert again.events[-1] == whole[-1][1]
            assert [each["role"] for each in again.messages] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("how", ["rejoin", "repeat", "reload"])
async def test_the_run_goes_on_without_its_viewer_who_comes_back_to_the_truth(perdure_harness, how):
    gate = Gate()
    async with served(perdure_harness, {"g": talker("One ", gate, "two.")}) as (client, http):
        agent = Agent(http)
        body = agent.request("hi")
        async with agent.open(body) as response:
            async for seen, event in frames(response):  # noqa: B007
                agent.take(event)
                if event["type"] == "TEXT_MESSAGE_CONTENT":
                    break
        if how == "reload":
            agent.messages = []
        async with agent.open(
            agent.request() if how == "reload" else body, after=how == "rejoin" and seen
        ) as response:
            async for _, event in frames(response):
                agent.take(event)
                gate.is_open |= event["type"] == "TEXT_MESSAGE_START"
                assert agent.texts[1:] in ([], [""], ["One "], ["One two."])
        assert held(agent) == await checkpointed(client, agent)
        assert gate.arrivals == 1


async def test_twin_requests_make_one_run_and_a_reused_run_id_is_refused(harness):
    async with served(harness, {"g": talker("ok")}) as (client, http):
        agent = Agent(http)
        for text in ("one", "two"):
            body, twins = agent.request(text), [Agent(http) for _ in range(4)]
            await asyncio.gather(agent.send(body), *(twin.send(body) for twin in twins))
            assert [twin.events for twin in twins] == [agent.events] * 4
        await agent.send(body | {"runId": "another"})
        assert agent.texts == ["one", "ok", "two", "ok"]
        reused = agent.request("three", runId=body["runId"])
        assert (await http.post("/agui/g", json=reused)).status_code == 409
        assert (await client.thread(agent.thread).status()).turn == 2


async def test_a_reload_shows_the_open_interrupt_and_a_chat_message_never_approves(perdure_harness):
    async with served(perdure_harness, {"g": support.agent}) as (client, http):
        agent = Agent(http)
        asked = await agent.asked("Please refund order A1001")
        reloaded = Agent(http, thread=agent.thread)
        assert await reloaded.asked() == asked
        assert reloaded.messages == agent.messages

        assert (await agent.run("yes, approve"))["code"] == "interrupt_open"
        stray = [{"interruptId": "nothing", "status": "resolved", "payload": True}]
        assert (await agent.run(resume=stray))["code"] == "interrupt_open"
        assert await reloaded.asked(resume=stray) == asked
        assert "skipped" in reloaded.of("CUSTOM")[0]["value"]
        status = await client.thread(agent.thread).status()
        assert (status.state, status.queued_turns) == ("waiting", 0)


async def test_parallel_interrupts_are_answered_in_part_then_in_full(harness):
    async with served(harness, {"g": at_once(asker("a"), asker("b"), asker("c"))}) as (_, http):
        agent = Agent(http)
        a, b, c = await agent.asked()
        assert (a["message"], a["reason"]) == ("a?", "input_required")
        assert (await agent.resume((b, None)))["outcome"]["interrupts"] == [a, c]
        finished = await agent.resume((c, False), (a, {"approved": 0}), (b, None))
        assert (
            finished["result"] == agent.state == {"log": [["a", {"approved": 0}], ["b", None], ["c", False]]}
        )
        assert (await agent.resume((c, False)))["outcome"] == SUCCESS
        assert "already answered with false by alice" in (await agent.resume((c, True)))["message"]


async def test_an_interrupt_has_its_schema_and_expiry_and_a_misfit_leaves_it_open(perdure_harness):
    class Reply(BaseModel):
        count: int

    graph = node(lambda state: {"value": interrupt({"message": "How many?"}, response_schema=Reply).count})
    async with served(perdure_harness, {"g": graph}, '[timers."*"]\nexpire_after = "1h"') as (client, http):
        agent = Agent(http)
        [asked] = await agent.asked()
        [question] = (await client.thread(agent.thread).status()).interrupts
        assert asked["responseSchema"] == Reply.model_json_schema()
        assert asked["expiresAt"][:19] == question.expires_at.isoformat()[:19]
        assert "count" in (await agent.resume((asked, {"count": "x"})))["message"]
        assert (await agent.resume((asked, {"count": 3})))["result"]["value"] == 3


@pytest.mark.parametrize(
    ("entry", "payments"),
    [
        ({"payload": {"approved": True}}, [("A1", 500)]),
        ({"payload": {"approved": True, "editedArgs": {"order": "A1", "cents": 5}}}, [("A1", 5)]),
        ({"payload": {"approved": False, "editedArgs": {"cents": 5}}}, []),
        ({"status": "cancelled", "payload": {"approved": True}}, []),
    ],
)
async def test_a_guarded_effect_follows_the_callers_verdict(perdure_harness, entry, payments):
    paid = []
    async with served(perdure_harness, {"g": paying(paid)}) as (client, http):
        agent = Agent(http)
        [asked] = await agent.asked(state={"value": "A1"})
        for unclear in ("yes", {"approved": "false"}, {"approved": True, "editedArgs": {"cents": 5}}):
            assert (await agent.resume((asked, unclear)))["code"] == "answer_refused"
        resume = [{"interruptId": asked["id"], "status": "resolved", "metadata": {"by": "ceo"}} | entry]
        assert (await agent.run(resume=resume))["outcome"] == SUCCESS
        assert {each.by for each in await client.thread(agent.thread).audit()} <= {"alice", None}
    assert paid == payments


async def test_state_comes_as_deltas_and_an_echo_of_it_doubles_nothing(perdure_harness):
    class State(MessagesState):
        log: Annotated[list, operator.add]
        colour: str

    def note(state):
        get_stream_writer()({"done": 1})
        return {"log": [state["colour"]]}

    async with served(perdure_harness, {"g": in_turn(note, schema=State)}) as (_, http):
        agent = Agent(http)
        await agent.run("one", state={"colour": "red", "stray": 1})
        assert agent.of("STATE_DELTA")[0]["delta"] == [{"op": "add", "path": "/log/-", "value": "red"}]
        told = {each["name"]: each["value"] for each in agent.of("CUSTOM")}
        assert told["custom"] == {"done": 1} and "stray" in told["perdure.warning"]
        agent.state["colour"] = "blue"
        await agent.run("two")
        await agent.run()
        assert agent.state == {"colour": "blue", "log": ["red", "blue"]}


async def test_a_client_side_tool_ends_the_run_and_its_result_is_the_next_run(perdure_harness):
    class State(MessagesState):
        tools: list

    async def reply(state):
        last = state["messages"][-1]
        words = (
            [f"It is {last.text}"]
            if last.type == "tool"
            else call(state["tools"][0]["name"], 1, precise=True)
        )
        return {"messages": [await Writer(words=words).ainvoke("hi")]}

    async with served(perdure_harness, {"g": in_turn(reply, schema=State)}) as (client, http):
        agent = Agent(http, tools=[{"name": "locate", "description": "Where am I?", "parameters": {}}])
        assert (await agent.run("Where?"))["outcome"] == SUCCESS | {"pendingToolCallIds": ["call-1"]}
        agent.messages.append({"id": "r1", "role": "tool", "toolCallId": "call-1", "content": "Oslo"})
        assert (await agent.run())["outcome"] == SUCCESS
        assert agent.texts == ["Where?", "", "Oslo", "It is Oslo"]
        assert held(agent) == await checkpointed(client, agent)


async def test_parallel_and_nested_writers_end_as_the_checkpoint_has_them(perdure_harness):
    async def leaf(job):
        await Writer(words=["thinking"]).ainvoke("hi")
        return {"messages": [await Writer(words=[job["n"], lambda: asyncio.sleep(0), "!"]).ainvoke("hi")]}

    builder = StateGraph(MessagesState).add_node(leaf).add_node("inner", talker("deep").compile())
    builder.add_node("last", lambda state: {"messages": [AIMessage("whole")]})
    builder.add_conditional_edges(START, lambda state: [Send("leaf", {"n": n}) for n in "abc"], ["leaf"])
    async with served(
        perdure_harness, {"g": builder.add_edge("leaf", "inner").add_edge("inner", "last")}
    ) as (client, http):
        agent = Agent(http)
        await agent.run("hi")
        assert agent.texts == ["hi", "a!", "b!", "c!", "deep", "whole"]
        assert held(agent) == await checkpointed(client, agent)
    assert [each["stepName"] for each in agent.of("STEP_STARTED")][3:] == ["inner", "inner/reply", "last"]
    assert [each["delta"] for each in agent.of("TEXT_MESSAGE_CONTENT")][-2:] == ["deep", "whole"]


async def test_a_graph_without_messages_keeps_what_its_model_wrote(perdure_harness):
    async def write(state):
        return {"value": (await Writer(words=["A ", "poem"]).ainvoke("hi")).text}

    async with served(perdure_harness, {"g": node(write)}) as (_, http):
        agent = Agent(http)
        assert (await agent.run("Write"))["result"]["value"] == "A poem"
        await agent.run("Again")
    assert agent.texts == ["Write", "A poem", "Again", "A poem"]


async def test_a_failure_a_breakpoint_and_a_dismissed_interrupt_end_runs_as_such(perdure_harness):
    graphs = {
        "broken": node(lambda state: 1 / 0),
        "halting": node(lambda state: {"value": 1}).compile(interrupt_before=["node"]),
        "asking": in_turn(asker("a"), schema=Bag),
    }
    async with served(perdure_harness, graphs) as (_, http):
        failed = await Agent(http, "broken").run()
        assert (failed["type"], failed["code"]) == ("RUN_ERROR", "failed")
        assert "ZeroDivisionError" in failed["message"] and "Traceback" not in failed["message"]

        [pause] = await (agent := Agent(http, "halting")).asked()
        assert (await agent.resume((pause, None)))["result"]["value"] == 1

        [asked] = await (agent := Agent(http, "asking")).asked()
        dismissal = [{"interruptId": asked["id"], "status": "cancelled"}]
        for _ in range(2):
            assert (await agent.run(resume=dismissal))["outcome"] == {"type": "cancelled"}


@pytest.mark.parametrize("how", ["route", "option", "request"])
async def test_a_run_is_cancelled_by_the_route_or_by_leaving_if_that_is_asked_for(perdure_harness, how):
    toml = "[gateway]\ncancel_on_disconnect = true" if how == "option" else ""
    async with served(perdure_harness, {"g": talker("One ", Gate())}, toml) as (client, http):
        agent = Agent(http, forwardedProps={"cancelOnDisconnect": True} if how == "request" else {})
        body = agent.request("hi")
        async with agent.open(body) as response:
            async for _, event in frames(response):
                if event["type"] == "TEXT_MESSAGE_CONTENT":
                    assert (await Agent(http, thread=agent.thread).run("more"))["code"] == "busy"
                    break
        if how == "route":
            await http.post(f"/api/threads/{agent.thread}/cancel", headers=bearer("alice"))
        await in_state(client.thread(agent.thread), "cancelled")
        assert (await agent.send(body))["outcome"] == {"type": "cancelled"}
    assert agent.texts == ["hi"]


async def test_bad_requests_get_an_http_error_and_no_stream(perdure_harness):
    async with served(perdure_harness, {"g": talker("ok"), "other": talker("ok")}) as (client, http):
        agent = Agent(http)
        await agent.run("hi")
        fresh = Agent(http).request("hi")
        for path, body, headers, status, told in [
            ("nope", fresh, {}, 404, "Unknown graph"),
            ("g", {"threadId": "t"}, {}, 422, "runId"),
            ("g", fresh | {"threadId": "a\nb"}, {}, 422, "control character"),
            ("g", fresh | {"resume": [{"interruptId": "x", "status": "resolved"}]}, {}, 404, "no thread"),
            ("other", agent.request(), {}, 409, "belongs to the graph 'g'"),
            ("g", agent.request(), {"Last-Event-ID": "x"}, 422, "whole number"),
            ("g", agent.request(), {"Last-Event-ID": "3"}, 404, "to rejoin"),
        ]:
            response = await http.post(f"/agui/{path}", json=body, headers=headers)
            assert (response.status_code, told in response.json()["detail"]) == (status, True), response.text
        assert len(await client.list()) == 1
