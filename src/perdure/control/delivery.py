"""Getting a client's answer or order to its thread, and the verdict back."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Any

from perdure.control.backend import Backend
from perdure.control.launch import Executions
from perdure.core.errors import PerdureError, Refused, Unavailable
from perdure.core.types.status import ENDED, State
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, threads
from perdure.storage.tables import requests as request_table
from perdure.storage.tables.requests import NewRequest, Request
from perdure.storage.tables.threads import Stage, ThreadRecord
from perdure.threads import answers, requests
from perdure.threads.answers import Answer, Verdict, VerdictKind

WORKER_SECONDS = 3
"""How long to wait for a check that only a worker, with the graph's code, can make."""
AUTHORIZER_WAIT_SECONDS = 15
UPDATE_SECONDS = 10


@dataclass(frozen=True)
class Delivery:
    backend: Backend
    executions: Executions
    thread_id: str

    async def send(
        self, signal: str, question_id: str, value: Any, by: str | None, roles: Collection[str] = ()
    ) -> None:
        """Store, signal, then decide. In this order an accepted answer always wakes the workflow."""
        answer, database = Answer(uuid.uuid4().hex, question_id, value, by, roles), self.backend.database
        verdict = await database.write(lambda session: answers.submit(session, self.thread_id, answer))
        if verdict is None:
            try:
                verdict = await self._signal_and_decide(signal, answer)
            except PerdureError as error:
                reason = str(error)  # the answer is refused for this, unless it got through after all
                verdict = await database.write(
                    lambda s: answers.decide_finally(s, self.thread_id, answer.id, reason)
                )
                if verdict.reason == reason:
                    raise
        if verdict.settles:
            verdict = await self._await_validation(answer, verdict)
        if verdict.kind is VerdictKind.REFUSED:
            raise Refused(verdict.reason or "Refused.")

    async def order(self, kind: str, body: dict[str, Any], by: str | None) -> Request:
        """As `send`. An order that gives an ended thread more to do also launches its workflow."""
        new, database, thread_id = (
            NewRequest(uuid.uuid4().hex, kind, body, by),
            self.backend.database,
            self.thread_id,
        )
        before = await self._record()
        await self.backend.temporal()
        launches, number = (
            kind in ("send", "compensate"),
            threads.next_execution(after=before.execution.number + 1),
        )
        before = await self.executions.verified(before) if launches else before

        def decide(session: Session, objection: str | None = None) -> tuple[Request, ThreadRecord]:
            request_table.submit(session, thread_id, new)
            decided = requests.decide(session, thread_id, new.id, objection=objection, execution=number)
            return decided, threads.get(session, thread_id)

        try:
            # A queued turn needs no signal: the workflow finds it as the turn before it ends.
            if not launches or body.get("if_busy") == "interrupt":
                await database.write(lambda session: request_table.submit(session, thread_id, new))
                await self._signal_order(new)
        except PerdureError as error:
            reason = str(error)
            if (await database.write(lambda session: decide(session, reason)))[0].refusal:
                raise
        order, after = await database.write(decide)
        if order.refusal:
            raise Refused(order.refusal)
        if launches and after.stage is Stage.REGISTERED and after.state is State.RUNNING:
            await self.launch(after)
        return order

    async def launch(self, thread: ThreadRecord, *, replace: bool = True) -> None:
        try:
            await self.executions.launch(thread, replace=replace)
        except PerdureError as error:
            await self.executions.write_off(thread, f"It did not start. {error}")
            raise

    async def until_applied(self, update: Request) -> None:
        """Only a worker has the reducers. If one is up, wait for it to apply the update or turn it down."""
        record, database = await self._record(), self.backend.database
        if record.state in ENDED or not await self.backend.is_served(record.task_queue, record.graph):
            return
        async for _ in polling(UPDATE_SECONDS):
            now = await database.read(lambda session: request_table.find(session, self.thread_id, update.id))
            if now and now.refusal:
                raise Refused(now.refusal)
            if (
                now is None
                or now.stage != request_table.RequestStage.QUEUED
                or (await self._record()).obstacle
            ):
                return

    async def _signal_order(self, order: NewRequest) -> None:
        if (await self._record()).state in ENDED:
            return
        if not await self.executions.signal(self.thread_id, order.kind, {"order_id": order.id}):
            now = await self.executions.verified(await self._record(), trust_absence=order.kind == "cancel")
            if now.state not in ENDED and now.stage is not Stage.REGISTERED:
                raise self._no_workflow()

    def _no_workflow(self) -> Refused:
        return Refused(
            f"Thread {self.thread_id!r} has no open workflow in Temporal. Check the TEMPORAL_* settings; "
            "if they are right, retry the thread and send this again."
        )

    async def _signal_and_decide(self, signal: str, answer: Answer) -> Verdict:
        database = self.backend.database
        if not await self.executions.signal(self.thread_id, signal, {"answer_id": answer.id}):
            await self.executions.verified(await self._record())
            raise self._no_workflow()
        if verdict := await database.write(
            lambda session: answers.decide(session, self.thread_id, answer.id)
        ):
            return verdict
        async for _ in polling(AUTHORIZER_WAIT_SECONDS):
            if verdict := await database.read(
                lambda session: answers.verdict_on(session, self.thread_id, answer.id)
            ):
                return verdict
        raise Unavailable(
            "No worker is up to ask the authorizer, so the answer was not taken. Start one first."
        )

    async def _await_validation(self, answer: Answer, verdict: Verdict) -> Verdict:
        """A response_schema's own validators run in the node, which may still turn the answer down."""

        def look(session: Session) -> tuple[bool, Verdict]:
            question = interrupts.find(session, self.thread_id, verdict.interrupt_id)
            pending = question and question.schema is not None and not question.closed
            running = threads.get(session, self.thread_id).state is State.RUNNING
            return bool(pending and running), answers.verdict_on(
                session, self.thread_id, answer.id
            ) or verdict

        pending, latest = await self.backend.database.read(look)
        if pending:
            record = await self._record()
            if await self.backend.is_served(record.task_queue, record.graph):
                async for _ in polling(WORKER_SECONDS):
                    pending, latest = await self.backend.database.read(look)
                    if not pending or latest.kind is VerdictKind.REFUSED:
                        break
        return latest

    async def _record(self) -> ThreadRecord:
        return await self.backend.database.read(lambda session: threads.get(session, self.thread_id))


async def polling(seconds: float = float("inf")) -> AsyncIterator[None]:
    """Ticks ever more slowly, so that the last pause adds about a twentieth to the wait."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        yield
        await asyncio.sleep(min(max(waited / 20, 0.01), 0.25))
