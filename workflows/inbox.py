"""Incoming signals, and which questions they have answered."""

import asyncio
import json
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from temporalio import workflow

from perdure._messages import DECIDE, Decide, Decided, Execution, Signal
from perdure.workflows.calls import bookkeeping


class Inbox:
    """Has each signal judged, in order of arrival. The verdict is the database's, not the workflow's."""

    def __init__(self) -> None:
        self._unread: deque[Signal] = deque()
        self._answered: set[str] = set()
        self._reader: asyncio.Task[None] | None = None
        self.last_refusal: str | None = None

    def receive(self, name: str, arguments: Sequence[Any], pauses: tuple[str, ...]) -> None:
        self._unread.append(
            Signal(id=workflow.uuid4().hex, name=ascii(name)[1:-1], body=as_text(arguments), pauses=pauses)
        )

    def open(self, execution: Execution, lease: float, carried: Iterable[Signal]) -> None:
        self._unread = deque([*carried, *self._unread])
        self._reader = asyncio.create_task(self._read(execution, lease))

    def hand_over(self) -> tuple[Signal, ...]:
        """The signals for the next run. One being judged is judged again, with the same verdict."""
        return tuple(self._unread)

    async def drain(self) -> None:
        await workflow.wait_condition(lambda: not self._unread)

    def note_answered(self, ids: Iterable[str]) -> None:
        self._answered.update(ids)

    def has_answer(self, ids: Collection[str]) -> bool:
        return not self._answered.isdisjoint(ids)

    def take_answers(self, ids: Collection[str]) -> None:
        self._answered.difference_update(ids)

    async def _read(self, execution: Execution, lease: float) -> None:
        while True:
            await workflow.wait_condition(lambda: bool(self._unread))
            decided = await bookkeeping(
                DECIDE, Decide(execution=execution, signal=self._unread[0]), Decided, lease
            )
            self._unread.popleft()
            self.note_answered(decided.answered)
            self.last_refusal = decided.refused


def as_text(arguments: Sequence[Any]) -> str | None:
    """See `Signal.body`."""
    try:
        text = json.dumps(arguments[0], ensure_ascii=False, separators=(",", ":")) if arguments else ""
    except (TypeError, RecursionError):
        return None
    return text.encode("utf-8", "backslashreplace").decode() if len(arguments) <= 1 else None
