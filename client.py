"""`Client` and `Thread`: all that can be done to a thread. `python client.py` takes the client commands."""

import asyncio
import builtins
import os
import runpy
import uuid
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import aclosing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, cast

from perdure.control import delivery, launch, reconciler, retention, runs, upgrades, waits
from perdure.control.backend import Backend
from perdure.core.codec.decoding import decode
from perdure.core.durations import Duration
from perdure.core.errors import BadValue, Invalid, Refused, ThreadFailed
from perdure.core.interrupts import InterruptKind
from perdure.core.messages import ANSWER_SIGNAL, RESUME_SIGNAL
from perdure.core.settings import load_settings
from perdure.core.types.limits import Budget, Timers
from perdure.core.types.migration import Finding, Migration
from perdure.core.types.replay import Checkpoint, Replay
from perdure.core.types.status import ENDED, AuditEntry, Effect, Event, Pruned, State, Status, Usage
from perdure.core.types.thread import ThreadRecord
from perdure.core.validation import NewAnswer, StartRequest, checked_name
from perdure.replay.api import record_of, replay_thread
from perdure.replay.record import write_file
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, results, threads, versions
from perdure.storage.tables.requests import Request
from perdure.temporal.connection import configured_target
from perdure.threads import answers
from perdure.threads.reports import read_audit, read_effects, read_usage
from perdure.threads.status import read_status

__all__ = ["Client", "Thread"]

_NONE: Any = object()


class Client:
    """Made by `Client.connect()` or `perdure.embedded()`. Close it, or use it in `async with`."""

    def __init__(self, _backend: Backend, /, *, _typed: bool = True) -> None:
        self._backend = _backend
        self._database = _backend.database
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
        await runs.start(self._backend, request)
        return Thread(self, request.thread)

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
        records = [
            await reconciler.reconcile(self._backend, r) if r.state is State.RUNNING else r for r in records
        ]
        matching = [record for record in records if state in (None, record.state)]
        return await self._database.read(
            lambda session: [read_status(session, r, self._typed) for r in matching]
        )

    async def check(self, name: str, graph: Any) -> builtins.list[Finding]:
        """How `graph` would take each open thread of the graph called `name`. It changes nothing."""
        return await upgrades.check(self._backend, name, graph)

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
        return await upgrades.migrate(self._backend, name, graph, migration, ids, dry_run, by)

    async def set_retention(self, threads: Duration | None, *, keys: Duration | None = None) -> None:
        """Have a Temporal Schedule remove threads that finished this long ago. None turns it off."""
        await retention.set_policy(self._backend, threads, keys)

    async def prune(
        self, older_than: Duration | None = None, *, only_checkpoints: bool = False, dry_run: bool = False
    ) -> Pruned:
        """Remove threads that finished longer ago than `older_than`, or than the retention that is set."""
        return await retention.prune(
            self._backend, older_than, only_checkpoints=only_checkpoints, dry_run=dry_run
        )


