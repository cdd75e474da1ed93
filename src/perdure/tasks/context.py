"""Where an effect is called from: which attempt, which task, and what that task has called so far."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from langgraph.errors import GraphInterrupt

from perdure.core.codec.digest import digest
from perdure.core.errors import Rejected, Unavailable
from perdure.core.interrupts import InterruptKind
from perdure.core.task_exits import Abort, AwaitAnswer, TaskExit
from perdure.core.types.declaration import Declaration, Done
from perdure.core.types.limits import Timers
from perdure.core.types.rules import Rules
from perdure.core.types.thread import ThreadRecord
from perdure.storage.artifacts import ArtifactStore
from perdure.storage.database import Database, Session
from perdure.storage.tables import journal, replies
from perdure.storage.tables import requests as request_table
from perdure.storage.tables.leases import Lease
from perdure.storage.tables.ledger import EffectRecord
from perdure.tasks.crash_points import CrashHook, Point
from perdure.tasks.events import EventBuffer
from perdure.tasks.meter import Meter
from perdure.threads.authorizer import AuthorizerCaller

T = TypeVar("T")
H = TypeVar("H", bound=TaskExit)


@dataclass(eq=False)
class Attempt:
    """What one activity attempt lends to the effects that are called in it."""

    database: Database
    lease: Lease
    thread: ThreadRecord
    authority: AuthorizerCaller
    rules: Rules
    clock: Callable[[], float]
    lease_seconds: float
    max_attempts: int
    crash: CrashHook
    meter: Meter
    shelf: ArtifactStore
    ended: Abort | None = None
    """Set once this attempt may start no more effects."""
    crashed: Abort | None = None
    in_flight: set[object] = field(default_factory=set)
    answers: Mapping[str, Any] = field(default_factory=dict)
    """To the questions of the step that it began in."""
    timers: dict[str, Timers] = field(default_factory=dict)
    """For the questions that its tasks have raised, by id."""
    tool_replies: dict[str, Any] = field(default_factory=dict)
    """Of the tools that have finished in this step, by call id."""
    scopes_presented: set[str] = field(default_factory=set)
    """What its guarded effects have sought a grant for."""
    undoing: str | None = None
    """The effect that it compensates."""
    narrator: EventBuffer = field(init=False)

    def __post_init__(self) -> None:
        self.narrator = EventBuffer(self.thread.id)

    def write(self, change: Callable[[Session], T]) -> T:
        """A fenced transaction. Blocks."""

        def fenced(session: Session) -> T:
            if self.crashed:
                raise self.crashed
            self.lease.check(session)
            self.meter.charge(session, used)
            save_events(session)
            return change(session)

        try:
            with self.narrator.saving() as save_events, self.meter.saving() as used:
                return self.database.write_sync(fenced)
        except Unavailable as error:
            raise Abort(str(error)) from error

    async def awrite(self, change: Callable[[Session], T]) -> T:
        return await self.database.offload(lambda: self.write(change))

    def callback(self, name: str) -> tuple[Any, str | None] | None:
        """Its value and its sender, if it has come. Blocks."""
        try:
            came = self.database.read_sync(
                lambda s: request_table.accepted(s, self.thread.id, "callback", name)
            )
        except Unavailable as error:
            raise Abort(str(error)) from error
        return (came.body["value"], came.sender) if came else None

    def recorded(
        self, declared: Declaration, scope: "Scope", arguments: dict[str, Any], fingerprint: str
    ) -> Done | None:
        """In a replay, what the call came to. None in a real attempt, which goes to the ledger."""
        return None

    def recall(self, tool_call: str) -> Any:
        """What is known of a call that an earlier turn left open. Blocks."""
        return self.database.read_sync(lambda session: replies.recall(session, self.thread.id, tool_call))

    def time_questions(self, stop: BaseException, timers: Timers | None) -> None:
        """Give `timers` to the questions that `stop` carries, unless something nearer to them has."""
        asked = stop.args[0] if isinstance(stop, GraphInterrupt) and stop.args else ()
        for id in [stop.interrupt_id] if isinstance(stop, AwaitAnswer) else [each.id for each in asked]:
            if timers and InterruptKind.of(id).is_listed:
                self.timers.setdefault(id, timers)

    def reach(self, point: Point, name: str) -> None:
        try:
            self.crash(point, name)
        except Abort as crash:
            self.crashed = self.ended = crash
            raise


@dataclass(eq=False)
class Scope:
    """One run of one task, at any depth. A retry gets a new scope with the same `place`."""

    attempt: Attempt
    place: str
    node: str
    parent: "Scope | None"
    halts: list[TaskExit]
    """Shared by all the scopes of one top-level task, as `in_flight` is."""
    in_flight: set[object]
    task: str = ""
    """LangGraph's id for it."""
    halted: TaskExit | None = None
    closed: bool = False
    lock: threading.Condition = field(default_factory=threading.Condition)
    unclaimed: dict[str, list[EffectRecord]] = field(default_factory=dict)
    """By effect name: the calls of earlier runs that this run has not made again yet."""
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    """Entries that were not done, and were raised into this task."""

    @property
    def nodes(self) -> list[str]:
        """This task's node, and those that it runs within."""
        return [self.node, *(self.parent.nodes if self.parent else ())]

    @property
    def tasks(self) -> str:
        return f"{self.task} {self.parent.tasks}" if self.parent else self.task

    @property
    def payers(self) -> list[str]:
        return self.attempt.meter.payers(self.nodes)

    def tell(self, type: str, /, **data: Any) -> None:
        """Add to the event log, unless this run of the task is over."""
        if not self.closed:
            self.attempt.narrator.tell(type, step=self.place, **data)

    def spend(self, needing: Collection[str], **amounts: float) -> None:
        """Charge `amounts`, or halt if a budget that it is `needing` is spent. Blocks under a limit."""
        meter, payers = self.attempt.meter, self.payers

        def charge(session: Session) -> AwaitAnswer | None:
            if not (hold := meter.hold(session, payers, needing, self.place)) and amounts:
                meter.charge(session, dict.fromkeys(payers, amounts))
            return hold

        if not meter.is_limited(payers, [*needing, *amounts]):
            meter.note(payers, **amounts)
            return
        try:
            if hold := self.attempt.write(charge):
                raise hold
        except TaskExit as halt:
            raise self.halt(halt) from None

    def require_allowed(self, effect: str) -> None:
        agents = self.attempt.rules.agents
        for node in self.nodes:
            if node in agents and (allowed := agents[node].effects) is not None and effect not in allowed:
                raise self.refuse(node, effect, f"It is not among the effects of agent {node!r}.")

    def refuse(self, agent: str, action: str, why: str) -> Rejected:
        """Audit that an agent went outside its lists. Blocks."""
        thread_id, once = self.attempt.thread.id, digest("refused", self.place, action)
        try:
            self.attempt.write(
                lambda s: journal.note(
                    s, thread_id, "refused", agent, f"{action}. {why}", by=agent, once=once
                )
            )
        except TaskExit as halt:
            raise self.halt(halt) from None
        return Rejected(action, "Perdure", why)

    def next_number(self, kind: str) -> int:
        with self.lock:
            self.counts[kind] += 1
            return self.counts[kind] - 1

    def halt(self, halt: H) -> H:
        """Mark this task and its callers, so that none of their results is kept."""
        if halt not in self.halts:
            self.halts.append(halt)
        scope: Scope | None = self
        while scope is not None:
            scope.halted, scope = scope.halted or halt, scope.parent
        return halt


