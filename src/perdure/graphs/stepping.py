"""One activity's visit to a thread: run its part of a step, and say what comes next.

Everything is derived from the database. So a visit that is made again, after a crash or after it
succeeded, runs no finished task and gives the same outcome. All that it writes is behind its lease.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.config import get_config
from langgraph.types import PregelTask

from perdure._errors import PerdureError, Refused, Unavailable
from perdure._halts import Abort, LeaseLost
from perdure._messages import Advance, Kind, Outcome
from perdure._settings import Settings
from perdure._text import brief
from perdure.approvals.authority import Authority
from perdure.effects.crashes import CrashHook, Point
from perdure.effects.scope import Attempt, drain
from perdure.graphs import internals
from perdure.graphs.carrying import Carrier
from perdure.graphs.failures import explain, node_gone
from perdure.graphs.faults import passing_fault
from perdure.graphs.inputs import Graph, check_input, describe
from perdure.graphs.internals import Loop
from perdure.graphs.planning import plan
from perdure.graphs.progress import Happened, Observer, Progress
from perdure.graphs.running import Changes, Ending, TaskRunner
from perdure.graphs.served import BrokenFactory, ServedGraph, config_for
from perdure.storage import questions, threads
from perdure.storage.checkpoints import Checkpoints
from perdure.storage.database import Database, Session
from perdure.storage.leases import WHOLE, Lease, Token
from perdure.storage.questions import Ask, StepQuestions
from perdure.storage.requests import Options
from perdure.storage.store import DatabaseStore
from perdure.storage.threads import Stage, ThreadRecord


class Superseded(PerdureError):
    """A later attempt has the work, or the thread is not open in this database."""


@dataclass(frozen=True)
class Stepper:
    """Runs one graph's threads."""

    graph: ServedGraph
    database: Database
    settings: Settings
    authority: Authority
    observe: Observer
    crash: CrashHook

    async def advance(self, request: Advance, attempt_number: int, clock_lead: float) -> Outcome:
        """`clock_lead` is how far Temporal's clock is ahead of ours, as it is when a test skips time."""
        work, execution = request.work, request.execution
        slot = WHOLE if work is None or work.whole else work.share
        lease = Lease(execution.thread, slot, Token(execution.number, request.sequence, attempt_number))
        try:
            attempt = Attempt(
                database=self.database,
                lease=lease,
                thread=await self.database.write(lambda session: self._claim(session, lease)),
                authority=self.authority,
                protected_nodes=self.graph.protections.nodes,
                protected_tools=self.graph.protections.tools,
                clock=lambda: time.time() + clock_lead,
                lease_seconds=self.settings.lease_seconds,
                max_attempts=self.settings.max_attempts,
                crash=self.crash,
            )
            return await _sparing_effects(attempt, _Visit(self, request, attempt))
        except LeaseLost as lost:
            raise Superseded(str(lost)) from None
        except Abort as abort:
            raise Unavailable(str(abort)) from None

    def _claim(self, session: Session, lease: Lease) -> ThreadRecord:
        thread = threads.find(session, lease.thread_id, lock=True)
        if thread is None:
            raise Superseded(
                f"Thread {lease.thread_id!r} is not in this worker's database, {self.database.name}. "
                "Clients and workers need the same PERDURE_DATABASE_URL, or the same PERDURE_HOME."
            )
        lease.claim(session)
        return thread


async def _sparing_effects(attempt: Attempt, visit: "_Visit") -> Outcome:
    """If cancelled, give effects under way a lease to finish: one cut short has an unknown outcome."""
    running = asyncio.ensure_future(visit.run())
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        attempt.ended = attempt.ended or Abort("The attempt was cancelled.")
        with suppress(TimeoutError):
            await asyncio.wait_for(drain(attempt.in_flight), attempt.lease_seconds)
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        raise


@dataclass(frozen=True)
class _Loaded:
    options: Options
    saved: CheckpointTuple | None
    input: Any
    questions: StepQuestions


