"""One activity's visit to a thread: run its part of a step, and say what comes next.

Everything is derived from the database. So a visit that is made again, after a crash or after it
succeeded, runs no finished task and gives the same outcome. All that it writes is behind its lease.
"""

import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any

from langgraph.config import get_config
from langgraph.store.base import BaseStore
from langgraph.types import PregelTask

from perdure.core.errors import Refused, Unavailable
from perdure.core.interrupts import InterruptKind
from perdure.core.lifecycle import Blocker, Stage, Stop, Trigger
from perdure.core.messages import Advance, Kind, Outcome, Work
from perdure.core.task_exits import Blocked
from perdure.core.text import brief
from perdure.core.types.graph_version import GraphVersion
from perdure.engine import stop
from perdure.engine.burst import Burst
from perdure.engine.failures import explain
from perdure.engine.faults import passing_fault
from perdure.engine.loader import credentials
from perdure.engine.loader.served import BrokenFactory, ServedGraph, config_for
from perdure.engine.planner import plan
from perdure.engine.pregel.helpers import is_entry_task
from perdure.engine.pregel.inputs import Graph, check_input, describe
from perdure.engine.pregel.loop import Entry, Loop, open_loop
from perdure.engine.pregel.saved_answers import Referee
from perdure.engine.progress import Happened, Observer, Progress
from perdure.engine.results import Changes
from perdure.engine.runner import Ending, TaskRunner
from perdure.engine.state.events import Teller
from perdure.engine.state.snapshot import Loaded, load
from perdure.engine.state.untracked import Carrier
from perdure.engine.state.updates import Updates
from perdure.engine.versions import upgrade
from perdure.storage.database import Session
from perdure.storage.langgraph.checkpoints import Checkpoints
from perdure.storage.langgraph.store import DatabaseStore
from perdure.storage.tables import replies, results
from perdure.storage.tables import timers as timer_table
from perdure.storage.tables.interrupts import NewInterrupt, StepInterrupts
from perdure.storage.tables.timers import Timer, TimerKind
from perdure.tasks.artifacts import first_missing
from perdure.tasks.context import Attempt, here
from perdure.tasks.crash_points import Point
from perdure.tasks.store import ConfinedStore
from perdure.threads import transitions

HALTED, AT_REST = Outcome(kind=Kind.HALTED), Outcome(kind=Kind.STOPPED)


