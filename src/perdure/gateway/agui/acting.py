"""Doing what a request asks: start the thread, send a turn, or answer. Each is safe to do twice."""

import time
from dataclasses import dataclass

from ag_ui.core import ResumeEntry, RunAgentInput

from perdure.core.codec.digest import digest
from perdure.core.errors import Invalid, Refused, Unknown
from perdure.core.interrupts import InterruptKind
from perdure.core.lifecycle import Stage
from perdure.core.text import brief
from perdure.core.types.shape import Shape
from perdure.core.types.status import ENDED, State
from perdure.core.types.thread import ThreadRecord
from perdure.core.validation import StartRequest, checked_name
from perdure.gateway.agui import resumes
from perdure.gateway.agui.planning import Planner
from perdure.gateway.context import Reached, Visitor
from perdure.storage.database import Session
from perdure.storage.tables import agui_runs, catalogue, events, interrupts, threads
from perdure.storage.tables.agui_runs import Run


class Declined(Refused):
    """The request is sound, but the thread will not have it. The client is told by a RUN_ERROR."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


@dataclass(frozen=True)
class Actor:
    visitor: Visitor
    graph: str
    request: RunAgentInput

    async def run(self, *, is_rejoining: bool) -> tuple[Reached, Run]:
        visitor, database = self.visitor, self.visitor.client._database
        thread_id, run_id = self.request.thread_id, checked_name("run id", self.request.run_id)
        record = await visitor.find(thread_id)
        if record or is_rejoining or self.request.resume:
            visitor.reach(thread_id, record)
        if record and record.run.graph != self.graph:
            raise Refused(
                f"Thread {thread_id!r} belongs to the graph {record.run.graph!r}. Use another threadId."
            )
        planner = Planner(self.request, await self._shape())
        run = await database.read(lambda session: agui_runs.find(session, thread_id, run_id))
        if run is None and is_rejoining:
            raise Unknown(f"Thread {thread_id!r} has no run {run_id!r} to rejoin. Leave out Last-Event-ID.")
        if run and run.asks != planner.asks and not is_rejoining:
            raise Refused(f"The runId {run_id!r} has been used for another request. Give each its own.")

        if run is None and not self.request.resume and await self._is_start(first := planner.first(), record):
            config = visitor.config_for(thread_id, None)
            await visitor.client.start(
                self.graph, first.input, id=thread_id, config=config, by=visitor.caller.name
            )
            first.input, first.ends_from = None, 1
            run = await self._keep(first)
        at = visitor.reach(thread_id, await visitor.find(thread_id))
        if run is None:
            may_edit = at.record.state in ENDED and not self.request.resume
            run = await self._keep(
                await database.read(lambda s: planner.later(s, at.record, may_edit=may_edit))
            )
        if run.ends_from is None:
            try:
                run = await self._keep(await self._act(at, run))
            except Exception:
                await database.write(lambda session: agui_runs.forget(session, thread_id, run_id))
                raise
        return at, run

    async def _shape(self) -> Shape:
        backend, name = self.visitor.client._backend, checked_name("graph name", self.graph)
        try:
            listing = await backend.database.read(
                lambda s: catalogue.look_up(s, backend.settings.task_queue, name)
            )
        except Refused as refusal:
            raise Unknown(refusal.reason) from None
        if listing is None:
            raise Unknown(f"Unknown graph {name!r}. No worker has served any yet: start `perdure worker`.")
        return listing.shape

    async def _is_start(self, first: Run, record: ThreadRecord | None) -> bool:
        """Also if a twin of this request has started the thread, and has not yet recorded its run."""
        if record is None or record.lifecycle.stage is Stage.REJECTED:
            return True
        again = StartRequest(
            record.id, self.graph, first.input, None, self.visitor.config_for(record.id, None)
        )
        if record.info.fingerprint != again.fingerprint:
            return False

        def is_unclaimed(session: Session) -> bool:
            return not agui_runs.latest_turn(session, record.id) or bool(
                agui_runs.find(session, record.id, self.request.run_id)
            )

        return await self.visitor.client._database.read(is_unclaimed)

    async def _keep(self, run: Run) -> Run:
        def keep(session: Session) -> Run:
            thread = threads.get(session, self.request.thread_id, lock=True)
            return agui_runs.keep(session, thread.id, self.request.run_id, run)

        return await self.visitor.client._database.write(keep)

    async def _act(self, at: Reached, run: Run) -> Run:
        if run.input is not None:
            at.require_steering()
        has_answered = is_about_to_expire = False
        for entry in self.request.resume or ():
            try:
                outcome = await _resume(at, entry)
            except (Refused, ValueError) as refusal:
                raise Declined("answer_refused", str(refusal)) from None
            has_answered, is_about_to_expire = (
                has_answered or outcome == "done",
                is_about_to_expire or outcome == "expired",
            )
            if outcome == "unknown":
                run.warnings.append(
                    f"There is no interrupt '{brief(entry.interrupt_id, 80)}', so it was skipped."
                )
        if run.input is not None:
            run.turn, run.input = await self._send(at, run, may_queue=has_answered), None
        status = await at.client._database.read(lambda s: events.latest(s, at.record.id, events.STATUS))
        assert status is not None
        run.ends_from = status.number + (
            is_about_to_expire and status.data["state"] == State.WAITING and status.number <= run.after
        )
        return run

    async def _send(self, at: Reached, run: Run, *, may_queue: bool) -> int:
        if may_queue and (await at.thread.status()).stopping:
            await at.thread.wait()
        try:
            return await at.thread.send(
                run.input,
                request_id=digest("ag-ui", self.request.run_id),
                if_busy="enqueue" if may_queue else "reject",
                by=at.caller.name,
            )
        except Refused as refusal:
            status = await at.thread.status()
            if status.state in ENDED:
                raise Invalid(refusal.reason) from None
            if not status.interrupts:
                raise Declined(
                    "busy", f"The thread is {status.state}. Send this again once it has finished."
                ) from None
            ids = brief(", ".join(each.id for each in status.interrupts))
            told = f"A message is no answer, and was not taken. Resume these interrupts first: {ids}."
            raise Declined("interrupt_open", told) from None


async def _resume(at: Reached, entry: ResumeEntry) -> str:
    """Returns done, expired, closed or unknown."""
    thread, name, is_cancelled = at.thread, at.caller.name, entry.status == "cancelled"
    status = await thread.status()
    if entry.interrupt_id.startswith(resumes.PAUSED):
        at.require_steering()
        told = await at.client._database.read(
            lambda session: events.latest(session, thread.id, events.STATUS)
        )
        if (
            not told
            or status.state is not State.PAUSED
            or entry.interrupt_id != f"{resumes.PAUSED}{told.number}"
        ):
            return "closed"  # so that it cannot lift a later pause
        await (thread.cancel(by=name) if is_cancelled else thread.resume(by=name))
        return "done"

    id = brief(entry.interrupt_id)
    question = await at.client._database.read(lambda session: interrupts.find(session, thread.id, id))
    if question is None or not InterruptKind.of(id).is_listed:
        return "unknown"
    if is_cancelled and not any(each.id == id for each in status.interrupts):
        return "closed"
    if is_cancelled and question.expires_at is not None and question.expires_at <= time.time():
        return "expired"
    if is_cancelled and not resumes.is_verdict_on(question):
        at.require_steering()
        await thread.cancel(by=name, reason="Its question was dismissed")  # no value would be a true answer
    elif status.stopping != "cancel":
        value = resumes.as_answer(question, False if is_cancelled else entry.payload)
        await thread.answer(id, value, by=name, roles=at.caller.roles)
    return "done"