class _Visit:
    def __init__(self, stepper: Stepper, request: Advance, attempt: Attempt) -> None:
        self._stepper, self._request, self._attempt = stepper, request, attempt
        self._database, self._thread = stepper.database, attempt.thread
        self._checkpoints = Checkpoints(stepper.database, attempt.write)
        self._asked = StepQuestions({}, {})
        self._changes = Changes(self._thread.id)
        self._node = request.work.node if request.work else None
        self._moved = False

    async def run(self) -> Outcome:
        try:
            loaded = await self._database.read(self._load)
            # A factory's graph may be kept, and the store with it, so that one is not behind this lease.
            opened = self._stepper.graph.open(self._thread.id, loaded.options, DatabaseStore(self._database))
            async with opened as graph:
                outcome = await self._enter(loaded, graph)
        except Unavailable:
            raise
        except Exception as error:
            # Not a node's doing: a reducer, a schema, a factory, the recursion limit or a stored value.
            self._changes.pending.clear()
            final = [] if isinstance(error, BrokenFactory) else [error]
            outcome = self._after_errors([Ending(self._node, error=error, governed=final)])
        if pending := self._changes.pending:
            await self._write(lambda session: [change(session) for change in pending])
        if self._request.work and outcome.kind in (Kind.DONE, Kind.NEXT, Kind.COMPLETED):
            self._attempt.reach(Point.AFTER_CHECKPOINT, self._request.work.node)
        return outcome.model_copy(update={"moved": self._moved})

    async def _write(self, change: Any) -> None:
        await self._database.offload(lambda: self._attempt.write(change))

    def _load(self, session: Session) -> _Loaded:
        thread_id = self._thread.id
        options = threads.read_options(session, thread_id)
        saved = self._checkpoints.load(session, {"configurable": {"thread_id": thread_id}})
        if saved is None:
            return _Loaded(options, None, threads.read_value(session, thread_id, "input"), self._asked)
        return _Loaded(
            options, saved, None, questions.at_checkpoint(session, thread_id, saved.checkpoint["id"])
        )

    async def _enter(self, loaded: _Loaded, graph: Graph) -> Outcome:
        thread, self._asked = self._thread, loaded.questions
        checkpoint = loaded.saved.checkpoint["id"] if loaded.saved else None
        if checkpoint is None:
            try:
                check_input(thread.graph, graph, loaded.input, loaded.options.context)
            except Refused as refusal:
                self._stepper.graph.forget(thread.id)
                self._changes.pending.append(lambda session: threads.reject(session, thread.execution))
                return self._fail(refusal.reason, refusal.reason)
        beginning = thread.stage is not Stage.ADMITTED
        if beginning:
            await self._write(lambda session: threads.admit(session, thread.execution, checkpoint))
        entry = internals.Entry(
            graph=graph,
            attempt=self._attempt,
            checkpoints=self._checkpoints,
            store=DatabaseStore(self._database, self._attempt.write) if graph.store is None else graph.store,
            config=config_for(thread.id, loaded.options),
            context=loaded.options.context,
            saved=loaded.saved,
            input=loaded.input,
            answers=self._asked.answers,
            afresh=beginning or bool(self._asked.answers) or checkpoint == thread.retried_at,
            write_custom=self._write_custom,
        )
        async with internals.open_loop(entry) as loop:
            carrier = Carrier(self._database, entry, loop, thread.id)
            await carrier.pick_up()
            await loop.saved()
            return await self._do_part(loop) or await self._go_on(loop, carrier)

    async def _do_part(self, loop: Loop) -> Outcome | None:
        """The tasks that this activity was scheduled for. None if it may go on to close the step."""
        work = self._request.work
        if missing := loop.missing_nodes():
            raise node_gone(missing[0])
        if work is None:
            return None
        self._moved = work.checkpoint != loop.checkpoint  # an earlier attempt closed the step
        if not self._moved:
            tasks = [task for task in loop.due[work.share :: work.of] if work.task in (None, task.id)]
            if not tasks:
                raise node_gone(work.node)
            if not work.whole:
                loop.narrow(tasks)
            if stop := await self._run_tasks(loop, tasks):
                return stop
        return None if work.whole else Outcome(kind=Kind.DONE)

    async def _go_on(self, loop: Loop, carrier: Carrier) -> Outcome:
        while True:
            if pause := loop.pause():
                self._changes.add(questions.ask, loop.checkpoint, "", 0, [Ask(pause.id, pause.where, None)])
                return Outcome(kind=Kind.STOPPED, awaiting=(pause.id,))
            loop.require_steps_left()
            if not loop.due:
                self._changes.add(threads.keep_result, carrier.storable(loop.output()))
                return Outcome(kind=Kind.COMPLETED)
            if not all(map(loop.is_finished, loop.due)):
                if not carrier.is_holding and not all(map(internals.is_entry_task, loop.due)):
                    return plan(loop, together=carrier.is_needed)
                if stop := await self._run_tasks(loop, loop.due):
                    return stop
            loop.close_step()
            carrier.hand_on()
            await loop.saved()
            self._moved, self._node, self._asked = self._request.work is not None, None, StepQuestions({}, {})

    async def _run_tasks(self, loop: Loop, tasks: Sequence[PregelTask]) -> Outcome | None:
        """None once all of `tasks` have finished."""
        endings = await TaskRunner(loop, self._asked, self._changes, self._stepper.observe).run(tasks)
        if failed := [ending for ending in endings if ending.error]:
            return self._after_errors(failed)
        if waits := [(each.wait.seconds, each.node or "", str(each.wait)) for each in endings if each.wait]:
            seconds, node, why = min(waits)
            self._tell_retry(node, f"{why} in {seconds:.0f} s")
            return Outcome(kind=Kind.AGAIN, delay=seconds, is_fault=False)
        awaiting = tuple(ask.id for ending in endings for ask in ending.asks)
        return Outcome(kind=Kind.STOPPED, awaiting=awaiting) if awaiting else None

    def _after_errors(self, endings: Sequence[Ending]) -> Outcome:
        attempt, most = 1 if self._moved else self._request.faults + 1, self._stepper.settings.max_attempts
        retries = []
        for ending in endings:
            assert ending.error is not None
            fault = passing_fault(ending.error, ending.governed)
            if fault is None or attempt >= most:
                return self._fail(*explain(ending.node, ending.error, attempt if fault else 1))
            retries.append((fault.delay(attempt - 1), ending.node or "", describe(ending.error)))
        delay, node, cause = max(retries)
        self._tell_retry(node, f"{cause}; attempt {attempt + 1} of {most} in {delay:.0f} s")
        return Outcome(kind=Kind.AGAIN, delay=delay, reason=cause)

    def _fail(self, reason: str, error: str) -> Outcome:
        self._changes.add(threads.keep_error, error)
        return Outcome(kind=Kind.FAILED, reason=brief(reason, 1000))

    def _tell_retry(self, node: str, detail: str) -> None:
        self._stepper.observe(Progress(self._thread.id, Happened.RETRYING, node, detail=detail))

    def _write_custom(self, value: Any) -> None:
        try:
            node = get_config()["metadata"]["langgraph_node"]
        except (RuntimeError, KeyError):  # called from a thread of the node's own
            node = self._node
        self._stepper.observe(Progress(self._thread.id, Happened.CUSTOM, node or "", detail=value))