async def drain(in_flight: set[object]) -> None:
    """Wait for effects that are under way, so that their receipts are kept."""
    while in_flight:
        await asyncio.sleep(0.01)


@dataclass(frozen=True)
class Here:
    scope: Scope | None = None
    tool_call: str | None = None
    key: str | None = None
    """Inside an effect: its key."""


_here: ContextVar[Here] = ContextVar("perdure_here")


def here() -> Here:
    return _here.get(None) or getattr(threading.current_thread(), "_perdure_here", None) or Here()


@contextmanager
def being(place: Here) -> Iterator[None]:
    token = _here.set(place)
    try:
        yield
    finally:
        _here.reset(token)


def pool_submit(stock: Any) -> Any:
    """Patch `ThreadPoolExecutor.submit` to carry the task along. Otherwise an effect would run unrecorded."""

    def submit(self: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context = here()
        if context.scope is None:
            return stock(self, function, *args, **kwargs)

        def run() -> Any:
            with being(context):
                return function(*args, **kwargs)

        with being(Here()):  # a pool's threads outlive the task that first needed them
            return stock(self, run)

    return submit


def thread_start(stock: Any) -> Any:
    """Patch `Thread.start` to carry the task along. Otherwise an effect would run unrecorded."""

    def start(self: threading.Thread) -> None:
        if (context := here()).scope is not None:
            self._perdure_here = context  # type: ignore[attr-defined]
        stock(self)

    return start
