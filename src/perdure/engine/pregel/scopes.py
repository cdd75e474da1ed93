"""Giving each run of each task, at any depth, a scope for its effects and its budget."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand

from perdure.core.task_exits import AwaitAnswer, Backoff, TaskExit
from perdure.core.text import brief
from perdure.core.tracing import span
from perdure.engine.langchain import tokens, usage
from perdure.storage.tables import events
from perdure.tasks.context import Attempt, Here, Scope, being
from perdure.tasks.crash_points import Point
from perdure.tasks.meter import RUNNING_COSTS

_NEEDS = ("steps", *RUNNING_COSTS)


class Halted(GraphBubbleUp):
    """A `Halt`, while it passes through LangGraph. That saves nothing for the task, calls no error
    handler, and lets the task's siblings finish."""

    def __init__(self, halt: TaskExit) -> None:
        super().__init__()
        self.halt = halt


@dataclass
class Effects:
    """What the effects of one top-level task have come to."""

    attempt: Attempt
    halts: list[TaskExit] = field(default_factory=list)
    in_flight: set[object] = field(default_factory=set)
    latest: dict[str, Scope] = field(default_factory=dict)
    """By task id."""


@dataclass(frozen=True)
class Place:
    """A task's position, which is the same whenever it runs again."""

    id: str
    parent: Scope | None
    is_awaited_by_user: bool = False
    """A @task: its error goes straight into the user's code, so a `Halt` must stay one."""


class Scoped(Runnable[Any, Any]):
    def __init__(
        self, body: Runnable[Any, Any], effects: Effects, task_id: str, node: str, place: Place
    ) -> None:
        self._body, self._effects, self._task_id, self._node, self._place = (
            body,
            effects,
            task_id,
            node,
            place,
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._step() as scope:
            self._pay(scope)
            return self._body.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._step() as scope:
            await self._apay(scope)
            return await self._body.ainvoke(input, config, **kwargs)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """LangGraph streams a task only to drive its callbacks, and drops the chunks."""
        with self._step() as scope:
            await self._apay(scope)
            async for chunk in self._body.astream(input, config, **kwargs):
                yield chunk

    def _pay(self, scope: Scope) -> None:
        if scope.attempt.ended:
            raise scope.attempt.ended
        if self._node != START:
            scope.spend(_NEEDS, steps=1)
            scope.counts["steps paid"] = 1

    async def _apay(self, scope: Scope) -> None:
        if scope.attempt.meter.is_limited(scope.payers, _NEEDS):
            await scope.attempt.database.offload(lambda: self._pay(scope))
        else:
            self._pay(scope)

    @contextmanager
    def _step(self) -> Iterator[Scope]:
        """The scope, between the events that tell of its start and its end."""
        attempt, parent = self._effects.attempt, self._place.parent
        if self._node == START:
            with self._scope() as scope:
                yield scope
            return
        path = [*reversed(parent.nodes if parent else []), self._node]
        step, ending = {"step": self._place.id, "node": self._node, "path": path}, {"outcome": "done"}
        attempt.narrator.tell(events.STARTED, **step)
        named = {"thread_id": attempt.thread.id, "graph": attempt.thread.run.graph, "node": self._node}
        with span(f"node {self._node}", **named) as traced:
            try:
                with self._scope() as scope:
                    yield scope
            except BaseException as stop:
                ending = _ending(stop)
                traced |= {"error": type(stop).__name__} if "error" in ending else {}
                raise
            finally:
                traced["outcome"] = ending["outcome"]
                attempt.narrator.tell(events.FINISHED, **step, **ending)

    @contextmanager
    def _scope(self) -> Iterator[Scope]:
        effects, place, attempt = self._effects, self._place, self._effects.attempt
        scope = Scope(attempt, place.id, self._node, place.parent, effects.halts, effects.in_flight)
        scope.task, effects.latest[self._task_id] = self._task_id, scope
        try:
            with being(Here(scope)), _model_handlers(), ExitStack() as clocks:
                for payer in set(scope.payers).difference(place.parent.payers if place.parent else ()):
                    clocks.enter_context(attempt.meter.clock(payer))
                yield scope
            if not scope.halted and self._node != START:
                attempt.reach(Point.BEFORE_CHECKPOINT, self._node)
        except TaskExit as halt:
            scope.halt(halt)
        except GraphInterrupt as stop:
            if not scope.halted:
                self._stops_to_ask(scope, stop)
                raise
        except (Exception, BaseExceptionGroup):
            if not scope.halted:
                raise
        finally:
            scope.closed = True
        if scope.halted:
            if isinstance(scope.halted, AwaitAnswer | Backoff):
                self._stops_to_ask(scope, scope.halted)
            raise scope.halted if place.is_awaited_by_user else Halted(scope.halted)

    def _stops_to_ask(self, scope: Scope, stop: BaseException) -> None:
        """That run costs no step: the one that goes on from the answer does."""
        scope.attempt.time_questions(stop, scope.attempt.rules.timers.get(self._node))
        scope.attempt.meter.note(scope.payers, steps=-scope.counts["steps paid"])


def _ending(stop: BaseException) -> dict[str, str]:
    stop = stop.halt if isinstance(stop, Halted) else stop
    if isinstance(stop, GraphInterrupt | AwaitAnswer | Backoff):
        return {"outcome": "waiting"}
    if isinstance(stop, ParentCommand):
        return {"outcome": "done"}
    if isinstance(stop, Exception):
        return {"outcome": "failed", "error": brief(f"{type(stop).__name__}: {stop}")}
    return {"outcome": "stopped"}


@contextmanager
def _model_handlers() -> Iterator[None]:
    """Give the block's model calls Perdure's two callback handlers. A nested task shares its parent's."""
    tokens_before = tokens.handler.set(tokens.handler.get() or tokens.TokenHandler())
    usage_before = usage.handler.set(usage.handler.get() or usage.UsageHandler())
    try:
        yield
    finally:
        usage.handler.reset(usage_before)
        tokens.handler.reset(tokens_before)
