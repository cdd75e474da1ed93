"""Incoming signals, and what they have come to: answers, or a reason to plan again."""

import asyncio
import json
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from temporalio import workflow

from perdure._messages import CANCELLED, DECIDE, RING, Decide, Decided, Execution, Signal, Start
from perdure.workflows.calls import bookkeeping
from perdure.workflows.timers import Timers


class Inbox:
    """Has each signal and timer judged, in order of arrival. The verdict is the database's."""

    timers: Timers

    def __init__(self) -> None:
        self._unread: deque[Signal] = deque()
        self._answered: set[str] = set()
        self.last_refusal: str | None = None
        self.is_cancelled = False
        """Temporal has been asked to cancel this run."""
        self.says_stop = False
        self.says_wake = False
        self.next_turn: Execution | None = None

    def open(self, start: Start) -> None:
        self._unread = deque([*start.inbox, *self._unread])
        self.timers = Timers(start.execution, start.agenda, lambda now: self._post(RING, now=now))
        self._reader = asyncio.create_task(self._read(start))

    def receive(self, name: str, arguments: Sequence[Any], pauses: tuple[str, ...] = ()) -> None:
        self._post(name, as_text(arguments), pauses=pauses)

    def receive_cancellation(self) -> None:
        self.is_cancelled = self.says_stop = True
        self._post(CANCELLED)

    def hand_over(self) -> tuple[Signal, ...]:
        """The signals for the next run. One being judged is judged again, with the same verdict."""
        return tuple(self._unread)

    async def catch_up(self) -> None:
        """Wait until the database has all that has arrived. What plans from it next is then up to date."""
        await workflow.wait_condition(
            lambda: not self._unread or workflow.info().is_continue_as_new_suggested()
        )
        self.says_stop = self.says_wake = False

    @property
    def is_empty(self) -> bool:
        return not self._unread

    def note_answered(self, ids: Iterable[str]) -> None:
        self._answered.update(ids)

    def has_answer(self, ids: Collection[str]) -> bool:
        return not self._answered.isdisjoint(ids)

    def take_answers(self, ids: Collection[str]) -> None:
        self._answered.difference_update(ids)

    def _post(self, name: str, body: str | None = "", **details: Any) -> None:
        self._unread.append(Signal(id=workflow.uuid4().hex, name=name, body=body, **details))

    async def _read(self, start: Start) -> None:
        while True:
            await workflow.wait_condition(lambda: bool(self._unread))
            request = Decide(execution=start.execution, signal=self._unread[0])
            decided = await bookkeeping(DECIDE, request, Decided, start.lease_seconds)
            if self._unread.popleft().name != RING:
                self.last_refusal = decided.refused
            self.note_answered(decided.answered)
            self.timers.note(decided.agenda)
            self.says_stop |= decided.stop
            self.says_wake |= decided.wake
            self.next_turn = self.next_turn or decided.next


def as_text(arguments: Sequence[Any]) -> str | None:
    """See `Signal.body`."""
    try:
        text = json.dumps(arguments[0], ensure_ascii=False, separators=(",", ":")) if arguments else ""
    except (TypeError, RecursionError):
        return None
    return text.encode("utf-8", "backslashreplace").decode() if len(arguments) <= 1 else None
