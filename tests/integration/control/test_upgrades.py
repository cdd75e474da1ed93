"""Threads that outlive their code. `test_deployments` has the same in separate processes."""

import operator
import uuid
from contextlib import contextmanager
from typing import Annotated

import pytest
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

import perdure
from perdure import Migration
from tests.support.bank import Bank
from tests.support.graphs import Bag, Deltas, asked, configure, in_state, in_turn, node


def ask(state):
    return {"log": [interrupt("Ship it?")]}


def say(word):
    return word, lambda _: {"log": [word]}


async def waiting_on(harness, graph, input=None):
    async with harness.serve({"g": graph}) as client:
        thread, question = await asked(client, input)
    return thread.id, question.id


async def verdicts(client, graph):
    return [(each.verdict, each.detail) for each in await client.check("g", graph)]


class Wider(Bag, total=False):
    extra: str


async def test_a_compatible_change_just_continues(harness):
    id, question = await waiting_on(harness, in_turn(say("a"), ask, say("b")))
    new = in_turn(ask, say("c"), say("d"), schema=Wider)
    async with harness.serve({"g": new}) as client:
        thread = client.thread(id)
        before = (await thread.status()).version
        assert await verdicts(client, new) == [("fits", "")]
        await thread.answer(question, "yes")
        assert await thread.result() == {"log": ["a", "yes", "c", "d"]}
        assert (await thread.status()).version not in (None, before)


class Narrower(TypedDict):
    log: Annotated[list, operator.add]


class Typed(Narrower):
    value: int


class Demanding(BaseModel):
    log: Annotated[list, operator.add] = []
    value: str = ""
    owner: str


def hidden(name):
    inner = [in_turn((name, ask)).compile()]
    return node(lambda state: inner[0].invoke({}))


def sending(name):
    return StateGraph(Bag).add_node(name, ask).add_conditional_edges(START, lambda _: [Send(name, {})])


def joined(*starts, asking="ask", other="a", end="z"):
    graph = StateGraph(Bag).add_node(asking, ask).add_node(other, say("a")[1]).add_node(end, say("z")[1])
    graph.add_node(*say("pre")).add_edge(START, "pre").add_edge("pre", asking).add_edge(START, other)
    return graph.add_edge(list(starts or (asking, other)), end)


def after_a_join(asking="ask", other="a"):
    graph = StateGraph(Bag).add_node(asking, ask).add_node(other, say("a")[1]).add_node(*say("b"))
    return graph.add_edge(START, other).add_edge(START, "b").add_edge([other, "b"], asking)


@entrypoint()
def flow(given):
    return ask(given)


@entrypoint()
def renamed_flow(given):
    return ask(given)


BREAKS = {
    "renamed": (in_turn(ask), in_turn(("review", ask)), "no longer has the node 'ask'"),
    "removed": (in_turn(say("a"), ask), in_turn(say("a")), "no longer has the node 'ask'"),
    "sent to": (sending("ask"), sending("review"), "no longer has the node 'ask'"),
    "in a subgraph": (node(in_turn(ask).compile()), node(in_turn(("b", ask)).compile()), "the node 'ask'"),
    "entrypoint": (flow, renamed_flow, "no longer has the node 'flow'"),
    "join begun": (joined(), joined("ask", "a", "pre"), "The join that leads to the node 'z'"),
    "field removed": (in_turn(ask), in_turn(ask, schema=Narrower), "no longer has the field 'value'"),
    "field retyped": (in_turn(ask), in_turn(ask, schema=Typed), "now takes a number, and holds text"),
    "field required": (in_turn(ask), in_turn(ask, schema=Demanding), "now requires the field 'owner'"),
    "out of sight": (hidden("ask"), hidden("review"), "no longer has the node 'ask'"),
}


