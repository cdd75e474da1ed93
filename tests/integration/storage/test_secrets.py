"""Encryption at rest, and credentials that stay on the worker."""

from dataclasses import dataclass

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

import perdure
from tests.support.bank import Bank
from tests.support.graphs import Bag, asked, configure, histories, in_turn, node, rows

OLD, NEW, SECRET = "o" * 32, "n" * 32, "canary"


async def all_that_is_stored(client, thread):
    return repr(await rows(client)) + "".join(str(run.events) for run in await histories(client, thread.id))


@pytest.mark.parametrize("key", [None, NEW], ids=["plain", "encrypted"])
async def test_with_a_key_no_value_is_stored_in_the_clear(harness, key):
    harness.encryption_key = key
    bank = Bank(perdure.NotDone(SECRET), approval=True)

    def work(state):
        return {
            "log": [interrupt({"q": SECRET}), perdure.wait_for("job").value, bank.pay(SECRET)],
            "value": SECRET,
        }

    async with harness.serve({"g": in_turn(work)}) as client:
        options = {
            "config": {"configurable": {"a": SECRET}, "metadata": {"b": SECRET}},
            "context": {"c": SECRET},
        }
        timers = perdure.Timers(expire_after="1d", on_expiry="default", default=SECRET)
        thread, question = await asked(client, {"value": SECRET}, timers=timers, **options)
        await thread.pause(reason=SECRET)
        await thread.update({"log": [SECRET]})
        await thread.callback("job", SECRET)
        await thread.answer(question.id, SECRET)
        with pytest.raises(perdure.Refused):
            await thread.answer(question.id, SECRET * 2)
        await thread.resume()
        await thread.approve((await thread.wait()).interrupts[0].id, by="bo", arguments={"who": SECRET + "2"})
        assert SECRET in (await thread.wait()).error
        stored = await all_that_is_stored(client, thread)
        await thread.retry()
        assert (await thread.result())["log"] == [SECRET] * 3 + [f"paid {SECRET}2 #1"]
        stored += await all_that_is_stored(client, thread)
        assert SECRET in repr(await thread.audit())
    assert (SECRET in stored) == (key is None)


async def test_a_key_can_be_added_and_rotated_and_a_process_without_it_is_turned_away(harness):
    graph = in_turn(*((name, lambda _: {"log": [interrupt(1)]}) for name in "ab"))
    async with harness.serve({"g": graph}) as client:
        id = (await asked(client, {"value": 0}))[0].id
    for harness.encryption_key in (OLD, f"{NEW},{OLD}"):
        async with harness.serve({"g": graph}) as client:
            await client.thread(id).answer((await client.thread(id).wait()).interrupts[0].id, "yes")
            status = await client.thread(id).wait()
    assert status.result == {"value": 0, "log": ["yes", "yes"]}
    for harness.encryption_key in (None, OLD, "x" * 32):
        with pytest.raises(perdure.Unavailable, match="PERDURE_ENCRYPTION_KEY"):
            async with harness.serve({"g": graph}):
                pass


TOKEN = "token-0f1e2d3c"


@dataclass
class Context:
    tenant: str
    token: str


@pytest.fixture
def lending(harness, monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", TOKEN)
    configure(harness, '[credentials]\ntoken = "BANK_TOKEN"')
    return harness


async def test_a_credential_reaches_nodes_and_is_stored_nowhere(lending):
    seen = []

    def work(state, config, runtime):
        seen.append((config["configurable"]["token"], runtime.context))
        raise ValueError(f"401 for {runtime.context.token}")

    graph = StateGraph(Bag, context_schema=Context).add_node(work).add_edge(START, "work")
    async with lending.serve({"g": graph}) as client:
        thread = await client.start("g", {}, context={"tenant": "acme"})
        assert "401 for [token]" in (await thread.wait()).error
        assert TOKEN not in await all_that_is_stored(client, thread)
    assert seen == [(TOKEN, Context("acme", TOKEN))]


@pytest.mark.parametrize("leak", [str, lambda token: {"headers": [f"Bearer {token}"]}, interrupt])
async def test_a_node_that_would_store_a_credential_fails(lending, leak):
    async with lending.serve(
        {"g": node(lambda _, config: {"value": leak(config["configurable"]["token"])})}
    ) as client:
        thread = await client.start("g", {})
        assert "holds the credential 'token'" in (await thread.wait()).reason
        assert TOKEN not in await all_that_is_stored(client, thread)


async def test_a_missing_credential_stops_the_worker_without_showing_the_setting(perdure_harness):
    configure(perdure_harness, '[credentials]\ntoken = "sk-live-123"')
    with pytest.raises(perdure.Refused, match="must name an environment variable") as refusal:
        async with perdure_harness.serve({"g": node(lambda _: {})}):
            pass
    assert "sk-live" not in refusal.value.reason
