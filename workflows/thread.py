"""The life of a thread."""

import asyncio
import json
from contextlib import suppress
from typing import Any, NoReturn

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from perdure import _messages as m
from perdure._messages import Ended, Kind, Outcome, Parked, Start
from perdure._status import State
from perdure.workflows.calls import bookkeeping, start_bookkeeping
from perdure.workflows.inbox import Inbox, as_text
from perdure.workflows.leases import Leases
from perdure.workflows.step import Step

_RUNNING = Parked(state=State.RUNNING)


@workflow.defn(name=m.WORKFLOW)
class PerdureThread:
    def __init__(self) -> None:
        self._inbox = Inbox()
        self._graph: str | None = None
        self._parked = _RUNNING
        self._ended: Ended | None = None

    @workflow.run
    async def run(self, *arguments: Any) -> dict[str, Any]:
        start = _as_start(arguments)
        if start is None:
            return await self._register(arguments)
        self._graph, self._parked = start.graph, start.parked or _RUNNING
        self._inbox.open(start.execution, start.lease_seconds, start.inbox)
        try:
            outcome = await self._work(start)
        except asyncio.CancelledError:
            await self._finish(start, State.CANCELLED, "Cancelled through Temporal.")
            raise
        await self._finish(
            start, State.COMPLETED if outcome.kind is Kind.COMPLETED else State.FAILED, outcome.reason
        )
        return self._conclude()

    async def _register(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """A start from a stock Temporal client: store the request, then move to the graph's own queue."""
        info = workflow.info()
        execution = m.Execution(thread=info.workflow_id, number=int(workflow.time() * 1e6))
        request = m.Register(execution=execution, task_queue=info.task_queue, body=as_text(arguments))
        registering = start_bookkeeping(m.REGISTER, request, m.Registered, lease=10)
        cancelled = await _outlast_cancellation(registering)
        try:
            registered = registering.result()
        except ActivityError as error:
            self._ended = Ended(state=State.FAILED, reason=getattr(error.cause, "message", str(error)))
            return self._conclude()
        start = registered.start
        self._graph, self._ended = start.graph, registered.ended
        if self._ended:
            return self._conclude()
        if cancelled:
            self._inbox.open(start.execution, start.lease_seconds, ())
            await self._finish(start, State.CANCELLED, "Cancelled through Temporal.")
            raise asyncio.CancelledError
        self._continue_as_new(start, Leases(start), m.graph_queue(info.task_queue, start.graph))

    async def _work(self, start: Start) -> Outcome:
        """Step by step to the end. A step with no work is one that plans from the checkpoint."""
        outcome, leases = Outcome(kind=Kind.NEXT), Leases(start)
        while outcome.kind not in (Kind.COMPLETED, Kind.FAILED):
            if workflow.info().is_continue_as_new_suggested():
                self._continue_as_new(start, leases)
            leases.seconds = outcome.lease_seconds or leases.seconds
            step = Step(leases, outcome, self._inbox)
            try:
                while (outcome := await step.run()).kind is Kind.STOPPED:
                    await self._wait_for_answer(start, step, leases)
                # A sibling of a failed task may be half-way through a payment, so let it finish if it can.
                await step.halt(grace=leases.seconds)
            except asyncio.CancelledError:
                await step.halt()
                raise
        return outcome

    async def _wait_for_answer(self, start: Start, step: Step, leases: Leases) -> None:
        request = m.Park(execution=start.execution, awaiting=step.awaiting)
        self._parked = await bookkeeping(m.PARK, request, Parked, leases.seconds)
        self._inbox.note_answered(self._parked.answered)
        await workflow.wait_condition(
            lambda: step.can_go_on() or workflow.info().is_continue_as_new_suggested()
        )
        if not step.can_go_on():
            self._continue_as_new(start, leases)
        self._parked = Parked(state=State.RUNNING, questions=self._open_questions())

    async def _finish(self, start: Start, state: State, reason: str | None) -> None:
        request = m.Finish(
            execution=start.execution, state=state, reason=reason, show_result=start.show_result
        )
        finishing = start_bookkeeping(m.FINISH, request, Ended, start.lease_seconds)
        await _outlast_cancellation(finishing)
        self._ended = finishing.result()
        with suppress(asyncio.CancelledError):
            await self._inbox.drain()

    def _conclude(self) -> dict[str, Any]:
        assert self._ended is not None
        if self._ended.state is not State.COMPLETED:
            raise ApplicationError(self._ended.reason or "Failed.", type="ThreadFailed", non_retryable=True)
        return self.status()

    def _continue_as_new(self, start: Start, leases: Leases, task_queue: str | None = None) -> NoReturn:
        """Only between activities. The next run finds its place, and any answers, in the database."""
        kept = {"sequence": leases.sequence, "lease_seconds": leases.seconds, "parked": self._parked}
        carried = start.model_copy(update={**kept, "inbox": self._inbox.hand_over()})
        workflow.continue_as_new(carried, task_queue=task_queue, task_timeout=start.task_timeout)

    def _open_questions(self) -> tuple[m.OpenQuestion, ...]:
        return tuple(each for each in self._parked.questions if not self._inbox.has_answer([each.id]))

    def _receive(self, name: str, arguments: tuple[Any, ...]) -> None:
        pauses = tuple(each.id for each in self._open_questions() if each.id.startswith(m.PAUSE_PREFIX))
        self._inbox.receive(name, arguments, pauses)

    @workflow.signal(name=m.ANSWER_SIGNAL)
    def answer(self, *arguments: Any) -> None:
        """`{"interrupt_id": ..., "value": ..., "by": ...}`"""
        self._receive(m.ANSWER_SIGNAL, arguments)

    @workflow.signal(name=m.RESUME_SIGNAL)
    def resume(self, *arguments: Any) -> None:
        """Go past the static breakpoint at which the thread is paused. Optionally `{"by": ...}`."""
        self._receive(m.RESUME_SIGNAL, arguments)

    @workflow.query
    def status(self) -> dict[str, Any]:
        now = self._ended or self._parked
        questions = () if self._ended else self._open_questions()
        return {
            "id": workflow.info().workflow_id,
            "graph": self._graph,
            "state": now.state.value,
            "reason": now.reason,
            "interrupts": [
                _shown(q) for q in questions if not q.id.startswith((m.PAUSE_PREFIX, m.BLOCK_PREFIX))
            ],
            "blocked": [_shown(q) for q in questions if q.id.startswith(m.BLOCK_PREFIX)],
            "last_signal_refused": self._inbox.last_refusal,
            "result": json.loads(self._ended.result) if self._ended and self._ended.result else None,
        }


def _shown(question: m.OpenQuestion) -> dict[str, Any]:
    return {"id": question.id, "node": question.node, "value": json.loads(question.value or m.TOO_LARGE)}


def _as_start(arguments: tuple[Any, ...]) -> Start | None:
    try:
        return Start.model_validate(arguments[0]) if len(arguments) == 1 else None
    except ValidationError:
        return None


async def _outlast_cancellation(activity: "asyncio.Future[Any]") -> bool:
    """Wait for `activity` whatever happens. Returns whether the workflow was cancelled meanwhile."""
    cancelled = False
    while not activity.done():
        try:
            await workflow.wait_condition(activity.done)
        except asyncio.CancelledError:
            cancelled = True
    return cancelled