@pytest.mark.parametrize("change", BREAKS)
@pytest.mark.sample(change=["renamed", "field retyped"])
async def test_an_incompatible_change_blocks_and_keeps_the_answer_until_a_rollback(perdure_harness, change):
    old, new, why = BREAKS[change]
    id, question = await waiting_on(perdure_harness, old, {"value": "text"})
    async with perdure_harness.serve({"g": new}) as client:
        [(verdict, detail)] = await verdicts(client, new)
        assert change == "out of sight" or (verdict == "breaks" and why in detail)
        await client.thread(id).answer(question, "yes")
        status = await client.thread(id).wait()
        assert status.state == "blocked"
        assert why in status.reason
    async with perdure_harness.serve({"g": old}) as client:
        assert "yes" in (await client.thread(id).result())["log"]


def name_then_sum(state):
    return {"value": {"name": interrupt("Name?"), "sum": interrupt("Sum?")}}


def sum_then_name(state):
    return {"value": {"sum": interrupt("Sum?"), "name": interrupt("Name?")}}


async def reply(thread):
    [question] = (await thread.wait()).interrupts
    await thread.answer(question.id, {"Name?": "ada", "Sum?": 5}[question.value])


@pytest.mark.parametrize("answered", [0, 1])
@pytest.mark.parametrize("way_out", ["rollback", "ask_again"])
@pytest.mark.sample(answered=[1])
async def test_swapped_interrupts_never_cross_their_answers(harness, way_out, answered):
    old, new = node(node(name_then_sum).compile()), node(node(sum_then_name).compile())
    async with harness.serve({"g": old}) as client:
        thread = await client.start("g", {})
        for _ in range(answered):
            await reply(thread)
        await thread.wait()
    async with harness.serve({"g": new}) as client:
        assert await verdicts(client, new) == [("breaks", "The questions of the node 'node' have changed.")]
        await reply(thread := client.thread(thread.id))
        assert 'now asks "Sum?", but the saved answer is to "Name?"' in (await thread.wait()).reason
        if way_out == "ask_again":
            await client.migrate("g", new, Migration(name="swap", answers="ask_again"))
    async with harness.serve({"g": old if way_out == "rollback" else new}) as client:
        while (await (thread := client.thread(thread.id)).wait()).state != "completed":
            await reply(thread)
        assert (await thread.result())["value"] == {"name": "ada", "sum": 5}


async def test_a_reworded_interrupt_can_keep_its_answer(perdure_harness):
    id, question = await waiting_on(perdure_harness, node(ask))
    new = node(lambda _: {"log": [interrupt("Shall we ship it?")]})
    async with perdure_harness.serve({"g": new}) as client:
        await client.thread(id).answer(question, "yes")
        assert (await client.thread(id).wait()).state == "blocked"
        await client.migrate("g", new, Migration(name="wording", answers="keep"))
        assert await client.thread(id).result() == {"log": ["yes"]}


async def test_under_the_same_code_an_interrupt_may_differ_from_run_to_run(perdure_harness):
    def build():
        return node(lambda _: {"log": [interrupt(uuid.uuid4().hex)]})

    id, question = await waiting_on(perdure_harness, build())
    async with perdure_harness.serve({"g": build()}) as client:
        await client.thread(id).answer(question, "yes")
        assert await client.thread(id).result() == {"log": ["yes"]}


async def test_a_blocked_thread_looks_again_by_itself(perdure_time_skipping):
    clock, fixed = perdure_time_skipping, []
    id, question = await waiting_on(clock, in_turn(ask))

    @contextmanager
    def factory(config):
        yield in_turn(ask) if fixed else in_turn(("review", ask))

    async with clock.serve({"g": factory}) as client:
        await client.thread(id).answer(question, "yes")
        assert (await client.thread(id).wait()).state == "blocked"
        fixed.append(True)
        await clock.skip(60)
        assert (await in_state(client.thread(id), "completed")).result == {"log": ["yes"]}


async def test_check_names_the_threads_that_are_past_a_new_node(perdure_harness):
    first = ("first", lambda state: state.get("value") and {"log": [interrupt(0)]})
    new = in_turn(first, say("fraud check"), ask)
    async with perdure_harness.serve({"g": in_turn(first, ask)}) as client:
        await asked(client, {"value": True})
        await asked(client)
        assert await verdicts(client, new) == [
            ("fits", ""),
            ("skips", "It stands at 'ask', past the new node 'fraud check'."),
        ]
        with pytest.raises(perdure.Refused, match="Unknown graph"):
            await client.check("h", new)