class Thread:
    """A handle on one thread. It holds no state, so any process may make one at any time."""

    def __init__(self, _client: Client, _id: str, /) -> None:
        self._client, self._backend, self._database = _client, _client._backend, _client._database
        self.id = _id

    def __repr__(self) -> str:
        return f"<perdure.Thread {self.id!r}>"

    async def status(self) -> Status:
        """The thread now, from the database. It needs no worker."""
        await self._reconciled()
        return await self._status()

    async def wait(self) -> Status:
        """Return once the thread is no longer running: it has ended, or is at rest."""
        return await self._wait(lambda status: True)

    async def stream(self, *, after: int = 0, follow: bool = False) -> AsyncGenerator[Event, None]:
        """Its events with numbers above `after`: those so far, then each as it happens.

        It ends where `wait` would return. With `follow` it goes on, through answers and later turns.
        """
        if type(after) is not int or not 0 <= after < 2**62:
            raise Invalid("`after` is the number of the last event that you have, or 0 for all.")
        record = await self._reconciled()
        async with aclosing(self._batches(record, after, follow)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def result(self) -> Any:
        """Wait for the thread, then return what `graph.ainvoke` would, with its Python types.

        Raises `ThreadFailed` if it failed or was cancelled, and `Refused` if it has stopped for a person.
        """
        # A thread that waits with no interrupt is asleep, or awaits a callback.
        status = await self._wait(lambda now: now.state is not State.WAITING or bool(now.interrupts))
        if status.state in (State.FAILED, State.CANCELLED):
            raise ThreadFailed(f"Thread {self.id!r} is {status.state}. {status.error or status.reason}")
        if status.state is not State.COMPLETED:
            raise Refused(f"Thread {self.id!r} has no result yet: it is {status.state}. {status.reason}")
        try:
            return await self._database.read(lambda s: decode(results.encoded_result(s, self.id) or b""))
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
        if not isinstance(interrupt_id, str) or InterruptKind.of(interrupt_id) is InterruptKind.BREAKPOINT:
            raise Refused("Name the question by its id, which is `interrupt.id` in the thread's status.")
        await delivery.answer(self._backend, self.id, ANSWER_SIGNAL, interrupt_id, value, by, roles)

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
        if record.lifecycle.is_held:
            await self._request(RESUME_SIGNAL, {}, by)
            return
        pauses = [
            question for question in await self._unanswered() if question.kind is InterruptKind.BREAKPOINT
        ]
        if not pauses or record.state in ENDED:
            hint = f" {record.lifecycle.reason}" if record.state is State.BLOCKED else ""
            hint = " Answer its question instead." if (await self._status()).interrupts else hint
            raise Refused(f"Thread {self.id!r} is {record.state}, not paused.{hint}")
        for pause in pauses:
            await delivery.answer(self._backend, self.id, RESUME_SIGNAL, pause.id, None, by)

    async def pause(self, *, by: str | None = None, reason: str | None = None) -> None:
        """Ask the thread to stop where it is, until `resume`. `wait` returns once it has."""
        await self._request("pause", {"reason": reason}, by)

    async def update(
        self, values: Mapping[str, Any] | None = None, *, message: str | None = None, by: str | None = None
    ) -> None:
        """Change the state of a thread at rest: `values` through its reducers, or add a user's `message`."""
        body = {"values": dict(values) if isinstance(values, Mapping) else values, "message": message}
        await delivery.await_update(self._backend, self.id, await self._request("update", body, by))

    async def cancel(self, *, by: str | None = None, reason: str | None = None) -> None:
        """Ask the thread to stop for good. It undoes nothing. `wait` returns once it has stopped."""
        await self._request("cancel", {"reason": reason}, by)

    async def compensate(self, *, by: str | None = None) -> None:
        """Start undoing an ended thread's effects, the latest first. `wait` returns once that is over."""
        await self._request("compensate", {}, by)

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
        return cast(int, (await self._request("send", body, by)).number)

    async def callback(self, name: str, value: Any = None, *, by: str | None = None) -> None:
        """Give `perdure.wait_for(name)` its value. It is kept if it comes before the wait."""
        await self._request("callback", {"name": name, "value": value}, by)

    async def set_budget(self, budget: Budget, *, agent: str | None = None, by: str | None = None) -> None:
        """Set these limits, and leave the others. A thread that they had blocked goes on."""
        version, agents = (await self._record()).code.version, {each.agent for each in await self.usage()}
        known = await self._database.read(lambda session: versions.load(session, version))
        if agent not in agents and known and agent not in known.names:
            raise Refused(f"The graph has no node {agent!r}, so there is no such agent.")
        await self._request("budget", {"budget": budget, "agent": agent}, by)

    async def set_deadline(self, deadline: Duration | datetime | None, *, by: str | None = None) -> None:
        """A time from now, a moment, or None for no deadline."""
        await self._request("deadline", {"deadline": deadline}, by)

    async def usage(self) -> list[Usage]:
        """What the thread, and each agent with a budget, has used and may use."""
        return await self._database.read(lambda session: read_usage(session, threads.get(session, self.id)))

    async def delete(self) -> None:
        """Remove a thread that has ended, with its checkpoints, artifacts and history. Business keys stay."""
        await self._record()
        await self._backend.temporal()
        if (await self._reconciled()).state in ENDED:
            await launch.await_close(self._backend, self.id)
        await retention.delete(self._backend, self.id)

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
            lambda session: interrupts.about_effect(session, self.id, named[0].id)
        )
        if ended:
            answer = NewAnswer(uuid.uuid4().hex, InterruptKind.EFFECT.prefix + named[0].id, ruling, by)
            await self._database.write(
                lambda session: answers.resolve_after_end(session, self.id, named[0].id, answer)
            )
        elif not blocks:
            raise Refused(
                "Perdure is still finding out about that effect. If it cannot, the thread will block."
            )
        for block in () if ended else blocks:
            await delivery.answer(self._backend, self.id, ANSWER_SIGNAL, block.id, ruling, by)

    async def retry(self) -> None:
        """Continue a failed or cancelled thread from its checkpoint. Finished tasks do not run again."""
        await runs.retry(self._backend, self.id)

    async def history(self) -> list[Checkpoint]:
        """Its checkpoints, oldest first, with those of its subgraphs."""
        return (await runs.timeline(self._backend, self.id)).history()

    async def values(self, checkpoint: str | int | None = None) -> dict[str, Any]:
        """Its state as JSON data: now, or at a checkpoint's id or a step."""
        timeline = await runs.timeline(self._backend, self.id)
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
        return Thread(
            self._client, await runs.fork(self._backend, self.id, checkpoint, id, values, effects, by)
        )

    async def export(self, path: str | os.PathLike[str]) -> None:
        """Write its history, checkpoints and ledger to one file, for `perdure.replay_export`."""
        await asyncio.to_thread(write_file, await record_of(self._backend, self.id), Path(path))

    async def replay(self, graph: Any = None, *, execute: bool = False) -> Replay:
        """Replay both of its records and compare them. `graph` defaults to the one that this process serves.

        With `execute` the nodes run again, which repeats model calls and any undeclared side effect.
        """
        return await replay_thread(self._backend, self.id, graph, execute)

    async def _record(self) -> ThreadRecord:
        return await self._backend.thread(self.id)

    async def _reconciled(self) -> ThreadRecord:
        return await reconciler.reconcile(self._backend, await self._record())

    async def _request(self, kind: str, body: dict[str, Any], by: str | None) -> Request:
        return await delivery.request(self._backend, self.id, kind, body, by)

    def _batches(self, record: ThreadRecord, after: int, follow: bool) -> AsyncGenerator[list[Event], None]:
        return self._backend.streams.batches(
            record, after, follow, partial(reconciler.reconcile, self._backend)
        )

    async def _status(self) -> Status:
        typed = self._client._typed
        return await self._database.read(
            lambda session: read_status(session, threads.get(session, self.id), typed)
        )

    async def _wait(self, is_over: Callable[[Status], bool]) -> Status:
        def once_over(session: Session) -> Status | None:
            if (record := threads.get(session, self.id)).state is State.RUNNING:
                return None
            status = read_status(session, record, self._client._typed)
            return status if status.state is not State.RUNNING and is_over(status) else None

        status, has_waited = await waits.until_status(self._backend, self.id, once_over)
        if has_waited and status.state in ENDED and self._backend.is_connected:
            await launch.await_close(
                self._backend, self.id
            )  # the caller may be about to stop the only worker
        return status

    async def _unanswered(self) -> list[interrupts.InterruptRecord]:
        return await self._database.read(lambda session: interrupts.unanswered(session, self.id))


def _an_approval(interrupt_id: str) -> str:
    if InterruptKind.of(str(interrupt_id)) is not InterruptKind.APPROVAL:
        raise Refused("An approval's id starts with 'approval:'. Use `answer` for a node's own question.")
    return interrupt_id


if __name__ == "__main__":
    runpy.run_module("perdure", run_name="__main__")
