"""Reminders, escalation, expiry, deadlines, sleeps and callbacks, on the time-skipping server."""

import asyncio
import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.types import interrupt
from standardwebhooks import Webhook

import perdure
from perdure import Approval, Timers
from tests.support.bank import Bank
from tests.support.chat import Chat, Gate, says
from tests.support.graphs import asked, at_once, configure, histories, in_state, in_turn, node, signal, until

HOUR, DAY = 3600, 86400
ASKING = node(lambda _: {"log": [interrupt("Ship it?")]})


@pytest.fixture
def clock(perdure_time_skipping):
    perdure_time_skipping.told = []
    perdure_time_skipping.notify = perdure_time_skipping.told.append
    return perdure_time_skipping


async def told(clock, count):
    await until(lambda: len(clock.told) >= count)
    return [notice.event for notice in clock.told]


async def test_an_interrupt_is_announced_reminded_escalated_and_expires_after_30_days(clock, database_url):
    clock.database_url = database_url
    timers = Timers(
        remind=["1h", "1d"],
        escalate_after="7d",
        escalate_to="boss",
        expire_after="30d",
        on_expiry="default",
        default="no",
    )
    async with clock.serve({"g": ASKING}) as client:
        thread, question = await asked(client, timers=timers)
        assert question.expires_at - datetime.now(UTC) > timedelta(days=29.9)
        assert await told(clock, 1) == ["asked"]
        assert (clock.told[0].thread, clock.told[0].interrupt.value) == (thread.id, "Ship it?")
        for count, skipped in enumerate([HOUR, DAY, 6 * DAY], start=2):
            await clock.skip(skipped)
            assert len(await told(clock, count)) == count
    async with clock.serve({"g": ASKING}) as client:
        thread = client.thread(thread.id)
        await clock.skip(22 * DAY)
        assert (await thread.status()).interrupts[0].escalated_to == "boss"
        await clock.skip(DAY)
        assert (await in_state(thread, "completed")).result == {"log": ["no"]}
        assert await told(clock, 5) == ["asked", "reminder", "reminder", "escalated", "expired"]
        with pytest.raises(perdure.Refused, match="expired"):
            await thread.answer(question.id, "yes")


async def test_an_answer_ends_the_reminders(clock):
    async def rest(state):
        perdure.sleep("3d")

    async with clock.serve({"g": in_turn(("ask", lambda _: {"log": [interrupt("?")]}), rest)}) as client:
        thread, question = await asked(
            client, timers=Timers(remind_every="1h", expire_after="1d", on_expiry="fail")
        )
        for count in (2, 3):
            await told(clock, count - 1)
            await clock.skip(HOUR)
        await told(clock, 3)
        await thread.answer(question.id, "yes")
        await thread.wait()
        await clock.skip(4 * DAY)
        assert await thread.result() == {"log": ["yes"]}
    assert await told(clock, 3) == ["asked", "reminder", "reminder"]


async def test_an_answer_racing_its_expiry_has_one_winner_and_its_sender_is_told_which(clock):
    timers = Timers(expire_after="1h", on_expiry="default", default="timer")

    async def answer(thread, question):
        try:
            await thread.answer(question.id, "person")
        except perdure.Refused as refusal:
            assert "expired" in refusal.reason or "no open workflow" in refusal.reason
            return "timer"
        return "person"

    async with clock.serve({"g": ASKING}) as client:
        first, *racing, last = [await asked(client, timers=timers) for _ in range(8)]
        winners = [await answer(*first)]
        winners += (await asyncio.gather(clock.skip(HOUR), *(answer(*each) for each in racing)))[1:]
        await in_state(last[0], "completed")
        winners.append(await answer(*last))
        assert (winners[0], winners[-1]) == ("person", "timer")
        for (thread, _), winner in zip([first, *racing, last], winners, strict=True):
            assert await thread.result() == {"log": [winner]}


async def test_a_late_answer_is_refused_even_if_no_worker_has_fired_the_timer(perdure_harness):
    async with perdure_harness.serve({"g": ASKING}) as client:
        thread, question = await asked(client, timers=Timers(expire_after=2))
    async with perdure_harness.serve({}) as client:
        await until(lambda: datetime.now(UTC) > question.expires_at)
        with pytest.raises(perdure.Refused, match="expired"):
            await client.thread(thread.id).answer(question.id, True)
    async with perdure_harness.serve({"g": ASKING}) as client:
        assert (await in_state(client.thread(thread.id), "completed")).result == {"log": [False]}


@pytest.mark.parametrize("on_expiry", [{}, {"on_expiry": "default", "default": "approve"}])
async def test_an_expired_approval_is_a_rejection_whatever_the_default(clock, on_expiry):
    bank = Bank(approval=Approval(role="finance", approvers=2))
    async with clock.serve({"g": node(lambda _: {"log": [bank.pay("ada")]})}) as client:
        thread, _ = await asked(client, timers=Timers(expire_after="1d", **on_expiry))
        await clock.skip(DAY)
        assert "rejected pay: Nobody decided in time" in (await in_state(thread, "failed")).reason
    assert bank.paid == []


