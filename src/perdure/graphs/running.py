"""Running some of a step's tasks, and working out what each one's ending means."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec

from langgraph.types import Interrupt, PregelTask

from perdure._errors import Refused, Unavailable
from perdure._halts import Abort, Hold, Wait
from perdure._messages import is_perdures_own
from perdure.effects.guarding import RejectedCall
from perdure.graphs import internals
from perdure.graphs.faults import causes
from perdure.graphs.inputs import describe
from perdure.graphs.internals import Loop, TaskReport
from perdure.graphs.progress import Happened, Observer, Progress
from perdure.storage import answers, decisions, ledger, questions
from perdure.storage.database import Session
from perdure.storage.questions import Ask, StepQuestions

P = ParamSpec("P")


@dataclass
class Changes:
    """What a visit writes at its end, once LangGraph's own writes are committed."""

    thread_id: str
    pending: list[Callable[[Session], None]] = field(default_factory=list)

    def add(
        self, change: Callable[Concatenate[Session, str, P], None], *args: P.args, **kw: P.kwargs
    ) -> None:
        self.pending.append(lambda session: change(session, self.thread_id, *args, **kw))


@dataclass(frozen=True)
class Ending:
    """How a task ended. With nothing set, it has finished."""

    node: str | None
    asks: Sequence[Ask] = ()
    wait: Wait | None = None
    error: Exception | None = None
    governed: Sequence[BaseException] = ()


@dataclass(frozen=True)
class TaskRunner:
    loop: Loop
    asked: StepQuestions
    changes: Changes
    observe: Observer

    async def run(self, tasks: Sequence[PregelTask]) -> list[Ending]:
        limit = asyncio.Semaphore(self.loop.max_concurrency) if self.loop.max_concurrency else nullcontext()

        async def limited(task: PregelTask) -> Ending | BaseException:
            async with limit:
                try:
                    return await self._run(task)
                except (Abort, Unavailable) as error:
                    return error  # raised below, so that no sibling is left running unattended

        ended = [await limited(tasks[0])] if len(tasks) == 1 else await asyncio.gather(*map(limited, tasks))
        positions = {task.id: position for position, task in enumerate(self.loop.due)}
        for task, ending in zip(tasks, ended, strict=True):
            if isinstance(ending, BaseException):
                raise ending
            if ending.error is None and (ending.asks or task.id in self.asked.unclosed):
                self.changes.add(
                    questions.ask, self.loop.checkpoint, task.id, positions[task.id], ending.asks
                )
        return [ending for ending in ended if isinstance(ending, Ending)]

    async def _run(self, task: PregelTask) -> Ending:
        if self.loop.is_finished(task):
            return Ending(task.name)
        if standing := self._still_unanswered(task):
            return Ending(task.name, standing)
        self._tell(Happened.STARTED, task)
        ending = self._ending(task, await self.loop.run(task))
        stopped = (
            Happened.STOPPED if ending.asks else Happened.CUT_SHORT if ending.wait else Happened.FINISHED
        )
        self._tell(Happened.FAILED if ending.error else stopped, task)
        return ending

    def _still_unanswered(self, task: PregelTask) -> list[Ask]:
        """The task's questions, if none has been answered. Running it would only ask them again."""
        unclosed = self.asked.unclosed.get(task.id, [])
        asks = _asks(task, self.loop.asked(task))
        if own := [Ask(id, task.name, None) for id in unclosed if is_perdures_own(id)]:
            asks = [ask for ask in asks if ask.id in unclosed] + own
        return asks if self.asked.answers.keys().isdisjoint(ask.id for ask in asks) else []

    def _ending(self, task: PregelTask, report: TaskReport) -> Ending:
        halts = report.effects.halts
        for trouble in (*halts, report.error):
            if isinstance(trouble, Abort | Unavailable):
                raise trouble
        if self.loop.is_finished(task):
            return Ending(task.name)
        if report.error:
            return self._after_error(task, report, report.error)
        asks = _asks(task, report.interrupts)
        sound = all(internals.is_interrupt_id(ask.id) and ask.id not in self.asked.answers for ask in asks)
        asks += [Ask(pause.id, pause.where, None) for pause in report.pauses]
        asks += [Ask(halt.question_id, task.name, halt.value) for halt in halts if isinstance(halt, Hold)]
        wait = min((halt for halt in halts if isinstance(halt, Wait)), key=lambda w: w.seconds, default=None)
        if sound and (asks or wait) and not report.unanswerable:
            return Ending(task.name, list({ask.id: ask for ask in asks}.values()), wait)
        problem = (
            f"Node {task.name!r} stopped in a way that no answer can lift. Ask with "
            "langgraph.types.interrupt(), in a graph that was not compiled with checkpointer=False."
        )
        return Ending(task.name, error=Refused(problem))

    def _after_error(self, task: PregelTask, report: TaskReport, error: Exception) -> Ending:
        if misfits := {id: why for id, why in report.turned_down.items() if id in self.asked.answers}:
            for id, why in misfits.items():
                self.changes.add(answers.overturn, id, describe(why))
            return Ending(task.name, _asks(task, self.loop.asked(task)))
        # The task did not go on from these, so its next run may send, or ask, anew.
        for cause in causes(error):
            if isinstance(cause, RejectedCall):
                self.changes.add(
                    decisions.void, cause.decision_id, "It was rejected, and the thread was retried."
                )
            elif effect_id := getattr(cause, "effect_id", None):
                self.changes.pending.append(lambda s, id=effect_id: ledger.mark_survived(s, [id], False))  # type: ignore[misc]
        return Ending(task.name, error=error, governed=report.governed)

    def _tell(self, what: Happened, task: PregelTask) -> None:
        if not internals.is_entry_task(task):
            self.observe(Progress(self.changes.thread_id, what, task.name, task.id))


def _asks(task: PregelTask, interrupts: Sequence[Interrupt]) -> list[Ask]:
    return [Ask(each.id, task.name, each.value, each.response_schema) for each in interrupts]
