"""Effects under SIGKILL and SIGSTOP of real workers, counted at a real service."""

import asyncio
import signal

import pytest

import perdure
from perdure.tasks.crash_points import Point
from tests.support.desk import Desk
from tests.support.postgres import PostgresServer
from tests.support.shell import ROOT, eventually

FILING = f"g={ROOT}/tests/graphs/filing.py:"


class Rig:
    def __init__(self, shell, client, desk):
        self.shell, self.client, self.desk = shell, client, desk

    def spawn(self, graph, **variables):
        usual, self.shell.variables = self.shell.variables, self.shell.variables | variables
        try:
            return self.shell.spawn("worker", FILING + graph)
        finally:
            self.shell.variables = usual

    async def begin(self, graph, **variables):
        """A first worker, and a thread for it."""
        worker = self.shell.ready(self.spawn(graph, **variables))
        return worker, await self.client.start("g", {"log": []})

    async def crash(self, graph, point):
        worker, thread = await self.begin(graph, PERDURE_CRASH_AT=point)
        assert await asyncio.to_thread(worker.wait) == -signal.SIGKILL
        self.spawn(graph)
        return thread

    def exists(self, name):
        return (self.shell.folder / name).exists()


@pytest.fixture
def database_url(request):
    """SQLite, unless a test asks for both."""
    if getattr(request, "param", "sqlite") == "postgres":
        return request.getfixturevalue("postgres").new_database(migrated=True)
    return None


