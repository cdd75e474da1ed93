"""`Client` and `Thread`: all that can be done to a thread. `python client.py` takes the client commands."""

import asyncio
import builtins
import os
import runpy
import uuid
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self, cast

from perdure.control.backend import Backend
from perdure.control.delivery import WORKER_SECONDS, Delivery, polling
from perdure.control.forks import Travel
from perdure.control.launch import Executions
from perdure.control.upgrades import Upkeep
from perdure.core.durations import Duration
from perdure.core.errors import BadValue, Invalid, PerdureError, Refused, ThreadFailed
from perdure.core.messages import ANSWER_SIGNAL, APPROVAL_PREFIX, BLOCK_PREFIX, PAUSE_PREFIX, RESUME_SIGNAL
from perdure.core.settings import load_settings
from perdure.core.types import graph_version
from perdure.core.types.limits import Budget, Timers
from perdure.core.types.migration import Finding, Migration
from perdure.core.types.replay import Checkpoint, Replay
from perdure.core.types.status import ENDED, AuditEntry, Effect, Event, Pruned, State, Status, Usage
from perdure.core.validation import StartRequest, checked_name
from perdure.replay.record import write_file
from perdure.storage.database import Session
from perdure.storage.tables import catalogue, interrupts, threads
from perdure.storage.tables.threads import Stage, ThreadRecord
from perdure.temporal.connection import configured_target
from perdure.threads import answers
from perdure.threads.answers import Answer
from perdure.threads.reports import read_audit, read_effects, read_usage
from perdure.threads.status import read_status

__all__ = ["Client", "Thread"]

_NONE: Any = object()