async def test_langchains_own_approval_middleware_is_rejected_in_its_own_form(clock):
    ran = []
    wipe = tool("wipe", description="Wipe.")(lambda: ran.append(1))
    agent = create_agent(Chat(), [wipe], middleware=[HumanInTheLoopMiddleware({"wipe": True})])
    async with clock.serve({"g": agent}) as client:
        thread, _ = await asked(client, says("use wipe"), timers=Timers(expire_after="1d"))
        await clock.skip(DAY)
        assert "Nobody decided" in json.dumps((await in_state(thread, "completed")).result)
    assert ran == []


async def test_escalation_lets_another_role_approve(clock):
    bank = Bank(approval=Approval(role="finance"))
    configure(clock, '[timers.pay]\nescalate_after = "4h"\nescalate_to = "cfo"')
    async with clock.serve({"g": node(lambda _: {"log": [bank.pay("ada")]})}) as client:
        thread, question = await asked(client)
        with pytest.raises(perdure.Refused, match="lacks the role"):
            await thread.approve(question.id, by="cy", roles=["cfo"])
        await told(clock, 1)
        await clock.skip(4 * HOUR)
        assert await told(clock, 2) == ["asked", "escalated"]
        await thread.approve(question.id, by="cy", roles=["cfo"])
        assert await thread.result() == {"log": ["paid ada #1"]}


@pytest.mark.parametrize("timers", [Timers(expire_after="1d", on_expiry="fail"), Timers(expire_after="1d")])
async def test_an_expiry_that_fails_or_does_not_fit_leaves_the_interrupt_for_a_retry(clock, timers):
    graph = node(lambda _: {"log": [interrupt("How many?", response_schema={"type": "integer"})]})
    async with clock.serve({"g": graph}) as client:
        thread, question = await asked(client, timers=timers)
        await clock.skip(DAY)
        assert "The question at node expired" in (await in_state(thread, "failed")).reason
        await thread.retry()
        await thread.wait()
        await thread.answer(question.id, 3)
        assert await thread.result() == {"log": [3]}


async def test_the_timers_nearest_to_an_interrupt_win(clock):
    def coded(state):
        with perdure.timed(Timers(expire_after="1d", on_expiry="default", default="code")):
            return {"log": [interrupt(1)]}

    def plain(state):
        return {"log": [interrupt(2)]}

    table = '[timers.{0}]\nexpire_after = "1d"\non_expiry = "default"\ndefault = {0}\n'
    configure(clock, "".join(table.format(json.dumps(name)) for name in ("coded", "inner", "*")))
    graph = at_once(coded, plain, ("outer", in_turn(("inner", plain)).compile()))
    async with clock.serve({"g": graph}) as client:
        own = await client.start(
            "g", {}, timers=Timers(expire_after="1d", on_expiry="default", default="thread")
        )
        bare = await client.start("g", {})
        await own.wait(), await bare.wait()
        await clock.skip(DAY)
        assert (await in_state(own, "completed")).result == {"log": ["code", "inner", "thread"]}
        assert (await in_state(bare, "completed")).result == {"log": ["code", "inner", "*"]}


@pytest.mark.parametrize("source", ["start", "file", "later", "signal"])
async def test_a_deadline_fails_a_waiting_thread(clock, source):
    configure(clock, 'deadline = "2d"' if source == "file" else "")
    await clock.skip(10 * DAY)  # so that a time from the wrong clock would be long past
    async with clock.serve({"g": ASKING}) as client:
        thread, _ = await asked(client, deadline="2d" if source == "start" else None)
        if source == "later":
            await thread.set_deadline("1h")
            await thread.set_deadline(timedelta(days=2))
        elif source == "signal":
            await signal(client, thread.id, "deadline", {"deadline": "2d"})
        await clock.skip(DAY)
        status = await thread.status()
        assert (status.state, bool(status.deadline)) == ("waiting", True)
        await clock.skip(DAY + 60)
        assert "deadline passed" in (await in_state(thread, "failed")).reason


async def test_a_deadline_stops_a_running_node_and_one_that_has_passed_starts_none(perdure_harness):
    gate = Gate()

    async def slow(state):
        await gate()

    async with perdure_harness.serve({"g": in_turn(slow)}) as client:
        late = await client.start("g", {}, deadline=datetime.now(UTC) - timedelta(days=1))
        assert ((await late.wait()).state, gate.arrivals) == ("failed", 0)
        thread = await client.start("g", {})
        await until(lambda: gate.arrivals)
        await thread.set_deadline(0)
        assert "deadline passed" in (await thread.wait()).reason
        gate.is_open = True
        await thread.retry()
        assert (await thread.wait()).state == "completed"


def sleepers(bank):
    def sync(state):
        first = bank.pay("before")
        perdure.sleep("30d")
        return {"log": [first, bank.pay("after")]}

    async def nested(state):
        first = await bank.apay("before")
        await perdure.sleep(timedelta(days=30))
        return {"log": [first, await bank.apay("after")]}

    @entrypoint()
    def functional(state):
        return task(sync)(state).result()

    return {"sync": in_turn(sync), "subgraph": node(in_turn(nested).compile()), "@task": functional}


