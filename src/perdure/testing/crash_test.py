"""Crashing a user's graph at every named point in turn."""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from perdure.client import Client, Thread, backend_of
from perdure.control.waits import polling
from perdure.core.errors import Refused
from perdure.core.task_exits import Abort
from perdure.core.text import brief
from perdure.core.types.status import Interrupt, State, Status
from perdure.storage.tables import census
from perdure.tasks.crash_points import Point

_Crash = tuple[Point, str, int]


@dataclass
class CrashHook:
    """Notes each crash point that a run passes, and crashes at the one that it is armed for."""

    armed: _Crash | None = None
    passed: list[_Crash] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, point: Point, name: str) -> None:
        with self._lock:
            crash = point, name, sum(each[:2] == (point, name) for each in self.passed)
            self.passed.append(crash)
        if crash == self.armed:
            raise Abort(f"A test crashed this attempt at {point} of {name}.")


@dataclass(frozen=True)
class CrashTest:
    """Runs a graph to its end, answering its interrupts on the way."""

    start: dict[str, Any]
    answer: Callable[[Interrupt], Any] | None
    observe: Callable[[], Iterable[Any]] | None
    skip: Callable[[float], Awaitable[None]] | None

    async def run(self, client: Client, hook: CrashHook) -> tuple[Status, Counter[Any]]:
        """Run one thread, and return how it ended and what it did to the world."""
        before = Counter(self.observe()) if self.observe else Counter()
        thread = await client.start(**self.start, id=uuid.uuid4().hex, by="requester")
        status = await self._to_the_end(thread)
        if self.observe:
            return status, Counter(self.observe()) - before
        # A second call with the same key is harmless if the service honours it, as the effect declares.
        calls = Counter(name for point, name, _ in hook.passed if point is Point.AFTER_CALL)
        for name, keys in (await backend_of(client).database.read(census.idempotent_keys)).items():
            calls[name] = min(calls[name], keys)
        return status, calls

    async def _to_the_end(self, thread: Thread) -> Status:
        """Answer and resume until the thread ends. It polls, as a time-skipping clock must be moved on."""
        while True:
            async for _ in polling():
                status = await thread.status()
                if status.state is not State.RUNNING and (status.interrupts or not status.wakes_at):
                    break
                if self.skip:
                    asleep_for = status.wakes_at.timestamp() - time.time() if status.wakes_at else 0
                    await self.skip(max(1, asleep_for))
            if status.state is State.PAUSED:
                await thread.resume()
            elif status.state is State.WAITING and status.interrupts:
                await self._answer(thread, status.interrupts[0])
            else:
                return status

    async def _answer(self, thread: Thread, interrupt: Interrupt) -> None:
        if interrupt.is_approval:
            policy = interrupt.value["policy"]
            names = policy["among"] or [f"approver {n}" for n in range(policy["approvers"])]
            for name in names[: policy["approvers"]]:
                await thread.approve(interrupt.id, by=name, roles=[policy["role"]] if policy["role"] else [])
        elif self.answer is None:
            raise Refused(
                f"The graph asks {brief(repr(interrupt.value))}. Pass `answer`, a function of the interrupt."
            )
        else:
            await thread.answer(interrupt.id, self.answer(interrupt))
