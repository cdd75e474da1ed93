"""Later runs: on a thread that has ended, and on one that is busy."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt
from pydantic import BaseModel, Field

import perdure
from tests.support.bank import Bank
from tests.support.chat import Chat, Gate, says, texts
from tests.support.graphs import Deltas, asked, in_state, in_turn, node, signal, until


def remembering():
    @entrypoint()
    def total(given, *, previous=None):
        return (previous or 0) + given["log"][0]

    counter = node(lambda state: {"log": [len(state["log"])]})
    return {
        "plain": lambda saver: counter.compile(saver),
        "deltas": lambda saver: in_turn(("n", lambda s: {"log": [len(s["log"])]}), schema=Deltas).compile(
            saver
        ),
        "subgraph with a memory": lambda saver: node(counter.compile(checkpointer=True)).compile(saver),
        "entrypoint": lambda saver: total.copy({"checkpointer": saver}),
    }


@pytest.mark.parametrize("name", remembering())
async def test_runs_give_what_plain_langgraph_gives(harness, name):
    plain, config = remembering()[name](InMemorySaver()), {"configurable": {"thread_id": "t"}}
    async with harness.serve({"g": remembering()[name](None)}) as client:
        thread = await client.start("g", {"log": [1]})
        for turn in (1, 2, 3):
            assert turn == 1 or await thread.send({"log": [turn]}) == turn
            assert await thread.result() == await plain.ainvoke({"log": [turn]}, config)


async def test_a_request_id_makes_one_run_however_it_is_repeated(harness):
    bank = Bank()
    async with harness.serve({"g": node(lambda _: {"log": [bank.pay("ada")]})}) as client:
        await (thread := await client.start("g", {})).result()
        assert set(await asyncio.gather(*(thread.send({"value": 1}, request_id="r1") for _ in range(6)))) == {
            2
        }
        await thread.result()
        assert await thread.send({"value": 1}, request_id="r1") == 2
        with pytest.raises(perdure.Refused, match="Conflict"):
            await thread.send({"value": 2}, request_id="r1")
        with pytest.raises(perdure.Refused, match="no field 'vlaue'"):
            await thread.send({"vlaue": 2})
        assert (await thread.wait()).turn == 2
    assert len(set(bank.keys)) == len(bank.paid) == 2


async def test_a_busy_thread_rejects_or_queues_and_the_queue_survives_a_restart(harness):
    agent = create_agent(Chat(gate=(gate := Gate())), [])
    async with harness.serve({"g": agent}) as client:
        thread = await client.start("g", says("one"))
        with pytest.raises(perdure.Refused, match="busy"):
            await thread.send(says("two"), request_id="r2")
        await thread.send(says("two"), request_id="r2", if_busy="enqueue")
        await signal(client, thread.id, "send", {"input": says("three"), "if_busy": "enqueue"})

        async def both_are_queued():
            return (await thread.status()).queued_turns == 2

        await until(both_are_queued)
    gate.is_open = True
    async with harness.serve({"g": agent}) as client:
        said = texts(await client.thread(thread.id).result())
    assert said == ["one", "heard one", "two", "heard one, two", "three", "heard one, two, three"]


def with_a_tool_node(tools):
    model = Chat()
    graph = StateGraph(MessagesState).add_node("tools", ToolNode(tools))
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    return (
        graph.add_edge(START, "model")
        .add_edge("tools", "model")
        .add_conditional_edges("model", tools_condition)
    )


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
@pytest.mark.parametrize(
    "build", [with_a_tool_node, lambda tools: create_agent(Chat(), tools)], ids=["one task", "a task each"]
)
async def test_stopping_with_one_tool_done_and_one_running_keeps_the_first_and_closes_the_second(
    harness, build, how
):
    gate, bank, finished = Gate(), Bank(), []

    @tool(description="Slow.")
    async def slow():
        await bank.apay("ada")
        await gate()

    @tool(description="Quick.")
    async def quick():
        finished.append(1)
        return "quick done"

    async with harness.serve({"g": build([quick, slow])}) as client:
        thread = await client.start("g", says("use quick slow"))
        await until(lambda: gate.arrivals and finished)
        if how == "cancel":
            await thread.cancel()
            await thread.wait()
        await thread.send(says("never mind"), if_busy="interrupt")
        said = texts(await thread.result())
    closed = 'This call was stopped before it returned. pay was done, and returned "paid ada #1".'
    assert said[2:] == ["quick done", closed, "never mind", "heard use quick slow, never mind"]
    assert (finished, bank.paid) == ([1], ["ada"])


async def test_a_message_in_place_of_an_answer_approves_nothing(perdure_harness):
    bank = Bank(approval=True)
    agent = create_agent(Chat(), [tool("pay", description="Pay.")(lambda: bank.pay("ada"))])
    async with perdure_harness.serve({"g": agent}) as client:
        thread, question = await asked(client, says("use pay"))
        await thread.send(says("approve"), if_busy="interrupt")
        assert "pay was not done" in texts(await thread.result())[2]
        with pytest.raises(perdure.Refused, match="no open interrupt"):
            await thread.approve(question.id, by="bo")
    assert bank.paid == []


async def test_a_run_that_is_interrupted_before_it_begins_still_has_its_input_kept(perdure_harness):
    agent = create_agent(Chat(), [])
    async with perdure_harness.serve({"g": agent}):
        pass
    async with perdure_harness.serve({}) as client:
        thread = await client.start("g", says("one"))
        await thread.send(says("two"), if_busy="interrupt")
    async with perdure_harness.serve({"g": agent}) as client:
        assert texts(await client.thread(thread.id).result()) == ["one", "two", "heard one, two"]


async def test_the_queue_waits_for_a_failed_run_and_is_dropped_by_a_cancel(perdure_harness):
    errors = [ValueError("bug")]

    def work(state):
        answer = interrupt(state["value"])
        if errors:
            raise errors.pop()
        return {"log": [answer]}

    async with perdure_harness.serve({"g": in_turn(work)}) as client:
        thread, question = await asked(client, {"value": 1})
        for turn in (2, 3):
            await thread.send({"value": turn}, if_busy="enqueue")
        await thread.answer(question.id, "a")
        assert (await in_state(thread, "failed")).queued_turns == 2
        await thread.retry()
        assert [each.value for each in (await thread.wait()).interrupts] == [2]
        await thread.cancel()
        assert (await thread.wait()).queued_turns == 0
        assert await thread.send({"value": 4}) == 4
        [question] = (await thread.wait()).interrupts
        await thread.answer(question.id, "d")
        assert await thread.result() == {"value": 4, "log": ["a", "d"]}


@pytest.mark.parametrize("policy", ["enqueue", "interrupt"])
@pytest.mark.more
async def test_runs_that_race_with_the_end_of_others_each_arrive_once_and_in_order(harness, policy):
    async with harness.serve({"g": node(lambda _: {})}) as client:
        thread = await client.start("g", {"log": ["first"]})

        async def sender(name):
            return {
                await thread.send({"log": [f"{name}{n}"]}, if_busy=policy): f"{name}{n}" for n in range(4)
            }

        sent = {
            turn: text for each in await asyncio.gather(*map(sender, "abc")) for turn, text in each.items()
        }
        assert (await thread.result())["log"] == ["first", *(sent[turn] for turn in range(2, 14))]
        assert (await thread.replay()).divergence is None


async def test_a_run_that_does_not_fit_fails_alone_and_leaves_the_state_whole(perdure_harness):
    class Order(BaseModel):
        customer: str
        count: int = Field(ge=0)

    graph = in_turn(("double", lambda state: {"count": state.count * 2}), schema=Order)
    async with perdure_harness.serve({"g": graph}) as client:
        await (thread := await client.start("g", {"customer": "ada", "count": 1})).result()
        await thread.send({"count": -1})
        assert "count: Input should be greater" in (await thread.wait()).reason
        await thread.send({"count": 5})
        assert await thread.result() == {"customer": "ada", "count": 10}