@pytest.mark.parametrize("kind", sleepers(Bank()))
async def test_a_node_sleeps_for_30_days_with_no_worker(clock, kind):
    graph = sleepers(bank := Bank())[kind]
    async with clock.serve({"g": graph}) as client:
        status = await (thread := await client.start("g", {})).wait()
        assert (status.state, status.interrupts, status.reason[:8]) == ("waiting", [], "Sleeping")
    await clock.skip(29 * DAY)
    async with clock.serve({"g": graph}) as client:
        assert (await client.thread(thread.id).status()).wakes_at == status.wakes_at
        assert bank.paid == ["before"]
        await clock.skip(DAY)
        assert await client.thread(thread.id).result() == {"log": ["paid before #1", "paid after #2"]}
    assert clock.told == []


def waiting(state):
    try:
        return {"log": [perdure.wait_for("job 1", timeout="2d").value]}
    except perdure.Expired:
        return {"log": ["late", perdure.wait_for("job 1").value]}


async def test_a_callback_is_taken_once_whether_it_comes_early_or_in_time(clock):
    async with clock.serve(
        {"g": in_turn(("ask", lambda s: s.get("value") and interrupt(1) and None), waiting)}
    ) as client:
        early, question = await asked(client, {"value": True})
        await early.callback("job 1", {"ok": 1})
        await early.callback("job 1", {"ok": 1})
        with pytest.raises(perdure.Refused, match="Conflict"):
            await early.callback("job 1", {"ok": 2})
        await early.answer(question.id, "go")
        assert (await early.result())["log"] == [{"ok": 1}]

        timely = await client.start("g", {})
        assert (await timely.wait()).callbacks == ["job 1"]
        await timely.callback("another job", "no")
        await signal(client, timely.id, "callback", {"name": "job 1", "value": None})
        assert await timely.result() == {"log": [None]}


async def test_a_wait_that_timed_out_stays_so_when_the_callback_comes_after_all(clock):
    async with clock.serve({"g": in_turn(waiting)}) as client:
        await (thread := await client.start("g", {})).wait()
        await clock.skip(2 * DAY)

        async def waits_without_a_timeout():
            return (status := await thread.status()).callbacks and not status.wakes_at

        await until(waits_without_a_timeout)
        await thread.callback("job 1", "done")
        assert await thread.result() == {"log": ["late", "done"]}


async def test_an_uncaught_timeout_fails_the_thread_without_retries(clock):
    async with clock.serve({"g": node(lambda _: perdure.wait_for("never", 60))}) as client:
        await (thread := await client.start("g", {})).wait()
        await clock.skip(61)
        assert (
            await in_state(thread, "failed")
        ).reason == "At node 'node': The callback 'never' did not come in time."


async def test_a_webhook_is_signed_and_tried_again_under_the_same_id(clock):
    posts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers)))
            self.send_response(503 if len(posts) < 3 else 204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        clock.notify, clock.webhook_secret = None, "whsec_" + "c2VjcmV0" * 4
        clock.webhook_url = f"http://127.0.0.1:{server.server_port}/"
        try:
            async with clock.serve({"g": ASKING}) as client:
                thread, question = await asked(client)
                while len(posts) < 3:
                    await clock.skip(5)
                await clock.skip(DAY)
        finally:
            server.shutdown()
    bodies = [Webhook(clock.webhook_secret).verify(*post) for post in posts]
    assert bodies == [bodies[0]] * 3
    assert (bodies[0]["event"], bodies[0]["thread"], bodies[0]["interrupt"]["id"]) == (
        "asked",
        thread.id,
        question.id,
    )


@pytest.mark.more
async def test_a_hook_that_keeps_failing_is_given_up_on_and_holds_nothing_up(clock):
    clock.notify = lambda notice: 1 / 0
    async with clock.serve({"g": ASKING}) as client:
        thread, question = await asked(client)
        while (await thread.audit())[-1].event != "undelivered":
            await clock.skip(HOUR)
        await thread.answer(question.id, "yes")
        assert await thread.result() == {"log": ["yes"]}


async def test_timers_are_carried_over_continue_as_new(clock):
    """A later run, and a start from a stock client, each begin with one."""
    async with clock.serve({"g": ASKING}) as client:
        temporal, id = await client._backend.temporal(), "carried"
        timers = {"expire_after": "20d", "on_expiry": "default", "default": "expired"}
        start = {"graph": "g", "input": {}, "timers": timers, "deadline": "30d"}
        await temporal.start_workflow("PerdureThread", start, id=id, task_queue=clock.task_queue)
        await told(clock, 1)
        await (thread := client.thread(id)).wait()
        await thread.send({}, if_busy="enqueue")
        await clock.skip(20 * DAY)
        assert await told(clock, 3) == ["asked", "expired", "asked"]
        await thread.wait()
        await clock.skip(10 * DAY)
        status = await in_state(thread, "failed")
        assert (status.turn, status.reason[:19]) == (2, "Its deadline passed")
        assert len(await histories(client, id)) == 3
