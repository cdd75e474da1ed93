"""Pausing a running thread, editing it, and going on from where it stood."""

import threading
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import MessagesState
from langgraph.types import interrupt
from pydantic import BaseModel, Field

import perdure
from tests.graphs.counting import counting
from tests.support.bank import Bank
from tests.support.chat import Chat, Gate, says, texts
from tests.support.graphs import Deltas, asked, at_once, in_state, in_turn, node, signal, until


@pytest.mark.parametrize("nested", [False, True], ids=["top", "subgraph"])
async def test_a_pause_cuts_a_model_call_short_and_the_agent_goes_on_with_a_new_instruction(harness, nested):
    agent = create_agent(Chat(gate=(gate := Gate())), [])
    async with harness.serve(
        {"g": in_turn(("agent", agent), schema=MessagesState) if nested else agent}
    ) as client:
        thread = await client.start("g", says("one"))
        await until(lambda: gate.arrivals)
        await thread.pause(by="bo", reason="wrong way")
        status = await thread.wait()
        assert (status.state, status.reason, status.stopping) == ("paused", "Paused by bo: wrong way.", None)
        await thread.update(message="two")
        await thread.update(says("three"))
        assert (await thread.status()).state == "paused"
        gate.is_open = True
        await thread.resume()
        assert texts(await thread.result()) == ["one", "two", "three", "heard one, two, three"]


@pytest.mark.parametrize("nested", [False, True], ids=["top", "subgraph"])
async def test_an_instruction_waits_for_the_replies_of_open_tool_calls(perdure_harness, nested):
    gate, quick = Gate(), []

    @tool(description="Slow.")
    async def slow():
        return await gate() or "slow done"

    agent = create_agent(
        Chat(), [slow, tool("quick", description="Quick.")(lambda: quick.append(1) or "quick done")]
    )
    graph = in_turn(("agent", agent), schema=MessagesState) if nested else agent
    async with perdure_harness.serve({"g": graph}) as client:
        thread = await client.start("g", says("use quick slow"))
        await until(lambda: gate.arrivals and quick)
        await thread.pause()
        await thread.wait()
        await thread.update(message="be brief")
        gate.is_open = True
        await thread.resume()
        said = texts(await thread.result())
    assert sorted(said[1:-1]) == ["", "be brief", "quick done", "slow done"]
    assert said[-1] == "heard use quick slow, be brief"


async def test_finished_branches_and_effects_are_not_repeated_after_a_pause_and_an_edit(harness):
    bank, gate, ran = Bank(), Gate(), []

    async def paying(state):
        receipt = await bank.apay("ada")
        await gate()
        return {"log": [receipt, state["value"]]}

    graph = at_once(("a", lambda _: ran.append(1) or {"log": ["a"]}), paying)
    async with harness.serve({"g": graph}) as client:
        thread = await client.start("g", {"value": 1})
        await until(lambda: gate.arrivals and ran)
        await signal(client, thread.id, "pause")
        await in_state(thread, "paused")
        await signal(client, thread.id, "update", {"values": {"value": 2, "log": ["edit"]}})
    gate.is_open = True
    async with harness.serve({"g": graph}) as client:
        await signal(client, thread.id, "resume")
        status = await in_state(client.thread(thread.id), "completed")
    assert (status.result["log"], bank.paid, ran) == (["edit", "a", "paid ada #1", 2], ["ada"], [1])


async def test_a_pause_lets_an_effect_under_way_finish_and_starts_no_other(perdure_harness):
    gate, sent = Gate(), []

    @perdure.effect
    async def send(n):
        sent.append(n)
        await gate()

    async def both(state):
        await send(1)
        await send(2)

    async with perdure_harness.serve({"g": in_turn(both)}) as client:
        thread = await client.start("g", {})
        await until(lambda: gate.arrivals)
        await thread.pause()
        status = await thread.status()
        assert (status.state, status.stopping) == ("running", "pause")
        gate.is_open = True
        assert (await thread.wait()).state == "paused"
        assert [each.state for each in await thread.effects()] == ["done"]
        await thread.resume()
        await thread.result()
    assert sent == [1, 2]


async def test_a_sync_nodes_thread_outlives_a_pause_but_can_do_nothing(perdure_harness):
    bank, model, entered, release, ended = Bank(), Chat(), [], threading.Event(), []

    def stubborn(state):
        entered.append(1)
        release.wait()
        for act in (lambda: bank.pay("ada"), lambda: model.invoke("hi")):
            try:
                act()
            except BaseException as error:
                ended.append(error)
        return {"log": ["kept"]}

    async with perdure_harness.serve({"g": in_turn(stubborn)}) as client:
        thread = await client.start("g", {})
        await until(lambda: entered)
        await thread.pause()
        assert (await thread.wait()).state == "paused"
        release.set()
        await until(lambda: len(ended) == 2)
        assert (bank.paid, model.calls) == ([], 0)


