"""Removing finished threads, and artifacts."""

import io
from typing import Annotated

import pytest
from langgraph.channels import DeltaChannel
from langgraph.types import interrupt
from temporalio.service import RPCError
from typing_extensions import TypedDict

import perdure
from perdure import Artifact
from tests.support.bank import Bank
from tests.support.graphs import asked, in_turn, node, rows, until


async def ids(client):
    return {status.id for status in await client.list()}


async def test_deleting_a_thread_leaves_nothing_of_it(harness):
    bank = Bank(approval=True)
    graph = node(node(lambda _: {"log": [Artifact.put(b"big"), bank.pay("ada")]}).compile())
    async with harness.serve({"g": graph}) as client:
        before = await rows(client)
        thread, question = await asked(
            client, budget=perdure.Budget(steps=9), timers=perdure.Timers(remind="1h")
        )
        with pytest.raises(perdure.Refused, match="Cancel it first"):
            await thread.delete()
        await thread.approve(question.id, by="bo")
        await thread.result()
        await thread.delete()
        assert (await rows(client)).keys() - before.keys() == {"perdure_versions"}
        assert list((harness.home / "artifacts").iterdir()) == []

        async def is_gone_from_temporal():
            try:
                await (await client._backend.temporal()).get_workflow_handle(thread.id).describe()
            except RPCError:
                return True

        if not harness.database_url:  # once is enough: Temporal takes up to half a minute over it
            await until(is_gone_from_temporal)


async def test_prune_spares_open_threads_unknown_effects_and_business_keys(harness):
    bank, blind = Bank(key="order-{who}"), Bank(TimeoutError(), lookup=None, name="blind")
    graph = node(
        lambda s: {"log": [{"pay": bank.pay, "ask": interrupt, "doubt": blind.pay}[s["value"]]("ada")]}
    )
    async with harness.serve({"g": graph}) as client:
        done, waiting, doubtful = [
            await client.start("g", {"value": each}) for each in ("pay", "ask", "doubt")
        ]
        [await each.wait() for each in (done, waiting, doubtful)]
        await doubtful.cancel()
        await doubtful.wait()
        with pytest.raises(perdure.Refused, match="No retention is set"):
            await client.prune()
        assert (await client.prune("1h")).threads == []
        dry = await client.prune(0, dry_run=True)
        assert (dry.threads, list(dry.kept), len(await ids(client))) == ([done.id], [doubtful.id], 3)
        assert await client.prune(0) == dry
        assert await ids(client) == {waiting.id, doubtful.id}
        assert (await (await client.start("g", {"value": "pay"})).result())["log"] == ["paid ada #1"]


async def test_the_schedule_removes_threads_and_then_their_keys_until_it_is_turned_off(perdure_harness):
    bank = Bank(key="order-{who}")
    async with perdure_harness.serve({"g": node(lambda _: {"log": [bank.pay("ada")]})}) as client:
        await (await client.start("g", {})).result()
        with pytest.raises(perdure.Refused, match="at least as long"):
            await client.set_retention("7d", keys="1d")
        await client.set_retention("7d")
        await client.set_retention(1, keys=1)

        async def all_is_gone():
            return not (await rows(client)).keys() & {"perdure_threads", "perdure_effects", "checkpoints"}

        await until(all_is_gone)
        await client.set_retention(None)
        schedule = (await client._backend.temporal()).get_schedule_handle(
            f"perdure-prune/{perdure_harness.task_queue}"
        )
        with pytest.raises(RPCError):
            await schedule.describe()


def extend(held, writes):
    return held + [item for write in writes for item in write]


class Deltas(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=4)]
    first: list


@pytest.mark.parametrize("steps", [2, 7, 9])
async def test_a_delta_channel_loads_whole_after_old_checkpoints_are_pruned(harness, steps):
    graph = in_turn(*((f"n{n}", lambda s: {"log": [len(s["log"])]}) for n in range(steps)), schema=Deltas)
    async with harness.serve({"g": graph}) as client:
        await (thread := await client.start("g", {"log": [0], "first": [1]})).result()
        before = len((await rows(client))["checkpoints"])
        pruned = await client.prune(0, only_checkpoints=True)
        assert len((await rows(client))["checkpoints"]) == before - pruned.checkpoints <= 5
        await thread.send({"log": []})
        assert await thread.result() == {"log": list(range(2 * steps + 1)), "first": [1]}


BIG = bytes(range(256)) * 12_000


def with_a_report():
    def make(state):
        return {"value": {"files": [Artifact.put(io.BytesIO(BIG), "report.pdf")]}}

    return in_turn(
        make,
        ("ask", lambda _: interrupt(1) and None),
        ("use", lambda s: {"log": [len(s["value"]["files"][0].read())]}),
    )


@pytest.mark.parametrize("key", [None, "k" * 32], ids=["plain", "encrypted"])
@pytest.mark.parametrize(("damage", "told"), [(None, "It is missing"), (b"other", "cannot be read")])
async def test_an_artifact_stays_out_of_state_and_is_named_when_it_is_gone_or_changed(
    perdure_harness, key, damage, told
):
    perdure_harness.encryption_key = key
    async with perdure_harness.serve({"g": with_a_report()}) as client:
        thread, question = await asked(client)
        assert len(repr(await rows(client))) < len(BIG) / 10
        [file] = (perdure_harness.home / "artifacts").glob("*/*")
        kept = file.read_bytes()
        assert (BIG[:256] in kept) == (key is None)
        file.write_bytes(damage) if damage else file.unlink()
        await thread.answer(question.id, 1)
        status = await thread.wait()
        assert status.state == "blocked"
        assert "'report.pdf'" in status.reason and told in status.reason
        file.write_bytes(kept)
        await thread.resume()
        result = await thread.result()
        result["value"]["files"][0].save(copy := perdure_harness.home / "copy")
        assert (result["log"], copy.read_bytes()) == ([len(BIG)], BIG)
