"""One activity's visit to a thread: run its part of a step, and say what comes next.

Everything is derived from the database. So a visit that is made again, after a crash or after it
succeeded, runs no finished task and gives the same outcome.
"""

import asyncio
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.config import get_config
from langgraph.store.base import BaseStore
from langgraph.types import PregelTask

from perdure._errors import BadValue, PerdureError, Refused, Unavailable
from perdure._messages import PAUSE_PREFIX, Advance, Kind, Outcome, Work
from perdure._text import brief
from perdure.graphs import internals
from perdure.graphs.carrying import Carrier
from perdure.graphs.faults import passing_fault
from perdure.graphs.inputs import Graph, check_input, describe
from perdure.graphs.internals import Loop, TaskReport
from perdure.graphs.progress import Happened, Observer, Progress
from perdure.graphs.served import BrokenFactory, ServedGraph, config_for
from perdure.storage import answers, questions, threads
from perdure.storage.checkpoints import Checkpoints
from perdure.storage.database import Database, Session
from perdure.storage.questions import Ask, StepQuestions
from perdure.storage.requests import Options
from perdure.storage.threads import Stage, ThreadRecord

P = ParamSpec("P")

MAX_WIDTH = 32
"""Past this many tasks in one step they share activities, because each activity loads the whole step."""


class Superseded(PerdureError):
    """The thread has ended, has been retried, or is not in this database."""


@dataclass(frozen=True)
class Stepper:
    """Runs one graph's threads."""

    graph: ServedGraph
    database: Database
    store: BaseStore
    max_attempts: int
    observe: Observer

    async def advance(self, request: Advance) -> Outcome:
        return await _Visit(self, request).run()


@dataclass(frozen=True)
class _Loaded:
    thread: ThreadRecord
    options: Options
    saved: CheckpointTuple | None
    input: Any
    questions: StepQuestions


