"""The events that one attempt emits. They go with the attempt's next write, behind its lease."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from perdure.core.task_exits import Abort
from perdure.core.text import jsonable
from perdure.storage.database import Database, Session
from perdure.storage.tables import events

BATCH_SECONDS = 0.025
"""The longest that an event waits for a write to go with, in a worker that is not busy."""
_SECONDS_PER_ATTEMPT = 0.004
"""A busy worker sends larger batches, so that streaming never takes most of its time."""

_JOINED = {"token": ("message", "text"), "tool_call": ("id", "arguments")}
"""For events that come in pieces: what the pieces have in common, and the field that adds up."""


class EventBuffer:
    """One attempt's unsaved events. It works from any thread."""

    def __init__(self, thread_id: str) -> None:
        self._thread_id = thread_id
        self._drafts: list[events.Draft] = []
        self._lock, self._saving = threading.Lock(), threading.Lock()
        self._started: set[str] | None = None
        self.on_news: Callable[[], None] | None = None
        """Events are dropped while this is None: in a replay, and once the attempt is over."""

    def begin_step(self) -> None:
        """Note that no other attempt has begun the due tasks, so the log need not be asked about them."""
        self._started = set()

    def emit(self, type: str, /, **data: Any) -> None:
        """Buffer an event, joining it to the last if they are pieces of one text."""
        if (on_news := self.on_news) is None:
            return
        draft = events.Draft(type, jsonable(data))  # a copy, as the node may go on to change it
        with self._lock:
            if type == events.STARTED and self._started is not None and data["step"] not in self._started:
                self._started.add(data["step"])
                draft.data.update(attempt=1, after=None)
            last = self._drafts[-1] if self._drafts else None
            same, growing = _JOINED.get(type, ("", ""))
            if same and last and last.type == type and last.data[same] == data[same]:
                last.data[growing] += data[growing]
            else:
                self._drafts.append(draft)
        if last is None:
            on_news()

    @property
    def waiting_since(self) -> float | None:
        with self._lock:
            return self._drafts[0].at if self._drafts else None

    @contextmanager
    def saving(self) -> Iterator[Callable[[Session], None]]:
        """Yield what saves the events in a transaction. If the block raises, they are unsaved again."""
        with self._saving:  # batches must not overtake each other
            with self._lock:
                batch, self._drafts = self._drafts, []
            tries = 0

            def save(session: Session) -> None:
                nonlocal tries
                tries += 1
                if batch and not (tries > 1 and events.holds(session, self._thread_id, batch[0])):
                    events.append(session, self._thread_id, batch)

            try:
                yield save
            except BaseException:
                with self._lock:
                    self._drafts[:0] = batch
                raise


class EventFlusher:
    """Writes the events that no write has come for. It has a thread of its own, which no node can block."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._flushes: dict[EventBuffer, Callable[[], None]] = {}
        self._has_news, self._is_closed = threading.Event(), False
        threading.Thread(target=self._deliver, name="perdure-events", daemon=True).start()

    @contextmanager
    def serving(self, buffer: EventBuffer, flush: Callable[[], None]) -> Iterator[None]:
        self._flushes[buffer], buffer.on_news = flush, self._has_news.set
        try:
            yield
        finally:
            buffer.on_news = None
            self._flushes.pop(buffer, None)

    def close(self) -> None:
        self._is_closed = True
        self._has_news.set()

    def _deliver(self) -> None:
        while self._has_news.wait() and not self._is_closed:
            self._has_news.clear()
            time.sleep(BATCH_SECONDS)
            began, ripe = time.monotonic(), time.time() - BATCH_SECONDS / 2
            ages = {each: since for each in list(self._flushes) if (since := each.waiting_since)}
            due = [each for each, since in ages.items() if since < ripe or since > time.time()]
            if len(due) < len(ages):
                self._has_news.set()
            with suppress(RuntimeError):  # the database has been closed
                wait([self._database.begin(partial(self._flush, each)) for each in due], timeout=1)
            time.sleep(max(0, began + len(due) * _SECONDS_PER_ATTEMPT - BATCH_SECONDS - time.monotonic()))

    def _flush(self, buffer: EventBuffer) -> None:
        try:
            if buffer.waiting_since and (flush := self._flushes.get(buffer)):
                flush()
        except Abort:  # the attempt finds that out for itself
            buffer.on_news = None
            self._flushes.pop(buffer, None)