class Visit:
    _checkpoints: Checkpoints

    def __init__(
        self,
        graph: ServedGraph,
        request: Advance,
        changes: Changes,
        burst: Burst,
        ahead: Awaitable[Loaded] | None,
        observe: Observer,
    ) -> None:
        self._graph, self._request, self._changes, self._observe = graph, request, changes, observe
        self._attempt: Attempt = changes.attempt
        self._database, self._thread = self._attempt.database, self._attempt.thread
        self._referee = Referee(StepInterrupts(), "")
        self._node = request.work.node if request.work else None
        self._burst, self._ahead, self._moved = burst, ahead, False
        self.has_closed_a_step = False
        self._latest = request.work
        """The last work that it took up."""
        self._reached: Work | None = None
        """Work beyond its own, until that step is closed."""
        self._checkpoint: str | None = None

    async def run(self) -> Outcome:
        attempt, work = self._attempt, self._request.work
        outcome = await self._dispatch()
        if attempt.tool_replies and outcome.kind not in (Kind.NEXT, Kind.DONE, Kind.COMPLETED):
            self._changes.add(replies.keep, dict(attempt.tool_replies))
        if self._changes.pending or work is None or attempt.narrator.waiting_since:
            outcome = outcome.model_copy(update={"agenda": await attempt.awrite(self._changes.commit)})
        if outcome.kind in (Kind.DONE, Kind.NEXT, Kind.COMPLETED):
            self._reach_checkpoint()
        where = {"moved": self._moved, "reached": self._reached, "checkpoint": self._checkpoint}
        return outcome.model_copy(update=where)

    def _reach_checkpoint(self) -> None:
        if self._latest:
            self._attempt.reach(Point.AFTER_CHECKPOINT, self._latest.node)

    async def _dispatch(self) -> Outcome:
        thread, work = self._thread, self._request.work
        if work and thread.lifecycle.stopping:
            return HALTED
        if thread.lifecycle.is_ending:
            if thread.lifecycle.stopping is Stop.INTERRUPT:
                await self._go_in()  # so that the conversation has this turn's input, however early it stops
                self._changes.pending.clear()
            return self._conclude(await stop.wind_down(self._attempt))
        if thread.lifecycle.compensating and thread.lifecycle.stopping:
            return AT_REST
        if thread.lifecycle.compensating:
            return self._conclude(await stop.compensate(self._attempt, work, self._changes, self._observe))
        return await self._go_in()

    async def _go_in(self) -> Outcome:
        try:
            loaded = await self._load()
            self._checkpoints = loaded.checkpoints.behind(self._attempt.write)
            # A factory's graph may be kept, and the store with it, so that one is not behind this lease.
            async with self._graph.open(
                self._thread.id, loaded.options, DatabaseStore(self._database)
            ) as graph:
                return await self._enter(loaded, graph)
        except Blocked as obstacle:
            return self._block(str(obstacle))
        except Unavailable:
            raise
        except Exception as error:
            # Not a node's doing: a reducer, a schema, a factory, the recursion limit or a stored value.
            self._changes.pending.clear()
            final = [] if isinstance(error, BrokenFactory) else [error]
            return self._after_errors([Ending(self._node, error=error, governed=final)])

    async def _load(self) -> Loaded:
        if self._ahead:
            with suppress(Exception):
                loaded = await self._ahead
                self._attempt.narrator.begin_step()
                return loaded
        return await self._database.read(lambda session: load(session, self._attempt))

    async def _enter(self, loaded: Loaded, graph: Graph) -> Outcome:
        thread, attempt, outline = self._thread, self._attempt, self._graph.outline(graph)
        context = credentials.in_context(
            loaded.options.context, graph.context_schema, attempt.rules.credentials
        )
        self._referee, attempt.answers = Referee(loaded.asked, outline.version), loaded.asked.answers
        if self._request.work and loaded.updates.has_new:
            return HALTED
        if loaded.saved is None or loaded.input is not None:
            try:
                held = loaded.saved.checkpoint["channel_values"] if loaded.saved else None
                check_input(thread.run.graph, graph, loaded.input, context, held)
            except Refused as refusal:
                if held is None:
                    self._graph.forget(thread.id)
                    self._changes.pending.append(
                        lambda session: transitions.apply(session, thread.execution, Trigger.REJECTED)
                    )
                return self._fail(refusal.reason, refusal.reason)
        beginning = thread.lifecycle.stage is not Stage.ADMITTED
        afresh = beginning or bool(loaded.asked.answers) or loaded.checkpoint == thread.lifecycle.admitted_at
        await self._admit(loaded, outline, look_for_artifacts=afresh or not self._request.work)
        entry = Entry(
            graph=graph,
            attempt=attempt,
            checkpoints=self._checkpoints,
            store=self._store(graph),
            config=config_for(thread.id, loaded.options),
            context=context,
            saved=loaded.saved,
            input=loaded.input,
            answers=loaded.asked.answers,
            referee=self._referee,
            edits=loaded.updates.made_here,
            is_resuming=any(
                InterruptKind.of(id) in (InterruptKind.BREAKPOINT, InterruptKind.QUESTION)
                for id in loaded.asked.answers
            ),
            afresh=afresh or loaded.input is not None,
            write_custom=self._write_custom,
        )
        if loaded.saved and loaded.input is not None:
            self._checkpoints.with_next_write(lambda session: replies.forget(session, thread.id))
        async with open_loop(entry) as loop:
            carrier = Carrier(self._database, entry, loop, thread.id)
            await carrier.pick_up()
            await loop.saved()
            self._checkpoint = loop.checkpoint
            teller = Teller(attempt, loop, is_new=loaded.saved is None)
            is_closing = loop.due and all(map(loop.is_finished, loop.due))
            if loaded.saved and self._request.work is None and not is_closing:
                await attempt.awrite(teller.whole())
            return await self._do_part(loop) or await self._go_on(
                loop, graph, carrier, teller, loaded.updates
            )

    async def _admit(self, loaded: Loaded, outline: GraphVersion, *, look_for_artifacts: bool) -> None:
        """Take the thread on under this version of the graph, or raise `Obstacle`."""
        thread, saved = self._thread, loaded.saved
        if (blocker := thread.lifecycle.blocker) and blocker.version == outline.version:
            raise Blocked(blocker.reason)
        if (
            saved
            and look_for_artifacts
            and (missing := first_missing(self._attempt.shelf, saved.checkpoint["channel_values"]))
        ):
            raise Blocked(missing)

        def admit(session: Session) -> None:
            transitions.apply(session, thread.execution, Trigger.ADMITTED, loaded.checkpoint)
            upgrade.adopt(session, self._checkpoints, thread, saved, outline, self._graph.source)

        if (
            thread.lifecycle.stage is not Stage.ADMITTED
            or thread.code.version != outline.version
            or thread.lifecycle.blocker
        ):
            await self._attempt.awrite(admit)

    def _store(self, graph: Graph) -> BaseStore:
        store = DatabaseStore(self._database, self._attempt.write) if graph.store is None else graph.store
        is_confined = any(agent.store is not None for agent in self._attempt.rules.agents.values())
        return ConfinedStore(store) if is_confined else store

    async def _do_part(self, loop: Loop) -> Outcome | None:
        """The tasks that this activity was scheduled for. None if it may go on to close the step."""
        work = self._request.work
        if work is None:
            return None
        self._moved = work.checkpoint != loop.checkpoint  # an earlier attempt closed the step
        if not self._moved:
            tasks = [task for task in loop.due[work.share :: work.of] if work.task in (None, task.id)]
            if not tasks:
                return HALTED  # other code planned it
            if not work.whole:
                loop.narrow(tasks)
            if stop := await self._run_tasks(loop, tasks):
                return stop
        return None if work.whole else Outcome(kind=Kind.DONE)

    async def _go_on(
        self, loop: Loop, graph: Graph, carrier: Carrier, teller: Teller, updates: Updates
    ) -> Outcome:
        while True:
            is_entering = bool(loop.due) and all(map(is_entry_task, loop.due))
            if not is_entering:
                if await updates.apply(loop, graph, self._attempt, self._checkpoints):
                    await self._attempt.awrite(teller.whole())
                if self._thread.lifecycle.stopping:
                    return AT_REST
            if pause := loop.pause():
                self._changes.ask(
                    loop.checkpoint, "", 0, [NewInterrupt(pause.id, pause.where, None)], self._referee.version
                )
                return Outcome(kind=Kind.STOPPED, awaiting=(pause.id,))
            loop.require_steps_left()
            if not loop.due:
                self._changes.add(results.keep_result, carrier.storable(loop.output()))
                self._changes.pending.append(teller.whole())
                return Outcome(kind=Kind.COMPLETED)
            if not all(map(loop.is_finished, loop.due)):
                if not carrier.is_holding and not is_entering:
                    planned = plan(loop, together=carrier.is_needed)
                    if not self._takes_up(planned.next[0]):
                        return planned
                if stop := await self._run_tasks(loop, loop.due):
                    return stop
            self._checkpoints.with_next_write(teller.of_step(loop.close_step()))
            self._checkpoints.with_next_write(self._burst.look)
            carrier.hand_on()
            await loop.saved()
            self._moved, self._reached, self._node = self._latest is not None, None, None
            self._referee.asked, self.has_closed_a_step = StepInterrupts(), True
            self._attempt.narrator.begin_step()
            self._checkpoint = loop.checkpoint
            self._attempt.tool_replies.clear()

    def _takes_up(self, work: Work) -> bool:
        """In a burst it goes on as if the workflow had scheduled `work`, if it has nothing else to report."""
        if self._changes.pending or self._referee.asked.standing or not self._burst.takes(work):
            return False
        self._reach_checkpoint()
        self._moved, self._latest, self._reached, self._node = True, work, work, work.node
        return True

    async def _run_tasks(self, loop: Loop, tasks: Sequence[PregelTask]) -> Outcome | None:
        """None once all of `tasks` have finished."""
        with self._burst.running(self._node):
            endings = await TaskRunner(loop, self._referee, self._changes, self._observe).run(tasks)
        return self._after(endings)

    def _conclude(self, result: Outcome | Ending) -> Outcome:
        return result if isinstance(result, Outcome) else self._after([result]) or HALTED

    def _after(self, endings: Sequence[Ending]) -> Outcome | None:
        if failed := [each for each in endings if each.error]:
            return self._after_errors(failed)
        if waits := [(each.wait.seconds, each.node or "", str(each.wait)) for each in endings if each.wait]:
            seconds, node, why = min(waits)
            self._tell_retry(node, f"{why} in {seconds:.0f} s")
            return Outcome(kind=Kind.AGAIN, delay=seconds, is_fault=False)
        awaiting = tuple(ask.id for each in endings for ask in each.asks)
        return Outcome(kind=Kind.STOPPED, awaiting=awaiting) if awaiting else None

    def _block(self, obstacle: str) -> Outcome:
        """Another worker may have code that fits, so the thread looks again, ever more seldom."""
        thread, version = self._thread, self._referee.version
        delay = min(max(2 * (time.time() - thread.updated_at), 10), 3600) if thread.lifecycle.blocker else 10
        alarm = Timer(timer_table.THREAD, TimerKind.LOOK_AGAIN, self._attempt.clock() + delay)
        self._changes.add(
            lambda s, _: transitions.apply(s, thread.execution, Trigger.BLOCKED, Blocker(obstacle, version))
        )
        self._changes.add(timer_table.clear, timer_table.THREAD, TimerKind.LOOK_AGAIN)
        self._changes.add(timer_table.add, alarm)
        return HALTED if self._request.work else AT_REST

    def _after_errors(self, endings: Sequence[Ending]) -> Outcome:
        attempt, most = 1 if self._moved else self._request.faults + 1, self._attempt.max_attempts
        retries = []
        for each in endings:
            assert each.error is not None
            fault = passing_fault(each.error, each.governed)
            if fault is None or attempt >= most:
                return self._fail(*explain(each.node, each.error, attempt if fault else 1))
            retries.append((fault.delay(attempt - 1), each.node or "", describe(each.error)))
        delay, node, cause = max(retries)
        self._tell_retry(node, f"{cause}; attempt {attempt + 1} of {most} in {delay:.0f} s")
        return Outcome(kind=Kind.AGAIN, delay=delay, reason=cause)

    def _fail(self, reason: str, error: str) -> Outcome:
        self._changes.add(results.keep_error, error)
        return Outcome(kind=Kind.FAILED, reason=brief(reason, 1000))

    def _tell_retry(self, node: str, detail: str) -> None:
        self._attempt.narrator.tell("retrying", node=node, reason=detail)
        self._observe(Progress(self._thread.id, Happened.RETRYING, node, detail=detail))

    def _write_custom(self, value: Any) -> None:
        try:
            node = get_config()["metadata"]["langgraph_node"]
        except (RuntimeError, KeyError):  # called from a thread of the node's own
            node = self._node
        step = scope.place if (scope := here().scope) else None
        self._attempt.narrator.tell("custom", step=step, node=node, name=None, value=value)
        self._observe(Progress(self._thread.id, Happened.CUSTOM, node or "", detail=value))
