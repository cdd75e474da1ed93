"""Running some of a step's tasks, and working out what each one's ending means."""

import asyncio
import dataclasses
import json
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from langgraph.types import Interrupt, PregelTask

from perdure.core.errors import Refused, Unavailable
from perdure.core.interrupts import InterruptKind
from perdure.core.metrics import STEP_SECONDS
from perdure.core.task_exits import Abort, AwaitAnswer, Backoff, Blocked
from perdure.engine.pregel.helpers import is_entry_task, is_interrupt_id
from perdure.engine.pregel.inputs import describe
from perdure.engine.pregel.loop import Loop
from perdure.engine.pregel.reports import TaskReport
from perdure.engine.pregel.saved_answers import Referee
from perdure.engine.progress import Happened, Observer, Progress
from perdure.engine.results import Changes
from perdure.storage.tables import decisions, interrupts
from perdure.storage.tables.interrupts import STALE, NewInterrupt, StepInterrupts
from perdure.threads import answers


@dataclass(frozen=True)
class Ending:
    """How a task ended. With nothing set, it has finished."""

    node: str | None
    asks: Sequence[NewInterrupt] = ()
    wait: Backoff | None = None
    error: Exception | None = None
    governed: Sequence[BaseException] = ()


@dataclass(frozen=True)
class TaskRunner:
    loop: Loop
    referee: Referee
    changes: Changes
    observe: Observer

    @property
    def _asked(self) -> StepInterrupts:
        return self.referee.asked

    async def run(self, tasks: Sequence[PregelTask]) -> list[Ending]:
        limit = asyncio.Semaphore(self.loop.max_concurrency) if self.loop.max_concurrency else nullcontext()

        async def limited(task: PregelTask) -> Ending | BaseException:
            async with limit:
                try:
                    return await self._run(task)
                except (Abort, Blocked, Unavailable) as error:
                    return error  # raised below, so that no sibling is left running unattended

        ended = [await limited(tasks[0])] if len(tasks) == 1 else await asyncio.gather(*map(limited, tasks))
        positions = {task.id: position for position, task in enumerate(self.loop.due)}
        while self.referee.withdrawn:
            self.changes.add(interrupts.withdraw, self.referee.withdrawn.pop().id)
        for task, ending in zip(tasks, ended, strict=True):
            if isinstance(ending, BaseException):
                raise ending
            if ending.error is None and (ending.asks or task.id in self._asked.unclosed):
                self.changes.ask(
                    self.loop.checkpoint, task.id, positions[task.id], ending.asks, self.referee.version
                )
        return [ending for ending in ended if isinstance(ending, Ending)]

    async def _run(self, task: PregelTask) -> Ending:
        node = self.loop.name_of(task)
        if self.loop.is_finished(task):
            return Ending(node)
        if standing := self._still_unanswered(task):
            return Ending(node, self._published(standing))
        self._tell(Happened.STARTED, task)
        began = time.monotonic()
        try:
            ending = self._ending(task, await self.loop.run(task))
        except BaseException:
            self._tell(Happened.CUT_SHORT, task, time.monotonic() - began)
            raise
        seconds = time.monotonic() - began
        if not is_entry_task(task):
            STEP_SECONDS.labels(self.changes.attempt.thread.run.graph, node).observe(seconds)
        if not ending.error and not ending.wait:
            self._void_outdated_grants(task)
        stopped = (
            Happened.STOPPED if ending.asks else Happened.CUT_SHORT if ending.wait else Happened.FINISHED
        )
        self._tell(Happened.FAILED if ending.error else stopped, task, seconds)
        return dataclasses.replace(ending, asks=self._published(ending.asks))

    def _still_unanswered(self, task: PregelTask) -> list[NewInterrupt]:
        """The task's questions, if none has been answered. Running it would only ask them again."""
        unclosed, standing = self._asked.unclosed.get(task.id, []), self._asked.standing
        asks = self._asks(task, self.loop.asked(task))
        if own := [
            NewInterrupt(id, task.name, None)
            for id in unclosed
            if InterruptKind.of(id) is not InterruptKind.QUESTION
        ]:
            asks = [ask for ask in asks if ask.id in unclosed] + own
        are_as_recorded = all(ask.id in standing and standing[ask.id].version != STALE for ask in asks)
        return (
            asks if are_as_recorded and self._asked.answers.keys().isdisjoint(ask.id for ask in asks) else []
        )

    def _ending(self, task: PregelTask, report: TaskReport) -> Ending:
        node, halts = self.loop.name_of(task), report.effects.halts
        for trouble in (*halts, report.error):
            if isinstance(trouble, Abort | Blocked | Unavailable):
                raise trouble
        if self.loop.is_finished(task):
            return Ending(node)
        if report.error:
            return self._after_error(task, report, report.error)
        asks = self._asks(task, report.interrupts)
        for ask in asks:
            self.referee.withdraw_if_outdated(ask.id, ask.value)
        sound = all(is_interrupt_id(ask.id) and ask.id not in self._asked.answers for ask in asks)
        asks += [NewInterrupt(pause.id, pause.where, None) for pause in report.pauses]
        asks += [
            NewInterrupt(halt.interrupt_id, node, halt.value)
            for halt in halts
            if isinstance(halt, AwaitAnswer)
        ]
        wait = min(
            (halt for halt in halts if isinstance(halt, Backoff)), key=lambda w: w.seconds, default=None
        )
        if sound and (asks or wait) and not report.unanswerable:
            return Ending(node, list({ask.id: ask for ask in asks}.values()), wait)
        problem = (
            f"Node {node!r} stopped in a way that no answer can lift. Ask with "
            "langgraph.types.interrupt(), in a graph that was not compiled with checkpointer=False."
        )
        return Ending(node, error=Refused(problem))

    def _after_error(self, task: PregelTask, report: TaskReport, error: Exception) -> Ending:
        if misfits := {id: why for id, why in report.turned_down.items() if id in self._asked.answers}:
            for id, why in misfits.items():
                self.changes.add(answers.overturn, self._asked.public_id(id), describe(why))
            return Ending(self.loop.name_of(task), self._asks(task, self.loop.asked(task)))
        self.changes.release(error)
        return Ending(self.loop.name_of(task), error=error, governed=report.governed)

    def _void_outdated_grants(self, task: PregelTask) -> None:
        """A grant fits one fingerprint, so it is of no use now. This keeps it from ever coming back."""
        for id in self._asked.unclosed.get(task.id, ()):
            question = self._asked.standing.get(id)
            if question and question.kind is InterruptKind.APPROVAL and question.version == STALE:
                scope = json.loads(question.value_json)["scope"]
                if scope not in self.changes.attempt.scopes_presented:
                    self.changes.add(
                        decisions.void_unused, id, "The state was edited, and the action changed."
                    )

    def _asks(self, task: PregelTask, interrupts: Sequence[Interrupt]) -> list[NewInterrupt]:
        return [
            NewInterrupt(each.id, self.loop.name_of(task), each.value, each.response_schema)
            for each in interrupts
        ]

    def _published(self, asks: Sequence[NewInterrupt]) -> list[NewInterrupt]:
        timers = self.changes.attempt.timers
        return [
            dataclasses.replace(ask, id=self._asked.public_id(ask.id), timers=timers.get(ask.id))
            for ask in asks
        ]

    def _tell(self, what: Happened, task: PregelTask, seconds: float | None = None) -> None:
        if not is_entry_task(task):
            thread_id, node = self.changes.attempt.thread.id, self.loop.name_of(task)
            self.observe(Progress(thread_id, what, node, task.id, seconds=seconds))
