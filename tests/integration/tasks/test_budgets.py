"""Budgets, and the lists that confine an agent."""

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.config import get_store
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import RetryPolicy, Send, interrupt

import perdure
from perdure import Budget
from tests.support.bank import Bank
from tests.support.chat import Chat, Gate, says, texts
from tests.support.graphs import Bag, asked, at_once, configure, in_state, in_turn, node, signal


async def spent(thread, kind, agent=None):
    return next(each.spent for each in await thread.usage() if (each.agent, each.kind) == (agent, kind))


def counting(ran, count):
    return [(f"n{n}", lambda _, n=n: ran.append(n)) for n in range(count)]


async def test_a_spent_budget_blocks_the_thread_until_it_is_raised_across_a_restart(harness):
    graph = in_turn(*counting(ran := [], 5))
    async with harness.serve({"g": graph}) as client:
        status = await (thread := await client.start("g", {}, budget=Budget(steps=2))).wait()
        assert (status.state, status.interrupts, ran) == ("blocked", [], [0, 1])
        assert "2 of 2 steps" in status.reason
    async with harness.serve({"g": graph}) as client:
        thread = client.thread(thread.id)
        await thread.set_budget(Budget(steps=1))
        assert "2 of 1 steps" in (await thread.wait()).reason
        await thread.set_budget(Budget(steps=4), by="ops")
        assert ((await thread.wait()).state, ran) == ("blocked", [0, 1, 2, 3])
        await signal(client, thread.id, "budget", {"budget": {"steps": 5}})
        await in_state(thread, "completed")
        assert (ran, await spent(thread, "steps")) == ([0, 1, 2, 3, 4], 5)
        assert ("budget", "ops") in [(each.event, each.by) for each in await thread.audit()]


async def test_parallel_branches_cannot_overspend(harness):
    ran = []
    graph = StateGraph(Bag).add_node("each", lambda n: ran.append(n))
    graph.add_conditional_edges(START, lambda _: [Send("each", n) for n in range(40)])
    async with harness.serve({"g": graph}) as client:
        thread = await client.start("g", {}, budget=Budget(steps=7))
        assert ((await thread.wait()).state, len(ran)) == ("blocked", 7)
        await thread.set_budget(Budget(steps=40))
        await thread.result()
    assert sorted(ran) == list(range(40))


async def test_retries_and_subgraphs_count_and_a_run_that_stops_to_ask_does_not(perdure_harness):
    errors = [KeyError(), KeyError()]

    def flaky(state):
        if errors:
            raise errors.pop()

    policy = RetryPolicy(initial_interval=0.001, jitter=False, retry_on=KeyError)
    inner = in_turn(flaky, ("ask", lambda _: {"value": interrupt(1)}), retry_policy=policy).compile()
    async with perdure_harness.serve({"g": node(inner)}) as client:
        thread, question = await asked(client)
        await thread.answer(question.id, 1)
        await thread.result()
        assert await spent(thread, "steps") == 1 + 3 + 1


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_tokens_and_cost_count_in_every_branch_and_stop_a_loop_inside_a_node(perdure_harness, kind):
    model = Chat()
    configure(perdure_harness, "[prices]\nscripted = { input = 1000, output = 10000 }\n[budget]\ncost = 1.0")

    def runaway(state):
        while True:
            try:
                model.invoke("hi")
            except Exception:
                continue

    async def arunaway(state):
        while True:
            await model.ainvoke("hi")

    graph = at_once(
        ("a", lambda _: model.invoke("hi") and None), ("b", lambda _: model.invoke("hi") and None)
    )
    graph.add_node("loop", runaway if kind == "sync" else arunaway).add_edge(["a", "b"], "loop")
    async with perdure_harness.serve({"g": graph}) as client:
        thread = await client.start("g", {})
        assert "1.11 of 1 cost" in (await thread.wait()).reason
        await thread.set_budget(Budget(cost=100, tokens=500))
        assert "500 of 500 tokens" in (await thread.wait()).reason
        assert (model.calls, await spent(thread, "cost")) == (5, pytest.approx(1.85))


async def test_a_cost_limit_is_never_silently_ignored_for_want_of_a_price(perdure_harness):
    graph = node(lambda _: {"value": Chat().invoke("hi").content})
    async with perdure_harness.serve({"g": graph}) as client:
        thread = await client.start("g", {}, budget=Budget(cost=5))
        assert "add the model 'scripted-1' to [prices]" in (await thread.wait()).reason
    configure(perdure_harness, "[prices]\nscripted-1 = { input = 1, output = 1 }")
    async with perdure_harness.serve({"g": graph}) as client:
        assert (await client.thread(thread.id).result())["value"] == "heard hi"


