"""`Client` and `Thread`: all that can be done to a thread. `python client.py` takes the client commands."""

import asyncio
import builtins
import runpy
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from perdure._backend import Backend
from perdure._errors import BadValue, PerdureError, Refused, ThreadFailed
from perdure._executions import Executions
from perdure._messages import ANSWER_SIGNAL, PAUSE_PREFIX, RESUME_SIGNAL, graph_queue
from perdure._settings import load_settings
from perdure._status import ENDED, State, Status
from perdure._temporal.connection import configured_target
from perdure.storage import answers, catalogue, questions, threads
from perdure.storage.answers import Answer, Ruling, Verdict
from perdure.storage.database import Session
from perdure.storage.requests import Request, checked_name
from perdure.storage.statuses import read_status
from perdure.storage.threads import Stage, ThreadRecord

__all__ = ["Client", "Thread"]

_WORKER_SECONDS = 3
"""How long to wait for a check that only a worker, with the graph's code, can make."""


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
    ) -> "Thread":
        """Start a thread, or attach to the one that the same request started.

        Raises `Refused` for an unknown graph, input that does not fit, or an id in use by another request.
        """
        request = Request(uuid.uuid4().hex if id is None else id, graph, input, context, config)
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
        self, *, state: str | None = None, graph: str | None = None, limit: int | None = None
    ) -> builtins.list[Status]:
        """Threads, newest first."""
        if state is not None and state not in builtins.list(State):
            raise Refused(f"There is no state {state!r}. The states are {', '.join(State)}.")
        if limit is not None and limit < 0:
            raise Refused("The limit cannot be negative.")
        wanted = (State(state) if state else None, graph and checked_name("graph name", graph), limit)
        records = await self._database.read(lambda session: threads.newest(session, *wanted))
        records = [await self._executions.verified(r) if r.state is State.RUNNING else r for r in records]
        matching = [record for record in records if state in (None, record.state)]
        return await self._database.read(
            lambda session: [read_status(session, r, self._typed) for r in matching]
        )

    async def _await_admission(self, record: ThreadRecord, input: Any) -> None:
        """If the graph's schemas have rules of their own and a worker is up, let it apply them."""
        queue, graph = record.task_queue, record.graph
        listing = await self._database.read(lambda session: catalogue.look_up(session, queue, graph))
        if listing is None or listing.shape.is_enough_for(input):
            return
        if not await self._backend.is_served(graph_queue(queue, graph)):
            return
        async for _ in _polling(_WORKER_SECONDS):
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
        self.id = _id

    def __repr__(self) -> str:
        return f"<perdure.Thread {self.id!r}>"

    async def status(self) -> Status:
        """The thread now, from the database. It needs no worker."""
        await self._executions.verified(await self._record())
        return await self._status()

    async def wait(self) -> Status:
        """Return once the thread is no longer running: it has ended, or has stopped for a person."""
        next_check, saw_it_run = time.monotonic() + 2, False
        async for _ in _polling():
            record = await self._record()
            if time.monotonic() > next_check:
                record, next_check = await self._executions.verified(record), time.monotonic() + 2
            if (
                record.state is not State.RUNNING
                and (status := await self._status()).state is not State.RUNNING
            ):
                break
            saw_it_run = True
        if saw_it_run and status.state in ENDED and self._client._backend.is_connected:
            await self._executions.closed(self.id)  # the caller may be about to stop the only worker
        return status

    async def result(self) -> Any:
        """Wait for the thread, then return what `graph.ainvoke` would, with its Python types.

        Raises `ThreadFailed` if it failed or was cancelled, and `Refused` if it has stopped for a person.
        """
        status = await self.wait()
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

    async def answer(self, interrupt_id: str, value: Any, *, by: str | None = None) -> None:
        """Answer an open interrupt. Sending the winning answer again succeeds.

        Raises `Refused` if another answer won, the id is not open, or the value does not fit the schema.
        """
        if not isinstance(interrupt_id, str) or interrupt_id.startswith(PAUSE_PREFIX):
            raise Refused("Name the question by its id, which is `interrupt.id` in the thread's status.")
        answer = Answer(uuid.uuid4().hex, interrupt_id, value, by)
        verdict = await self._deliver(ANSWER_SIGNAL, answer)
        if verdict.ruling is Ruling.ACCEPTED:
            verdict = await self._await_validation(answer, verdict)
        if verdict.ruling is Ruling.REFUSED:
            raise Refused(verdict.reason or "Refused.")

    async def resume(self, *, by: str | None = None) -> None:
        """Go past the static breakpoint at which the thread is paused."""
        record = await self._record()
        asked = await self._database.read(lambda session: questions.unanswered(session, self.id))
        pauses = [question for question in asked if question.is_pause]
        if not pauses or record.state in ENDED:
            hint = " Answer its question instead." if record.state is State.WAITING else ""
            raise Refused(f"Thread {self.id!r} is {record.state}, not paused.{hint}")
        for pause in pauses:
            verdict = await self._deliver(RESUME_SIGNAL, Answer(uuid.uuid4().hex, pause.id, None, by))
            if verdict.ruling is Ruling.REFUSED:
                raise Refused(verdict.reason or "Refused.")

    async def retry(self) -> None:
        """Continue a failed or cancelled thread from its checkpoint. Finished tasks do not run again."""
        before = await self._record()
        await self._client._backend.temporal()
        before = await self._executions.verified(before, trust_absence=True)
        number = threads.next_execution(after=before.execution.number)
        record = await self._database.write(lambda session: threads.reopen(session, self.id, number))
        try:
            await self._executions.launch(record, replace=True)
        except PerdureError as error:
            await self._executions.write_off(record, f"The retry did not start. {error}")
            raise

    async def _record(self) -> ThreadRecord:
        return await self._database.read(lambda session: threads.get(session, self.id))

    async def _status(self) -> Status:
        typed = self._client._typed
        return await self._database.read(
            lambda session: read_status(session, threads.get(session, self.id), typed)
        )

    async def _deliver(self, signal: str, answer: Answer) -> Verdict:
        """Store, signal, then decide. In this order an accepted answer always wakes the workflow."""
        verdict = await self._database.write(lambda session: answers.submit(session, self.id, answer))
        if verdict:
            return verdict
        try:
            if not await self._executions.signal(self.id, signal, {"answer_id": answer.id}):
                await self._executions.verified(await self._record())
                raise Refused(
                    f"Thread {self.id!r} has no open workflow in Temporal. Check the TEMPORAL_* settings; "
                    "if they are right, retry the thread and answer again."
                )
        except PerdureError as error:
            reason = str(error)
            verdict = await self._database.write(lambda s: answers.abandon(s, self.id, answer.id, reason))
            if verdict.reason == reason:
                raise
            return verdict
        return await self._database.write(lambda session: answers.decide(session, self.id, answer.id))

    async def _await_validation(self, answer: Answer, verdict: Verdict) -> Verdict:
        """A response_schema's own validators run in the node, which may still turn the answer down."""

        def look(session: Session) -> tuple[bool, Verdict]:
            question = questions.find(session, self.id, verdict.question_id)
            pending = question and question.schema is not None and not question.closed
            running = threads.get(session, self.id).state is State.RUNNING
            return bool(pending and running), answers.verdict_on(session, self.id, answer.id)

        pending, latest = await self._database.read(look)
        if pending:
            record = await self._record()
            if await self._client._backend.is_served(graph_queue(record.task_queue, record.graph)):
                async for _ in _polling(_WORKER_SECONDS):
                    pending, latest = await self._database.read(look)
                    if not pending or latest.ruling is Ruling.REFUSED:
                        break
        return latest


async def _polling(seconds: float = float("inf")) -> AsyncIterator[None]:
    """Ticks ever more slowly, so that the last pause adds about a twentieth to the wait."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        yield
        await asyncio.sleep(min(max(waited / 20, 0.01), 0.25))


if __name__ == "__main__":
    runpy.run_module("perdure", run_name="__main__")
