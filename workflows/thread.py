"""The life of a thread."""

import asyncio
from typing import Any, NoReturn

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.core import messages as m
from perdure.core.messages import Ended, Kind, Outcome, Start, Suspended
from perdure.core.types.status import State
from perdure.workflows.calls import bookkeeping, within
from perdure.workflows.leases import Leases
from perdure.workflows.search_attributes import SearchAttributes
from perdure.workflows.signal_queue import as_text
from perdure.workflows.signals import Signals
from perdure.workflows.step import Step

_PLAN = Outcome(kind=Kind.NEXT)
"""A step with no work is one that plans from the database: the checkpoint, and any order to stop or edit."""
_ENDINGS = {Kind.COMPLETED: State.COMPLETED, Kind.FAILED: State.FAILED, Kind.CANCELLED: State.CANCELLED}
_LAST_NOTICES_SECONDS = 600


@workflow.defn(name=m.WORKFLOW)
class PerdureThread(Signals):
    _start: Start
    _leases: Leases
    _index: SearchAttributes

    @workflow.run
    async def run(self, *arguments: Any) -> dict[str, Any]:
        """Temporal's cancellation is taken as one more signal, so that nothing below is cut short by it."""
        life = asyncio.create_task(self._live(arguments))
        while not life.done():
            try:
                await workflow.wait_condition(life.done)
            except asyncio.CancelledError:
                self._inbox.receive_cancellation()
        return life.result()

    async def _live(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        if (start := _as_start(arguments)) is None:
            return await self._register(arguments)
        self._begin(start)
        outcome = _PLAN
        while outcome.kind not in _ENDINGS:
            if outcome.kind is Kind.ADRIFT:
                return await self._rejoin()
            if outcome.kind is Kind.HALTED or outcome is _PLAN:
                await self._inbox.catch_up()
            if self._has_grown_long():
                self._continue_as_new()
            outcome = await self._step(outcome)
        return await self._finish(outcome)

    async def _step(self, plan: Outcome) -> Outcome:
        """Run the step's tasks, and rest whenever all that are left need an answer."""
        self._leases.seconds = plan.lease_seconds or self._leases.seconds
        self._index.show(State.RUNNING)
        step = Step(self._leases, plan, self._inbox, self._index)
        while (outcome := await step.run()).kind is Kind.STOPPED:
            if not await self._rest(step):
                return _PLAN
        return outcome

    async def _rest(self, step: Step) -> bool:
        """Hold no worker until the step can go on (True), or there is reason to plan again."""
        inbox, request = self._inbox, m.Suspend(execution=self._start.execution, awaiting=step.awaiting)
        self._parked = parked = await bookkeeping(m.SUSPEND, request, Suspended, self._leases.seconds)
        inbox.note_answered(parked.answered)
        self._index.show(parked.state)

        def is_woken() -> bool:
            return parked.wake or inbox.says_wake or inbox.says_stop

        await workflow.wait_condition(lambda: is_woken() or step.can_go_on() or self._has_grown_long())
        if is_woken() or step.can_go_on():
            self._parked = Suspended(state=State.RUNNING, questions=self._open_questions())
            self._index.show(State.RUNNING)
        return step.can_go_on() and not is_woken()

    async def _finish(self, outcome: Outcome) -> dict[str, Any]:
        """Record the end. Then go on to the next turn if there is one, or else close."""
        inbox, start = self._inbox, self._start
        request = m.Finish(
            execution=start.execution,
            state=_ENDINGS[outcome.kind],
            reason=outcome.reason,
            show_result=start.show_result,
        )
        ended = await bookkeeping(m.FINISH, request, Ended, self._leases.seconds)
        if ended.next is None:
            self._ended = ended
            self._index.show(ended.state)
            inbox.timers.wind_up()
            await within(
                _LAST_NOTICES_SECONDS,
                "last notices",
                lambda: not inbox.timers.agenda.has_notices or bool(inbox.next_turn),
            )
            await workflow.wait_condition(lambda: inbox.is_empty)
        if (turn := ended.next or inbox.next_turn) or inbox.was_reset:
            self._continue_as_new(execution=turn or start.execution, parked=None)
        return self._close(succeeded=outcome.kind is Kind.COMPLETED)

    async def _rejoin(self) -> dict[str, Any]:
        """After a reset: take the thread up where the database has it, or close if it is completed."""
        request = m.Rejoin(execution=self._start.execution, show_result=self._start.show_result)
        ended = await bookkeeping(m.REJOIN, request, Ended, self._leases.seconds)
        if ended.next:
            self._continue_as_new(execution=ended.next, parked=None)
        self._ended = ended
        await workflow.wait_condition(lambda: self._inbox.is_empty)
        return self._close(succeeded=ended.state is State.COMPLETED)

    async def _register(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """A start from a stock Temporal client: store the request, then move to the graph's own queue."""
        info = workflow.info()
        execution = m.Execution(thread=info.workflow_id, number=int(workflow.time() * 1e6))
        request = m.Register(
            id=info.first_execution_run_id,
            execution=execution,
            task_queue=info.task_queue,
            body=as_text(arguments),
        )
        try:
            registered = await bookkeeping(m.REGISTER, request, m.Registered, lease=10)
        except ActivityError as error:
            self._ended = Ended(state=State.FAILED, reason=getattr(error.cause, "message", str(error)))
            return self._close(succeeded=False)
        start = registered.start
        self._graph, self._ended = start.graph, registered.ended
        if self._ended:
            return self._close(succeeded=self._ended.state is State.COMPLETED)
        if self._inbox.is_cancelled:
            self._begin(start)
            return await self._finish(Outcome(kind=Kind.CANCELLED, reason="Cancelled by a Temporal client."))
        workflow.continue_as_new(
            start.model_copy(update={"inbox": self._inbox.hand_over()}),
            task_queue=m.graph_queue(info.task_queue, start.graph),
            task_timeout=start.task_timeout,
        )

    def _begin(self, start: Start) -> None:
        self._start, self._leases, self._graph = start, Leases(start), start.graph
        self._parked, self._index = start.parked or self._parked, SearchAttributes(start.graph)
        self._inbox.open(start)

    def _has_grown_long(self) -> bool:
        """A run that is being cancelled stays, so that Temporal shows it as cancelled."""
        return workflow.info().is_continue_as_new_suggested() and not self._inbox.is_cancelled

    def _continue_as_new(self, **changes: Any) -> NoReturn:
        """Only between steps. The next run finds its place, and any answers, in the database."""
        carried = {
            "sequence": self._leases.sequence,
            "lease_seconds": self._leases.seconds,
            "parked": self._parked,
            "inbox": self._inbox.hand_over(),
            "signals": self._inbox.signals,
            "agenda": self._inbox.timers.agenda,
        }
        workflow.continue_as_new(
            self._start.model_copy(update=carried | changes), task_timeout=self._start.task_timeout
        )

    def _close(self, *, succeeded: bool) -> dict[str, Any]:
        assert self._ended is not None
        if succeeded:
            return self.status()
        if self._ended.state is State.CANCELLED and self._inbox.is_cancelled:
            raise asyncio.CancelledError
        raise ApplicationError(self._ended.reason or "Failed.", type="ThreadFailed", non_retryable=True)


def _as_start(arguments: tuple[Any, ...]) -> Start | None:
    try:
        return Start.model_validate(arguments[0]) if len(arguments) == 1 else None
    except ValidationError:
        return None