async def test_working_time_stops_a_node_that_hangs(perdure_harness):
    gate = Gate()

    async def hangs(state):
        await gate()

    async with perdure_harness.serve({"g": in_turn(hangs)}) as client:
        thread = await client.start("g", {}, budget=Budget(seconds=0.3))
        assert "of 0.3 seconds" in (await thread.wait()).reason
        gate.is_open = True
        await thread.set_budget(Budget(seconds="1h"))
        assert (await thread.wait()).state == "completed"


async def test_effects_count_once_each_however_often_their_node_runs(harness):
    bank = Bank()
    graph = node(lambda _: {"log": [bank.pay("a"), interrupt(1), bank.pay("b"), bank.pay("c")]})
    async with harness.serve({"g": graph}) as client:
        thread, question = await asked(client, budget=Budget(effects=2))
        await thread.answer(question.id, 1)
        assert ((await thread.wait()).state, bank.paid) == ("blocked", ["a", "b"])
        await thread.set_budget(Budget(effects=3))
        await thread.result()
        assert (bank.paid, await spent(thread, "effects")) == (["a", "b", "c"], 3)


async def test_each_agent_has_its_own_budget(perdure_harness):
    model = Chat()
    calls = [(name, lambda _: model.invoke("hi") and None) for name in "xyz"]
    configure(perdure_harness, "[agents.junior]\nbudget = { tokens = 200 }")
    graph = in_turn(("senior", in_turn(*calls).compile()), ("junior", in_turn(*calls).compile()))
    async with perdure_harness.serve({"g": graph}) as client:
        thread = await client.start("g", {})
        assert "agent 'junior' is spent: 200 of 200 tokens" in (await thread.wait()).reason
        with pytest.raises(perdure.Refused, match="no node 'junoir'"):
            await thread.set_budget(Budget(tokens=300), agent="junoir")
        await thread.set_budget(Budget(tokens=300), agent="junior")
        await thread.result()
        assert (await spent(thread, "tokens"), await spent(thread, "tokens", "junior")) == (600, 300)


async def test_an_effect_outside_an_agents_list_is_refused_and_audited(perdure_harness):
    bank = Bank()
    agent = create_agent(Chat(), [tool("pay", description="Pay.")(lambda: bank.pay("ada"))])
    configure(perdure_harness, '[agents.intern]\neffects = ["search"]\n[agents.clerk]\neffects = ["pay"]')
    graphs = {name: in_turn((name, agent), schema=agent.builder.state_schema) for name in ("intern", "clerk")}
    async with perdure_harness.serve(graphs) as client:
        thread = await client.start("intern", says("use pay"))
        assert "not among the effects of agent 'intern'" in texts(await thread.result())[2]
        assert (bank.paid, (await thread.audit())[-1].event) == ([], "refused")
        await (await client.start("clerk", says("use pay"))).result()
        assert bank.paid == ["ada"]


@pytest.mark.parametrize("own_store", [None, InMemoryStore()], ids=["perdure's", "compiled in"])
async def test_an_agent_sees_only_its_own_store_namespaces(perdure_harness, own_store):
    def boss(state):
        for space in [("notes", "a"), ("notes2",), ("pay", "roll")]:
            get_store().put(space, "k", {"in": "/".join(space)})

    async def intern(state):
        store, refused = get_store(), 0
        for trespass in (
            store.aget(("pay", "roll"), "k"),
            store.aput(("notes2",), "k", {}),
            store.asearch(()),
        ):
            try:
                await trespass
            except perdure.Rejected:
                refused += 1
        found = [item.value["in"] for item in await store.asearch(("notes",))]
        return {"log": [refused, found, await store.alist_namespaces()]}

    configure(perdure_harness, '[agents.intern]\nstore = ["notes"]')
    async with perdure_harness.serve({"g": in_turn(boss, intern).compile(store=own_store)}) as client:
        thread = await client.start("g", {})
        assert (await thread.result())["log"] == [3, ["notes/a"], [("notes", "a")]]
        assert [each.event for each in await thread.audit()].count("refused") == 3


async def test_streamed_and_batched_calls_count_once_each(perdure_harness):
    class Streaming(Chat):
        def _stream(self, messages, stop=None, run_manager=None, **kwargs):
            usage = {"input_tokens": 5, "output_tokens": 6, "total_tokens": 11}
            yield ChatGenerationChunk(message=AIMessageChunk("a"))
            yield ChatGenerationChunk(message=AIMessageChunk("b", usage_metadata=usage))

    async def calls(state):
        return {
            "value": len([each async for each in Streaming().astream("x")] + await Chat().abatch(["a", "b"]))
        }

    graph = in_turn(
        calls, ("sync", lambda _: {"value": len([*Streaming().stream("x"), *Chat().batch(["a"])])})
    )
    async with perdure_harness.serve({"g": graph}) as client:
        await (thread := await client.start("g", {})).result()
        assert await spent(thread, "tokens") == 2 * 11 + 3 * 100