class Client:
    """Made by `Client.connect()` or `perdure.embedded()`. Close it, or use it in `async with`."""

    def __init__(self, _backend: Backend, /, *, _typed: bool = True) -> None:
        self._backend = _backend
        self._database = _backend.database
        self._executions = Executions(_backend)
        self._typed = _typed

    @classmethod
    async def connect(cls) -> Self:
        """Use the environment's settings. Raises `Unavailable` if Temporal or the database is away."""
        settings, target = load_settings(), configured_target()
        client = cls(await Backend.open(settings, target))
        if target is not None:
            try:
                await client._backend.temporal()
            except BaseException:
                await client.close()
                raise
        return client

    async def close(self) -> None:
        await self._backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def start(
        self,
        graph: str,
        input: Any,
        *,
        id: str | None = None,
        context: Any = None,
        config: Mapping[str, Any] | None = None,
        by: str | None = None,
        budget: Budget | None = None,
        deadline: Duration | datetime | None = None,
        timers: Timers | None = None,
    ) -> "Thread":
        """Start a thread, or attach to the one that the same request started. `by` is the requester.

        Raises `Refused` for an unknown graph, input that does not fit, or an id in use by another request.
        """
        request = StartRequest(
            uuid.uuid4().hex if id is None else id,
            graph,
            input,
            context,
            config,
            by,
            budget,
            deadline,
            timers,
        )
        queue, number = self._backend.settings.task_queue, threads.next_execution()
        await self._backend.temporal()

        def register(session: Session) -> tuple[bool, ThreadRecord]:
            existed = threads.find(session, request.thread) is not None
            return existed, threads.register(session, request, queue, number, Stage.REGISTERED)

        existed, record = await self._database.write(register)
        is_new = record.execution.number == number
        try:
            if record.stage is Stage.REGISTERED and record.state is State.RUNNING:
                await self._executions.launch(record, replace=existed)
            if is_new:
                await self._await_admission(record, input)
        except PerdureError:
            if is_new:
                await self._database.write(lambda session: threads.forget(session, record.execution))
            raise
        return Thread(self, record.id)

    def thread(self, id: str) -> "Thread":
        """A handle on a thread. Whether it exists shows when the handle is used."""
        return Thread(self, checked_name("thread id", id))

    async def list(
        self,
        *,
        state: str | None = None,
        graph: str | None = None,
        limit: int | None = None,
        owner: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> builtins.list[Status]:
        """Threads, newest first. `metadata` picks those whose config's metadata has all these entries."""
        if state is not None and state not in builtins.list(State):
            raise Refused(f"There is no state {state!r}. The states are {', '.join(State)}.")
        if limit is not None and limit < 0:
            raise Refused("The limit cannot be negative.")
        wanted = (State(state) if state else None, graph and checked_name("graph name", graph), limit)
        owner = owner and checked_name("owner's name", owner)
        records = await self._database.read(
            lambda s: threads.newest(s, *wanted, owner=owner, metadata=metadata)
        )
        records = [await self._executions.verified(r) if r.state is State.RUNNING else r for r in records]
        matching = [record for record in records if state in (None, record.state)]
        return await self._database.read(
            lambda session: [read_status(session, r, self._typed) for r in matching]
        )

    async def check(self, name: str, graph: Any) -> builtins.list[Finding]:
        """How `graph` would take each open thread of the graph called `name`. It changes nothing."""
        return await Upkeep(self._backend).check(name, graph)

    async def migrate(
        self,
        name: str,
        graph: Any,
        migration: Migration,
        *,
        ids: Collection[str] = (),
        dry_run: bool = False,
        by: str | None = None,
    ) -> builtins.list[Finding]:
        """Bring the threads of `name`, or those with these `ids`, to `graph`. Running ones are refused."""
        return await Upkeep(self._backend).migrate(name, graph, migration, ids, dry_run, by)

    async def set_retention(self, threads: Duration | None, *, keys: Duration | None = None) -> None:
        """Have a Temporal Schedule remove threads that finished this long ago. None turns it off."""
        await Upkeep(self._backend).set_retention(threads, keys)

    async def prune(
        self, older_than: Duration | None = None, *, only_checkpoints: bool = False, dry_run: bool = False
    ) -> Pruned:
        """Remove threads that finished longer ago than `older_than`, or than the retention that is set."""
        return await Upkeep(self._backend).prune(older_than, only_checkpoints, dry_run)

    async def _await_admission(self, record: ThreadRecord, input: Any) -> None:
        """If the graph's schemas have rules of their own and a worker is up, let it apply them."""
        queue, graph = record.task_queue, record.graph
        listing = await self._database.read(lambda session: catalogue.look_up(session, queue, graph))
        if listing is None or listing.shape.is_enough_for(input):
            return
        if not await self._backend.is_served(queue, graph):
            return
        async for _ in polling(WORKER_SECONDS):
            now = await self._database.read(lambda session: threads.get(session, record.id))
            if now.stage is Stage.ADMITTED:
                return
            if now.state in ENDED:
                await self._executions.closed(record.id)
                raise Refused(now.reason or "A worker turned the thread down.")


class Thread:
    """A handle on one thread. It holds no state, so any process may make one at any time."""

    def __init__(self, _client: Client, _id: str, /) -> None:
        self._client = _client
        self._database = _client._database
        self._executions = _client._executions
        self._delivery = Delivery(_client._backend, _client._executions, _id)
        self._travel = Travel(_client._backend, _id)
        self.id = _id

    def __repr__(self) -> str:
        return f"<perdure.Thread {self.id!r}>"

    async def status(self) -> Status:
        """The thread now, from the database. It needs no worker."""
        await self._executions.verified(await self._record())
        return await self._status()

    async def wait(self) -> Status:
        """Return once the thread is no longer running: it has ended, or is at rest."""
        saw_it_run, patience = False, 2
        with self._client._backend.waker.watching(self.id, only_status=True) as woken:
            while (status := await self._database.read(self._status_at_rest)) is None:
                saw_it_run = True
                try:
                    await asyncio.wait_for(woken.wait(), patience)
                except TimeoutError:
                    patience = min(patience * 2, 8)
                    await self._executions.verified(await self._record())
                woken.clear()
        if saw_it_run and status.state in ENDED and self._client._backend.is_connected:
            await self._executions.closed(self.id)  # the caller may be about to stop the only worker
        return status

    async def stream(self, *, after: int = 0, follow: bool = False) -> AsyncGenerator[Event, None]:
        """Its events with numbers above `after`: those so far, then each as it happens.

        It ends where `wait` would return. With `follow` it goes on, through answers and later turns.
        """
        if type(after) is not int or not 0 <= after < 2**62:
            raise Invalid("`after` is the number of the last event that you have, or 0 for all.")
        record = await self._executions.verified(await self._record())
        async with aclosing(self._batches(record, after, follow)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def result(self) -> Any:
        """Wait for the thread, then return what `graph.ainvoke` would, with its Python types.

        Raises `ThreadFailed` if it failed or was cancelled, and `Refused` if it has stopped for a person.
        """
        async for _ in polling():
            status = await self.wait()
            if status.state is not State.WAITING or status.interrupts:  # else it sleeps, or awaits a callback
                break
        if status.state in (State.FAILED, State.CANCELLED):
            raise ThreadFailed(f"Thread {self.id!r} is {status.state}. {status.error or status.reason}")
        if status.state is not State.COMPLETED:
            raise Refused(f"Thread {self.id!r} has no result yet: it is {status.state}. {status.reason}")
        try:
            return await self._database.read(lambda session: threads.read_value(session, self.id, "result"))
        except BadValue as error:
            raise BadValue(
                f"The result cannot be read here: {error}. `status().result` has it as JSON."
            ) from None

    async def answer(
        self, interrupt_id: str, value: Any, *, by: str | None = None, roles: Collection[str] = ()
    ) -> None:
        """Answer an open interrupt. Sending the winning answer again succeeds.

        Raises `Refused` if another answer won, the id is not open, or the value does not fit the schema.
        """
        if not isinstance(interrupt_id, str) or interrupt_id.startswith(PAUSE_PREFIX):
            raise Refused("Name the question by its id, which is `interrupt.id` in the thread's status.")
        await self._delivery.send(ANSWER_SIGNAL, interrupt_id, value, by, roles)

    async def approve(
        self,
        interrupt_id: str,
        *,
        by: str,
        roles: Collection[str] = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """Approve a guarded effect, with `arguments` in place of those of the same name."""
        value = {"decision": "edit", "arguments": dict(arguments)} if arguments else {"decision": "approve"}
        await self.answer(_an_approval(interrupt_id), value, by=by, roles=roles)

    async def reject(
        self, interrupt_id: str, *, by: str, roles: Collection[str] = (), reason: str | None = None
    ) -> None:
        """Turn a guarded effect down. Its node gets `Rejected`, and a tool's model is told the reason."""
        await self.answer(
            _an_approval(interrupt_id), {"decision": "reject", "reason": reason}, by=by, roles=roles
        )

    async def resume(self, *, by: str | None = None) -> None:
        """Go on after a pause or a static breakpoint, or look again at what has blocked the thread."""
        record = await self._record()
        if record.stopping or record.obstacle:
            await self._delivery.order(RESUME_SIGNAL, {}, by)
            return
        pauses = [question for question in await self._unanswered() if question.is_pause]
        if not pauses or record.state in ENDED:
            hint = f" {record.reason}" if record.state is State.BLOCKED else ""
            hint = " Answer its question instead." if (await self._status()).interrupts else hint
            raise Refused(f"Thread {self.id!r} is {record.state}, not paused.{hint}")
        for pause in pauses:
            await self._delivery.send(RESUME_SIGNAL, pause.id, None, by)

    async def pause(self, *, by: str | None = None, reason: str | None = None) -> None:
        """Ask the thread to stop where it is, until `resume`. `wait` returns once it has."""
        await self._delivery.order("pause", {"reason": reason}, by)

    async def update(
        self, values: Mapping[str, Any] | None = None, *, message: str | None = None, by: str | None = None
    ) -> None:
        """Change the state of a thread at rest: `values` through its reducers, or add a user's `message`."""
        body = {"values": dict(values) if isinstance(values, Mapping) else values, "message": message}
        await self._delivery.until_applied(await self._delivery.order("update", body, by))

    async def cancel(self, *, by: str | None = None, reason: str | None = None) -> None:
        """Ask the thread to stop for good. It undoes nothing. `wait` returns once it has stopped."""
        await self._delivery.order("cancel", {"reason": reason}, by)

    async def compensate(self, *, by: str | None = None) -> None:
        """Start undoing an ended thread's effects, the latest first. `wait` returns once that is over."""
        await self._delivery.order("compensate", {}, by)

    async def send(
        self,
        input: Any,
        *,
        request_id: str | None = None,
        if_busy: Literal["reject", "enqueue", "interrupt"] = "reject",
        by: str | None = None,
    ) -> int:
        """Give the thread a new turn, and return its number. The same `request_id` again adds nothing."""
        body = {"input": input, "request_id": request_id, "if_busy": if_busy}
        return cast(int, (await self._delivery.order("send", body, by)).number)

    async def callback(self, name: str, value: Any = None, *, by: str | None = None) -> None:
        """Give `perdure.wait_for(name)` its value. It is kept if it comes before the wait."""
        await self._delivery.order("callback", {"name": name, "value": value}, by)

    async def set_budget(self, budget: Budget, *, agent: str | None = None, by: str | None = None) -> None:
        """Set these limits, and leave the others. A thread that they had blocked goes on."""
        version, agents = (await self._record()).version, {each.agent for each in await self.usage()}
        known = await self._database.read(lambda session: graph_version.load(session, version))
        if agent not in agents and known and agent not in known.names:
            raise Refused(f"The graph has no node {agent!r}, so there is no such agent.")
        await self._delivery.order("budget", {"budget": budget, "agent": agent}, by)

    async def set_deadline(self, deadline: Duration | datetime | None, *, by: str | None = None) -> None:
        """A time from now, a moment, or None for no deadline."""
        await self._delivery.order("deadline", {"deadline": deadline}, by)

    async def usage(self) -> list[Usage]:
        """What the thread, and each agent with a budget, has used and may use."""
        return await self._database.read(lambda session: read_usage(session, threads.get(session, self.id)))

    async def delete(self) -> None:
        """Remove a thread that has ended, with its checkpoints, artifacts and history. Business keys stay."""
        await self._record()
        pruner = await Upkeep(self._client._backend).pruner()
        if (await self._executions.verified(await self._record())).state in ENDED:
            await self._executions.closed(self.id)
        await pruner.delete(self.id)

    async def effects(self) -> list[Effect]:
        """The ledger's entries for this thread, oldest first."""
        return await self._database.read(lambda session: read_effects(session, threads.get(session, self.id)))

    async def audit(self) -> list[AuditEntry]:
        """Who decided what, and each refusal, oldest first."""
        return await self._database.read(lambda session: read_audit(session, threads.get(session, self.id)))

    async def resolve(self, effect: str, *, done: bool, receipt: Any = _NONE, by: str | None = None) -> None:
        """Record what a person found out about an unknown or conflicting effect, named by its id or key.

        If it is `done`, the effect returns `receipt`. If not, it is sent.
        """
        if not done and receipt is not _NONE:
            raise Refused("An effect that was not done has no receipt.")
        named = [each for each in await self.effects() if effect in (each.id, each.key)]
        if len(named) != 1:
            raise Refused(f"Name one effect of thread {self.id!r} by its id, which `perdure effects` shows.")
        if named[0].state not in ("unknown", "conflict"):
            raise Refused(
                f"That effect is {named[0].state}. Only an unknown or conflicting one can be resolved."
            )
        ruling = {"done": done} if receipt is _NONE else {"done": done, "receipt": receipt}
        ended = (await self._record()).state in ENDED
        blocks = await self._database.read(
            lambda session: interrupts.blocks_on(session, self.id, named[0].id)
        )
        if ended:
            answer = Answer(uuid.uuid4().hex, BLOCK_PREFIX + named[0].id, ruling, by)
            await self._database.write(
                lambda session: answers.resolve_afterwards(session, self.id, named[0].id, answer)
            )
        elif not blocks:
            raise Refused(
                "Perdure is still finding out about that effect. If it cannot, the thread will block."
            )
        for block in () if ended else blocks:
            await self._delivery.send(ANSWER_SIGNAL, block.id, ruling, by)

    async def retry(self) -> None:
        """Continue a failed or cancelled thread from its checkpoint. Finished tasks do not run again."""
        before = await self._record()
        await self._client._backend.temporal()
        before = await self._executions.verified(before, trust_absence=True)
        number = threads.next_execution(after=before.execution.number)
        record = await self._database.write(lambda session: threads.reopen(session, self.id, number))
        await self._delivery.launch(record)

    async def history(self) -> list[Checkpoint]:
        """Its checkpoints, oldest first, with those of its subgraphs."""
        return (await self._travel.timeline()).history()

    async def values(self, checkpoint: str | int | None = None) -> dict[str, Any]:
        """Its state as JSON data: now, or at a checkpoint's id or a step."""
        timeline = await self._travel.timeline()
        return timeline.state(timeline.named(checkpoint))

    async def fork(
        self,
        checkpoint: str | int | None = None,
        *,
        id: str | None = None,
        values: Mapping[str, Any] | None = None,
        effects: Literal["reuse", "anew"] | None = None,
        by: str | None = None,
    ) -> "Thread":
        """Start a new thread from a checkpoint's id or a step, with `values` put through the reducers.

        Raises `Refused`, naming them, if effects would happen again and `effects` does not say what to do.
        """
        await self._client._backend.temporal()
        record, existed = await self._travel.fork(checkpoint, id, values, effects, by)
        if record.stage is Stage.REGISTERED and record.state is State.RUNNING:
            await self._delivery.launch(record, replace=existed)
        return Thread(self._client, record.id)

    async def export(self, path: str | os.PathLike[str]) -> None:
        """Write its history, checkpoints and ledger to one file, for `perdure.replay_export`."""
        await asyncio.to_thread(write_file, await self._travel.record(), Path(path))

    async def replay(self, graph: Any = None, *, execute: bool = False) -> Replay:
        """Replay both of its records and compare them. `graph` defaults to the one that this process serves.

        With `execute` the nodes run again, which repeats model calls and any undeclared side effect.
        """
        return await self._travel.replay(graph, execute)

    async def _record(self) -> ThreadRecord:
        return await self._database.read(lambda session: threads.get(session, self.id))

    def _batches(self, record: ThreadRecord, after: int, follow: bool) -> AsyncGenerator[list[Event], None]:
        return self._client._backend.following.batches(record, after, follow, self._executions.verified)

    async def _status(self) -> Status:
        typed = self._client._typed
        return await self._database.read(
            lambda session: read_status(session, threads.get(session, self.id), typed)
        )

    def _status_at_rest(self, session: Session) -> Status | None:
        if (record := threads.get(session, self.id)).state is State.RUNNING:
            return None
        status = read_status(session, record, self._client._typed)
        return None if status.state is State.RUNNING else status

    async def _unanswered(self) -> list[interrupts.InterruptRecord]:
        return await self._database.read(lambda session: interrupts.unanswered(session, self.id))


def _an_approval(interrupt_id: str) -> str:
    if not str(interrupt_id).startswith(APPROVAL_PREFIX):
        raise Refused(
            f"An approval's id starts with {APPROVAL_PREFIX!r}. Use `answer` for a node's own question."
        )
    return interrupt_id


if __name__ == "__main__":
    runpy.run_module("perdure", run_name="__main__")