both_databases = pytest.mark.parametrize("database_url", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
async def rig(shell, harness, monkeypatch, mode):
    harness.lease_seconds = 2
    with Desk() as desk:
        shell.variables = harness.environ | {"DESK": desk.url}
        for name, value in harness.environ.items():
            monkeypatch.setenv(name, value)
        async with await perdure.Client.connect() as client:
            yield Rig(shell, client, desk)


@both_databases
@pytest.mark.parametrize("point", [point.value for point in Point])
@pytest.mark.sample(point=["after_call"])
async def test_a_kill_at_any_point_makes_one_ticket_with_nobodys_help(rig, point):
    thread = await rig.crash("simple", point)
    assert await thread.result() == {"log": [1]}
    assert rig.desk.titles == ["one"]


@both_databases
async def test_a_kill_during_the_call_makes_one_ticket_though_the_search_lags(rig):
    rig.desk.script, rig.desk.hidden_for = ["hold"], 1
    worker, thread = await rig.begin("simple")
    rig.desk.arrived.wait()
    worker.kill()
    rig.spawn("simple")
    assert await thread.result() == {"log": [1]}
    assert (rig.desk.titles, rig.desk.lookups) == (["one"], 2)


async def test_without_the_decorator_the_same_kill_makes_two_tickets_with_one_key(rig):
    await (await rig.crash("unprotected", "before_checkpoint")).result()
    first, second = rig.desk.tickets
    assert first["reference"] == second["reference"]


async def test_a_call_that_times_out_though_the_service_acted_is_looked_up(rig):
    rig.desk.script = ["hold"]
    _, thread = await rig.begin("simple", DESK_TIMEOUT="1")
    assert await thread.result() == {"log": [1]}
    assert rig.desk.titles == ["one"]


async def test_effects_between_interrupts_happen_once_each_across_kills(rig):
    worker, thread = await rig.begin("asking")
    for answer in "xy":
        [question] = (await thread.wait()).interrupts
        worker.kill()
        await thread.answer(question.id, answer)
        worker = rig.spawn("asking")
    assert await thread.result() == {"log": [1, "x", 2, "y"]}
    assert rig.desk.titles == ["A", "B"]


async def test_other_arguments_on_retry_are_a_conflict_for_a_person(rig):
    thread = await rig.crash("fickle", "after_receipt")
    status = await thread.wait()
    assert (status.state, status.result) == ("blocked", None)
    assert rig.desk.titles[0] in status.reason
    [effect] = rig.shell.json("effects", thread.id)
    assert effect["state"] == "conflict"
    assert rig.shell.json("resolve", thread.id, effect["id"], "--done", "--wait")["result"] == {"log": [1]}
    assert len(rig.desk.tickets) == 1


async def test_with_nothing_declared_a_kill_blocks_the_thread_until_a_person_resolves_it(rig):
    thread = await rig.crash("blind", "after_call")
    assert (await thread.wait()).state == "blocked"
    [effect] = await thread.effects()
    assert f"perdure resolve {thread.id} {effect.id} --done" in rig.shell.perdure("status", thread.id).stdout
    assert "file in commit: unknown" in rig.shell.perdure("effects", thread.id).stdout
    rig.shell.perdure("resolve", thread.id, effect.key, "--done", "--receipt", "1", "--by", "ops")
    assert await thread.result() == {"log": [1]}
    assert rig.desk.titles == ["one"]
    assert (await thread.audit())[-1].by == "ops"


@both_databases
async def test_a_thawed_worker_sends_nothing_writes_nothing_and_cannot_swallow_that(rig):
    frozen, thread = await rig.begin("gated", FIRST="1")
    eventually(lambda: rig.exists("at-effect"))
    frozen.send_signal(signal.SIGSTOP)
    successor = rig.spawn("gated")
    assert await thread.result() == {"log": [successor.pid, 1]}

    def dump(session):
        return [
            session.rows(f"SELECT * FROM {table}")
            for table in ("checkpoints", "perdure_effects", "perdure_sends")
        ]

    before = await rig.client._database.read(dump)
    rig.shell.write("go-effect", "")
    frozen.send_signal(signal.SIGCONT)
    eventually(lambda: rig.exists("first-ended"))
    frozen.terminate()
    assert frozen.wait() == 0
    assert await rig.client._database.read(dump) == before
    assert rig.desk.titles == ["one"]
    assert not rig.exists("swallowed")


@both_databases
async def test_a_send_that_lands_after_the_settle_window_is_flagged_as_a_duplicate(rig):
    rig.desk.script = ["stall"]
    frozen, thread = await rig.begin("simple")
    rig.desk.arrived.wait()
    frozen.send_signal(signal.SIGSTOP)
    rig.spawn("simple")
    assert await thread.result() == {"log": [1]}
    rig.desk.release.set()
    frozen.send_signal(signal.SIGCONT)
    eventually(lambda: "after its lease was lost" in frozen.log.read_text())
    [effect] = await thread.effects()
    assert (effect.receipt, effect.duplicates, effect.attempts) == (1, [2], 2)


async def test_a_stopping_worker_lets_a_call_under_way_finish(rig):
    rig.desk.script = ["hold"]
    worker, thread = await rig.begin("blind")
    rig.desk.arrived.wait()
    worker.terminate()
    rig.desk.release.set()
    assert worker.wait() == 0
    rig.spawn("blind")
    assert await thread.result() == {"log": [1]}


@pytest.mark.parametrize("outage", ["connections drop", "postgres restarts", "temporal is killed"])
def test_an_outage_during_the_call_does_not_repeat_it(shell, outage, mode):
    with PostgresServer() as postgres, Desk() as desk:
        desk.script = ["hold"]
        shell.variables = {"PERDURE_DATABASE_URL": postgres.new_database(), "DESK": desk.url}
        process = shell.spawn("run", FILING + "blind", "--id", "t1")
        desk.arrived.wait()
        if outage == "connections drop":
            postgres.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname LIKE 'test%'"
            )
        elif outage == "postgres restarts":
            postgres.stop()
        else:
            shell.servers()[0].kill()
        desk.release.set()
        if outage == "postgres restarts":
            postgres.start()
        assert process.wait() == 0, process.log.read_text()
    assert desk.titles == ["one"]
    assert process.log.read_text().count("✓ commit") == 1