def paying(bank):
    return lambda state: {"log": [bank.pay("before"), interrupt("Ship it?"), bank.pay("after")]}


def renamings(bank):
    pay = paying(bank)
    return {
        "a node": (lambda name: in_turn((name, pay), say("z"))),
        "a subgraph": (lambda name: in_turn((name, node(pay).compile()), say("z"))),
        "in a subgraph": (lambda name: node(in_turn((name, pay), say("z")).compile())),
        "sent to": lambda name: (
            StateGraph(Bag).add_node(name, pay).add_node(*say("z")).add_edge(name, "z")
        ).add_conditional_edges(START, lambda _: [Send(name, {})]),
    }


@pytest.mark.parametrize("where", renamings(Bank()))
async def test_renaming_keeps_the_interrupt_the_keys_and_the_receipts(harness, where):
    build = renamings(Bank())[where]
    id, question = await waiting_on(harness, build("old"))
    async with harness.serve({"g": build("new")}) as client:
        steps = [("old", "between"), ("between", "new")]
        for old, new in steps:
            [finding] = await client.migrate("g", build(new), Migration(name=new, rename_nodes={old: new}))
            assert (finding.verdict, finding.detail) == ("migrated", f"Renames {old} to {new}.")
        await client.thread(id).answer(question, "yes")
        assert (await client.thread(id).result())["log"] == ["paid before #1", "yes", "paid after #2", "z"]


@pytest.mark.parametrize("build", [joined, after_a_join])
async def test_renaming_carries_joins_over(harness, build):
    id, question = await waiting_on(harness, build())
    new = build(asking="review", other="other")
    async with harness.serve({"g": new}) as client:
        await client.migrate("g", new, Migration(name="m", rename_nodes={"ask": "review", "a": "other"}))
        await client.thread(id).answer(question, "yes")
        log = (await client.thread(id).result())["log"]
    assert log == (["a", "pre", "yes", "z"] if build is joined else ["a", "b", "yes"])


async def test_a_renamed_node_stays_protected_and_behind_its_breakpoint(perdure_harness):
    ran = []

    def build(name):
        return in_turn((name, lambda _: ran.append(1))).compile(interrupt_before=[name])

    async with perdure_harness.serve({"g": build("old")}) as client:
        await (thread := await client.start("g", {})).wait()
    configure(perdure_harness, "[nodes.new]\napproval = true")
    async with perdure_harness.serve({"g": build("new")}) as client:
        await client.migrate("g", build("new"), Migration(name="m", rename_nodes={"old": "new"}))
        await (thread := client.thread(thread.id)).resume()
        [question] = (await thread.wait()).interrupts
        assert (question.is_approval, question.node, ran) == (True, "new", [])


class InCents(Deltas):
    cents: int


class InEuros(Deltas):
    euros: float


async def test_a_transform_is_tried_dry_and_then_applied_once(harness):
    def to_cents(state):
        return {"cents": int(state["euros"] * 100), "log": [*state["log"], "migrated"]}

    id, question = await waiting_on(harness, in_turn(say("a"), ask, schema=InEuros), {"euros": 2.5})
    new, migration = (
        in_turn(say("a"), ask, say("z"), schema=InCents),
        Migration(name="cents", transform=to_cents),
    )
    async with harness.serve({"g": new}) as client:
        await (thread := client.thread(id)).answer(question, "yes")
        for broken, why in [
            (lambda s: s["nope"], "raised KeyError"),
            (dict, "'euros'"),
            (lambda s: None, "NoneType"),
        ]:
            await thread.wait()
            [finding] = await client.migrate("g", new, Migration(name="bad", transform=broken))
            assert finding.verdict == "refused"
            assert why in finding.detail
        [finding] = await client.migrate("g", new, migration, dry_run=True)
        assert (finding.verdict, (await thread.wait()).state) == ("migrated", "blocked")
        assert await client.migrate("g", new, migration) == [finding]
        assert await thread.result() == {"cents": 250, "log": ["a", "migrated", "yes", "z"]}
        assert [each.verdict for each in await client.migrate("g", new, migration)] == ["unchanged"]
