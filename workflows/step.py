"""One step of the graph: its activities, side by side, each until it is done or needs an answer."""

import asyncio
from collections.abc import Sequence

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.core.messages import Kind, Outcome, Work
from perdure.workflows.calls import MAX_LOST_ATTEMPTS, Leases, SearchAttributes, is_up_to_date, within
from perdure.workflows.signal_queue import SignalQueue

_Work = Work | None


class Step:
    """Schedules one activity for each `Work` of a plan, or one that plans if there is none."""

    def __init__(
        self, leases: Leases, plan: Outcome, signals: SignalQueue, attributes: SearchAttributes
    ) -> None:
        self._leases, self._signals, self._attributes = leases, signals, attributes
        self._running: list[asyncio.Task[tuple[_Work, Outcome]]] = []
        self._stopped: list[tuple[_Work, tuple[str, ...]]] = []
        self._is_ending = False
        planned: Sequence[_Work] = plan.next or [None]
        self._slots = asyncio.Semaphore(plan.concurrency or len(planned))
        for work in planned:
            self._start(work)

    @property
    def awaiting(self) -> tuple[str, ...]:
        return tuple(id for _, ids in self._stopped for id in ids)

    def can_go_on(self) -> bool:
        return any(self._signals.has_answer(ids) for _, ids in self._stopped)

    async def run(self) -> Outcome:
        """Work until the step is over, or is off, or all that is left of it needs an answer (STOPPED)."""
        last = Outcome(kind=Kind.STOPPED)
        while self._running or self.can_go_on():
            await workflow.wait_condition(
                lambda: self._signals.must_stop or self.can_go_on() or any(t.done() for t in self._running)
            )
            if self._signals.must_stop:
                return await self._end(Outcome(kind=Kind.HALTED))
            for task in [task for task in self._running if task.done()]:
                self._running.remove(task)
                work, last = task.result()
                if last.kind in (Kind.FAILED, Kind.HALTED, Kind.ADRIFT):
                    return await self._end(last)
                if last.kind is Kind.STOPPED:
                    self._stopped.append((work, last.awaiting))
            for work, ids in [each for each in self._stopped if self._signals.has_answer(each[1])]:
                self._stopped.remove((work, ids))
                self._signals.take_answers(ids)
                self._start(work)
        return Outcome(kind=Kind.STOPPED) if self._stopped else last

    async def _end(self, outcome: Outcome) -> Outcome:
        """Start nothing more, and wait for what is running. Those that must stop see that for themselves."""
        self._is_ending = True
        # A sibling of a failed task may be half-way through a payment, so it gets a lease to finish.
        if outcome.kind is Kind.FAILED and not await within(self._leases.seconds, "grace", self._is_idle):
            for task in self._running:
                task.cancel()
        await workflow.wait_condition(self._is_idle)
        return outcome

    def _is_idle(self) -> bool:
        return all(task.done() for task in self._running)

    def _start(self, work: _Work) -> None:
        self._running.append(asyncio.create_task(self._do(work)))

    async def _do(self, work: _Work) -> tuple[_Work, Outcome]:
        faults = 0
        while True:
            outcome = await self._attempt(work, faults)
            self._signals.timers.note(outcome.agenda)
            self._attributes.note(outcome)
            if outcome.moved:
                work, faults = outcome.reached if outcome.reached and is_up_to_date() else None, 0
            if outcome.kind is not Kind.AGAIN:
                return work, outcome
            faults += outcome.is_fault
            await within(max(outcome.delay, 0.001), "backoff", lambda: self._is_ending)

    async def _attempt(self, work: _Work, faults: int) -> Outcome:
        async with self._slots:
            if self._is_ending:
                return Outcome(kind=Kind.HALTED)
            try:
                return await self._leases.advance(work, faults)
            except ActivityError as error:
                return Outcome(kind=Kind.FAILED, reason=_why_lost(work, error))


def _why_lost(work: _Work, error: ActivityError) -> str:
    cause = error.cause
    if isinstance(cause, ApplicationError) and cause.non_retryable:
        return cause.message
    what = f"Node {work.node!r}" if work else "The graph"
    return f"{what} lost its worker or its database {MAX_LOST_ATTEMPTS} times. The last time: {cause}"