async def test_an_answer_given_during_a_pause_waits_for_the_resume(perdure_harness):
    async with perdure_harness.serve({"g": node(lambda _: {"log": [interrupt(1)]})}) as client:
        thread, question = await asked(client)
        await thread.pause()
        await thread.answer(question.id, "yes")
        assert (await thread.wait()).state == "paused"
        await thread.resume()
        assert await thread.result() == {"log": ["yes"]}


@pytest.mark.parametrize("granted_first", [True, False])
async def test_an_edit_that_changes_the_action_voids_its_grant(harness, granted_first):
    bank = Bank(approval=True)
    async with harness.serve({"g": node(lambda state: {"log": [bank.pay("ada", state["value"])]})}) as client:
        thread, first = await asked(client, {"value": 5})
        await thread.update({"log": ["a note"]})
        assert [each.id for each in (await thread.wait()).interrupts] == [first.id]
        if granted_first:
            await thread.pause()
            await thread.approve(first.id, by="bo")
        await thread.update({"value": 5000})
        if granted_first:
            await thread.resume()
        [second] = (await thread.wait()).interrupts
        assert (second.value["arguments"]["cents"], bank.paid) == (5000, [])
        if granted_first:
            assert (await thread.audit())[-1].event == "voided"
        else:
            with pytest.raises(perdure.Refused, match="no open interrupt"):
                await thread.approve(first.id, by="bo")
        await thread.approve(second.id, by="bo")
        await thread.result()
    assert bank.amounts == [5000]


async def test_an_edit_that_changes_an_interrupt_withdraws_it_and_its_answer(perdure_harness):
    graph = node(lambda state: {"log": [interrupt(f"Pay {state['value']}?"), interrupt("Sure?")]})
    async with perdure_harness.serve({"g": graph}) as client:
        thread, first = await asked(client, {"value": 5})
        await thread.update({"value": 50})
        [second] = (await thread.wait()).interrupts
        with pytest.raises(perdure.Refused, match="no open interrupt"):
            await thread.answer(first.id, "yes to 5")
        await thread.answer(second.id, "yes to 50")
        [sure] = (await thread.wait()).interrupts
        await thread.update({"value": 500})
        [third] = (await thread.wait()).interrupts
        assert (second.value, sure.value, third.value) == ("Pay 50?", "Sure?", "Pay 500?")
        await thread.answer(third.id, "yes to 500")
        await thread.wait()
        await thread.answer(sure.id, "sure")
        assert (await thread.result())["log"] == ["yes to 500", "sure"]


class Strict(BaseModel):
    count: int = Field(default=0, ge=0)
    log: Annotated[list, lambda a, b: a + b] = []


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        ({"values": {"cuont": 1}}, "no field 'cuont'"),
        ({"values": {"count": -1}}, "greater than or equal to 0"),
        ({"values": {"count": 1, "log": 5}}, "TypeError"),
        ({"message": "hi"}, "no field 'messages'"),
        ({}, "either values or a message"),
    ],
)
async def test_an_edit_that_does_not_fit_is_refused_whole(perdure_harness, edit, problem):
    graph = in_turn(("ask", lambda state: {"log": [state.count, interrupt(1)]}), schema=Strict)
    async with perdure_harness.serve({"g": graph}) as client:
        thread, question = await asked(client, {"count": 3})
        with pytest.raises(perdure.Refused, match=problem):
            await thread.update(**edit)
        await thread.answer(question.id, "ok")
        assert (await thread.result())["log"] == [3, "ok"]


async def test_an_edit_to_a_delta_channel_lasts_and_can_mend_a_failed_thread(harness):
    def needs_mending(state):
        return {"log": [state["log"].index("mended")]}

    graph = in_turn(
        ("a", lambda _: {"log": ["a"]}), needs_mending, ("z", lambda _: {"log": ["z"]}), schema=Deltas
    )
    async with harness.serve({"g": graph}) as client:
        thread = await client.start("g", {"log": ["in"]})
        assert (await thread.wait()).state == "failed"
        await thread.update({"log": ["mended"]})
        await thread.retry()
        assert await thread.result() == {"log": ["in", "a", "mended", 2, "z"]}
        for refused in (thread.pause(), thread.update({"log": []}), thread.resume()):
            with pytest.raises(perdure.Refused, match="completed"):
                await refused


async def test_pausing_and_resuming_at_any_moment_loses_no_step(perdure_harness):
    gate = Gate()

    async def hold(state):
        await gate()

    gated = counting(limit=40).add_node(hold).add_edge("double", "hold")
    async with perdure_harness.serve({"g": gated}) as client:
        thread = await client.start("g", {"n": 0}, config={"recursion_limit": 99})
        for waits in [False, True] * 4:
            await thread.pause()
            assert not waits or (await thread.wait()).state == "paused"
            await thread.resume()
        gate.is_open = True
        assert await thread.result() == {"n": 80, "log": [f"add {n}" for n in range(40)]}