class _Visit:
    def __init__(self, stepper: Stepper, request: Advance) -> None:
        self._stepper, self._request = stepper, request
        self._database = stepper.database
        self._thread_id = request.execution.thread
        self._checkpoints = Checkpoints(stepper.database)
        self._asked = StepQuestions({}, {})
        self._changes: list[Callable[[Session], None]] = []
        self._node = request.work.node if request.work else None
        self._moved = False

    async def run(self) -> Outcome:
        try:
            loaded = await self._database.read(self._load)
            async with self._stepper.graph.open(
                self._thread_id, loaded.options, self._stepper.store
            ) as graph:
                outcome = await self._enter(loaded, graph)
        except (Unavailable, Superseded):
            raise
        except Exception as error:
            # Not a node's doing: a reducer, a schema, a factory, the recursion limit or a stored value.
            self._changes.clear()
            retry = isinstance(error, BrokenFactory)
            outcome = self._after_errors(
                [(self._node, TaskReport((), error, governed=[] if retry else [error]))]
            )
        if self._changes:
            await self._database.write(self._record)
        return outcome.model_copy(update={"moved": self._moved})

    def _load(self, session: Session) -> _Loaded:
        thread = threads.live(session, self._request.execution)
        if thread is None:
            raise Superseded(
                f"Thread {self._thread_id!r} is not open in this worker's database, {self._database.name}. "
                "Clients and workers need the same PERDURE_DATABASE_URL, or the same PERDURE_HOME."
            )
        options = threads.read_options(session, thread.id)
        saved = self._checkpoints.load(session, {"configurable": {"thread_id": thread.id}})
        if saved is None:
            return _Loaded(
                thread, options, None, threads.read_value(session, thread.id, "input"), self._asked
            )
        return _Loaded(
            thread, options, saved, None, questions.at_checkpoint(session, thread.id, saved.checkpoint["id"])
        )

    def _change(
        self, change: Callable[Concatenate[Session, str, P], None], *args: P.args, **kw: P.kwargs
    ) -> None:
        """Make `change` to this thread at the end of the visit, once LangGraph's writes are committed."""
        self._changes.append(lambda session: change(session, self._thread_id, *args, **kw))

    def _record(self, session: Session) -> None:
        if threads.live(session, self._request.execution, lock=True):
            for change in self._changes:
                change(session)

    async def _enter(self, loaded: _Loaded, graph: Graph) -> Outcome:
        execution, self._asked = self._request.execution, loaded.questions
        checkpoint = loaded.saved.checkpoint["id"] if loaded.saved else None
        if checkpoint is None:
            try:
                check_input(loaded.thread.graph, graph, loaded.input, loaded.options.context)
            except Refused as refusal:
                self._stepper.graph.forget(self._thread_id)
                self._changes.append(lambda session: threads.reject(session, execution))
                return self._fail(refusal.reason, refusal.reason)
        beginning = loaded.thread.stage is not Stage.ADMITTED
        if beginning:
            await self._database.write(lambda session: threads.admit(session, execution, checkpoint))
        entry = internals.Entry(
            graph=graph,
            checkpoints=self._checkpoints,
            store=self._stepper.store if graph.store is None else graph.store,
            config=config_for(self._thread_id, loaded.options),
            context=loaded.options.context,
            saved=loaded.saved,
            input=loaded.input,
            answers=self._asked.answers,
            afresh=beginning or bool(self._asked.answers) or checkpoint == loaded.thread.retried_at,
            write_custom=self._write_custom,
        )
        async with internals.open_loop(entry) as loop:
            carrier = Carrier(self._database, entry, loop, self._thread_id)
            await carrier.pick_up()
            await loop.saved()
            return await self._work(loop, carrier)

    async def _work(self, loop: Loop, carrier: Carrier) -> Outcome:
        work = self._request.work
        if missing := loop.missing_nodes():
            raise _node_gone(missing[0])
        if work and work.checkpoint != loop.checkpoint:
            self._moved = True  # an earlier attempt closed the step
        elif work:
            tasks = [task for task in loop.due[work.share :: work.of] if work.task in (None, task.id)]
            if not tasks:
                raise _node_gone(work.node)
            if not work.whole:
                loop.narrow(tasks)
            if stop := await self._run_tasks(loop, tasks):
                return stop
        if work and not work.whole:
            return Outcome(kind=Kind.DONE)

        while True:
            if pause := loop.pause():
                self._ask(loop, "", 0, [Ask(pause.id, pause.where, None)])
                return Outcome(kind=Kind.STOPPED, awaiting=(pause.id,))
            loop.require_steps_left()
            if not loop.due:
                result = carrier.storable(loop.output())
                self._change(threads.keep_result, result)
                return Outcome(kind=Kind.COMPLETED)
            if not all(map(loop.is_finished, loop.due)):
                if not carrier.is_holding and not all(map(internals.is_entry_task, loop.due)):
                    return _plan(loop, together=carrier.is_needed)
                if stop := await self._run_tasks(loop, loop.due):
                    return stop
            loop.close_step()
            carrier.hand_on()
            await loop.saved()
            self._moved, self._node, self._asked = work is not None, None, StepQuestions({}, {})

    async def _run_tasks(self, loop: Loop, tasks: Sequence[PregelTask]) -> Outcome | None:
        """None once all of `tasks` have finished."""
        limit = asyncio.Semaphore(loop.max_concurrency) if loop.max_concurrency else nullcontext()

        async def limited(task: PregelTask) -> TaskReport:
            async with limit:
                return await self._run_task(loop, task)

        if len(tasks) == 1:
            reports = [await self._run_task(loop, tasks[0])]
        else:
            reports = await asyncio.gather(*map(limited, tasks))

        positions = {task.id: position for position, task in enumerate(loop.due)}
        awaiting: list[str] = []
        for task, report in zip(tasks, reports, strict=True):
            if report.error is None:
                asks = [
                    Ask(each.id, task.name, each.value, each.response_schema) for each in report.interrupts
                ]
                asks += [Ask(pause.id, pause.where, None) for pause in report.pauses]
                self._ask(loop, task.id, positions[task.id], asks)
                awaiting += [ask.id for ask in asks]
        if errors := [
            (task.name, report) for task, report in zip(tasks, reports, strict=True) if report.error
        ]:
            return self._after_errors(errors)
        return Outcome(kind=Kind.STOPPED, awaiting=tuple(awaiting)) if awaiting else None

    async def _run_task(self, loop: Loop, task: PregelTask) -> TaskReport:
        if loop.is_finished(task):
            return TaskReport(())
        interrupts = loop.asked(task)
        pauses = [id for id in self._asked.unclosed.get(task.id, ()) if id.startswith(PAUSE_PREFIX)]
        stopped_at = [each.id for each in interrupts] + pauses
        if stopped_at and self._asked.answers.keys().isdisjoint(stopped_at):
            return TaskReport((), interrupts=interrupts, pauses=[internals.Pause(id, "") for id in pauses])

        self._tell(Happened.STARTED, task)
        report = await loop.run(task)
        if isinstance(report.error, Unavailable):
            raise report.error
        if misfits := {
            id: error
            for id, error in report.turned_down.items()
            if id in self._asked.answers and report.error
        }:
            for id, error in misfits.items():
                self._change(answers.overturn, id, describe(error))
            report = TaskReport((), interrupts=interrupts)
        elif not report.error and not loop.is_finished(task) and not self._can_be_answered(report):
            report.error = Refused(
                f"Node {task.name!r} stopped in a way that no answer can lift. Ask with "
                "langgraph.types.interrupt(), in a graph that was not compiled with checkpointer=False."
            )
        stopped = report.interrupts or report.pauses
        self._tell(
            Happened.FAILED if report.error else Happened.STOPPED if stopped else Happened.FINISHED, task
        )
        return report

    def _can_be_answered(self, report: TaskReport) -> bool:
        ids = [each.id for each in report.interrupts]
        sound = all(internals.is_interrupt_id(id) and id not in self._asked.answers for id in ids)
        return sound and bool(ids or report.pauses) and not report.unanswerable

    def _ask(self, loop: Loop, task_id: str, position: int, asks: list[Ask]) -> None:
        if asks or task_id in self._asked.unclosed:
            self._change(questions.ask, loop.checkpoint, task_id, position, asks)

    def _after_errors(self, errors: Sequence[tuple[str | None, TaskReport]]) -> Outcome:
        attempt = 1 if self._moved else self._request.faults + 1
        retries = []
        for node, report in errors:
            assert report.error is not None
            fault = passing_fault(report.error, report.governed)
            if fault is None or attempt >= self._stepper.max_attempts:
                return self._fail(*_explain(node, report.error, attempt if fault else 1))
            retries.append((fault.delay(attempt - 1), node or "", describe(report.error)))
        delay, node, cause = max(retries)
        detail = f"{cause}; attempt {attempt + 1} of {self._stepper.max_attempts} in {delay:.0f} s"
        self._stepper.observe(Progress(self._thread_id, Happened.RETRYING, node, detail=detail))
        return Outcome(kind=Kind.AGAIN, delay=delay, reason=cause)

    def _fail(self, reason: str, error: str) -> Outcome:
        self._change(threads.keep_error, error)
        return Outcome(kind=Kind.FAILED, reason=brief(reason, 1000))

    def _tell(self, what: Happened, task: PregelTask) -> None:
        if not internals.is_entry_task(task):
            self._stepper.observe(Progress(self._thread_id, what, task.name, task.id))

    def _write_custom(self, value: Any) -> None:
        try:
            node = get_config()["metadata"]["langgraph_node"]
        except (RuntimeError, KeyError):  # called from a thread of the node's own
            node = self._node
        self._stepper.observe(Progress(self._thread_id, Happened.CUSTOM, node or "", detail=value))


