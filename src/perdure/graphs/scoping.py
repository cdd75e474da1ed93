"""Giving each run of each task, at any depth, a scope for its effects."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp

from perdure._halts import Halt
from perdure.effects.crashes import Point
from perdure.effects.scope import Attempt, Here, Scope, being, follow_into_threads


class Halted(GraphBubbleUp):
    """A `Halt`, while it passes through LangGraph. That saves nothing for the task, calls no error
    handler, and lets the task's siblings finish."""

    def __init__(self, halt: Halt) -> None:
        super().__init__()
        self.halt = halt


@dataclass
class Effects:
    """What the effects of one top-level task have come to."""

    attempt: Attempt
    halts: list[Halt] = field(default_factory=list)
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
        with self._scope():
            return self._body.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._scope():
            return await self._body.ainvoke(input, config, **kwargs)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """LangGraph streams a task only to drive its callbacks, and drops the chunks."""
        with self._scope():
            async for chunk in self._body.astream(input, config, **kwargs):
                yield chunk

    @contextmanager
    def _scope(self) -> Iterator[None]:
        effects, place = self._effects, self._place
        scope = Scope(effects.attempt, place.id, self._node, place.parent, effects.halts, effects.in_flight)
        effects.latest[self._task_id] = scope
        try:
            with being(Here(scope)):
                yield
            if not scope.halted and self._node != START:
                effects.attempt.reach(Point.BEFORE_CHECKPOINT, self._node)
        except Halt as halt:
            scope.halt(halt)
        except (Exception, BaseExceptionGroup):
            if not scope.halted:
                raise
        finally:
            scope.closed = True
        if scope.halted:
            raise scope.halted if place.is_awaited_by_user else Halted(scope.halted)


follow_into_threads()
