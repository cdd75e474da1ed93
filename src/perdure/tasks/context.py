"""Where running code is: in which attempt and which task, and what that task has called so far."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from langgraph.errors import GraphInterrupt

from perdure.core.errors import Rejected
from perdure.core.interrupts import InterruptKind
from perdure.core.task_exits import Abort, AwaitAnswer, TaskExit
from perdure.core.types.declaration import Declaration, Done, Rules
from perdure.core.types.limits import Timers
from perdure.core.types.thread import ThreadRecord
from perdure.storage.artifacts import ArtifactStore
from perdure.storage.database import Session
from perdure.storage.tables.ledger import EffectRecord
from perdure.tasks.crash_points import CrashHook, Point
from perdure.tasks.writer import FencedWriter, StepResults
from perdure.threads.authorizer import AuthorizerCaller

T = TypeVar("T")
H = TypeVar("H", bound=TaskExit)


class Ledger(Protocol):
    """A thread's record, as its tasks see it: the database in a real attempt, and a copy in a replay."""

    def recorded(
        self, declared: Declaration, scope: "Scope", arguments: dict[str, Any], fingerprint: str, /
    ) -> Done | None:
        """Return or raise what an effect's call came to, in a replay. None means that the call is real."""

    def callback(self, name: str) -> tuple[Any, str | None] | None:
        """Return a callback's value and its sender, if it has come."""

    def tool_reply(self, tool_call: str) -> Any:
        """Return what is known of a tool call that an earlier run left open."""

    def note_refusal(self, place: str, agent: str, action: str, why: str) -> None:
        """Audit that an agent went outside its lists."""

    async def offload(self, call: Callable[[], T]) -> T:
        """Make a call to the other methods, which may block, without blocking the event loop."""


@dataclass(frozen=True, eq=False)
class AttemptInfo:
    """What one try of an activity gives to the tasks that run in it."""

    thread: ThreadRecord
    rules: Rules
    ledger: Ledger
    results: StepResults
    artifacts: ArtifactStore
    authorizer: AuthorizerCaller
    answers: Mapping[str, Any] = field(default_factory=dict)
    """The accepted answers to the interrupts of the step that it began in."""
    clock: Callable[[], float] = time.time
    lease_seconds: float = 0
    max_attempts: int = 1
    notifies: bool = False
    """Whether a hook or a webhook is there to hear of new interrupts."""
    crash: CrashHook | None = None

    @property
    def writer(self) -> FencedWriter:
        """A real attempt's ledger. A replay never asks: it has no budgets, and its effects are recorded."""
        assert isinstance(self.ledger, FencedWriter)
        return self.ledger

    def time_interrupts(self, stop: BaseException, timers: Timers | None) -> None:
        """Give `timers` to the interrupts that `stop` carries, unless something nearer to them has."""
        raised = stop.args[0] if isinstance(stop, GraphInterrupt) and stop.args else ()
        for id in [stop.interrupt_id] if isinstance(stop, AwaitAnswer) else [each.id for each in raised]:
            if timers and InterruptKind.of(id).is_listed:
                self.results.timers.setdefault(id, timers)

    def reach(self, point: Point, name: str) -> None:
        """Pass a crash point. After a simulated crash, the attempt sends and writes nothing more."""
        try:
            if self.crash:
                self.crash(point, name)
        except Abort as crash:
            self.writer.crashed = self.results.ended = crash
            raise