def _plan(loop: Loop, *, together: bool) -> Outcome:
    """Share out the step's unfinished tasks. Activities are named for their node."""
    due, limit = loop.due, loop.max_concurrency
    # Shared activities could not hold a limit between them, so a wide step with one stays whole.
    shares = 1 if together or (limit and len(due) > MAX_WIDTH) else min(len(due), MAX_WIDTH)
    work = []
    for share in range(shares):
        tasks = due[share::shares]
        if not all(map(loop.is_finished, tasks)):
            work.append(
                Work(
                    node=brief("+".join(dict.fromkeys(task.name for task in tasks)), 60),
                    checkpoint=loop.checkpoint,
                    task=tasks[0].id if len(tasks) == 1 else None,
                    share=share,
                    of=shares,
                    whole=shares == 1,
                )
            )
    return Outcome(kind=Kind.NEXT, next=tuple(work), concurrency=limit)


def _node_gone(name: str) -> Refused:
    return Refused(
        f"The graph no longer has the node {name!r} where the thread stands. Restore it, then retry."
    )


def _explain(node: str | None, error: Exception, attempts: int) -> tuple[str, str]:
    """The failure in one line, and in full."""
    if isinstance(error, BadValue | Refused) and not error.__cause__:
        reason = f"At node {node!r}: {error}" if node else str(error)
        return reason, reason
    tries = f" on each of {attempts} attempts" if attempts > 1 else ""
    headline = f"Node {node!r} failed{tries}" if node else f"The graph failed{tries}"
    return f"{headline}: {describe(error)}", f"{headline}:\n{_traceback(error)}"


def _traceback(error: Exception) -> str:
    """Without the frames of Perdure and LangGraph that lead up to the user's own code."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        package = frames.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("perdure", "langgraph", "langchain_core", "asyncio", "concurrent", "contextlib"):
            break
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