@dataclass(eq=False)
class Scope:
    """One run of one task, at any depth. A retry gets a new scope with the same `place`."""

    attempt: AttemptInfo
    place: str
    node: str
    parent: "Scope | None" = None
    exits: list[TaskExit] = field(default_factory=list)
    """Shared by all the scopes of one top-level task, as `in_flight` is."""
    in_flight: set[object] = field(default_factory=set)
    task: str = ""
    """LangGraph's id for it."""
    compensates: str | None = None
    """In a compensation: the id of the effect that it reverses."""
    exit: TaskExit | None = None
    closed: bool = False
    lock: threading.Condition = field(default_factory=threading.Condition)
    unclaimed: dict[str, list[EffectRecord]] = field(default_factory=dict)
    """By effect name: the calls of earlier runs that this run has not made again yet."""
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    """The effects that were not done, and were raised into this task."""

    @property
    def nodes(self) -> list[str]:
        """This task's node, and the nodes that it runs within."""
        return [self.node, *(self.parent.nodes if self.parent else ())]

    @property
    def tasks(self) -> str:
        return f"{self.task} {self.parent.tasks}" if self.parent else self.task

    @property
    def payers(self) -> list[str]:
        return self.attempt.results.meter.payers(self.nodes)

    def emit(self, type: str, /, **data: Any) -> None:
        """Emit an event, unless this run of the task is over."""
        if not self.closed:
            self.attempt.results.events.emit(type, step=self.place, **data)

    def spend(self, needing: Collection[str], **amounts: float) -> None:
        """Charge `amounts`, or exit if a budget that it is `needing` is spent. Blocks under a limit."""
        meter, payers = self.attempt.results.meter, self.payers

        def charge(session: Session) -> AwaitAnswer | None:
            if not (spent := meter.interrupt_if_spent(session, payers, needing, self.place)) and amounts:
                meter.charge(session, dict.fromkeys(payers, amounts))
            return spent

        if not meter.is_limited(payers, [*needing, *amounts]):
            meter.note(payers, **amounts)
            return
        try:
            if spent := self.attempt.writer.write(charge):
                raise spent
        except TaskExit as exit:
            raise self.exit_with(exit) from None

    def require_allowed(self, effect: str) -> None:
        agents = self.attempt.rules.agents
        for node in self.nodes:
            if node in agents and (allowed := agents[node].effects) is not None and effect not in allowed:
                raise self.refuse(node, effect, f"It is not among the effects of agent {node!r}.")

    def refuse(self, agent: str, action: str, why: str) -> Rejected:
        """Audit that an agent went outside its lists, and return the error to raise. Blocks."""
        try:
            self.attempt.ledger.note_refusal(self.place, agent, action, why)
        except TaskExit as exit:
            raise self.exit_with(exit) from None
        return Rejected(action, "Perdure", why)

    def next_number(self, kind: str) -> int:
        with self.lock:
            self.counts[kind] += 1
            return self.counts[kind] - 1

    def exit_with(self, exit: H) -> H:
        """Mark this task and its callers, so that none of their results is kept. Return `exit` to raise."""
        if exit not in self.exits:
            self.exits.append(exit)
        scope: Scope | None = self
        while scope is not None:
            scope.exit, scope = scope.exit or exit, scope.parent
        return exit


async def drain(in_flight: set[object]) -> None:
    """Wait for effects that are under way, so that their receipts are kept."""
    while in_flight:
        await asyncio.sleep(0.01)


@dataclass(frozen=True)
class TaskContext:
    """The task, the tool call and the effect that code runs in. Outside Perdure there is no scope."""

    scope: Scope | None = None
    tool_call: str | None = None
    key: str | None = None
    """Inside an effect: its key."""


_here: ContextVar[TaskContext] = ContextVar("perdure_here")


def here() -> TaskContext:
    """Return the calling code's context, which a thread inherits from the task that started it."""
    return _here.get(None) or getattr(threading.current_thread(), "_perdure_here", None) or TaskContext()


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def in_context(context: TaskContext) -> AbstractContextManager[None]:
    return setting(_here, context)


def pool_submit(stock: Any) -> Any:
    """Patch `ThreadPoolExecutor.submit` to carry the task along. Otherwise an effect would run unrecorded."""

    def submit(self: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context = here()
        if context.scope is None:
            return stock(self, function, *args, **kwargs)

        def run() -> Any:
            with in_context(context):
                return function(*args, **kwargs)

        with in_context(TaskContext()):  # a pool's threads outlive the task that first needed them
            return stock(self, run)

    return submit


def thread_start(stock: Any) -> Any:
    """Patch `Thread.start` to carry the task along. Otherwise an effect would run unrecorded."""

    def start(self: threading.Thread) -> None:
        if (context := here()).scope is not None:
            self._perdure_here = context  # type: ignore[attr-defined]
        stock(self)

    return start
