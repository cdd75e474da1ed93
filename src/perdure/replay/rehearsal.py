"""An attempt that reaches nothing outside: its effects, answers and callbacks all come from the record."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from perdure.core.codec.decoding import decode
from perdure.core.codec.digest import digest
from perdure.core.errors import NotDone, Rejected
from perdure.core.lifecycle import Lifecycle
from perdure.core.messages import Execution
from perdure.core.task_exits import Blocked
from perdure.core.text import brief, readable
from perdure.core.types.declaration import Declaration, Done
from perdure.core.types.rules import Rules
from perdure.core.types.thread import GraphCode, Run, ThreadInfo, ThreadRecord
from perdure.replay.record import Called, Record
from perdure.storage.artifacts import ArtifactStore
from perdure.storage.database import Session
from perdure.storage.tables.interrupts import InterruptRecord, StepInterrupts, langgraph_id
from perdure.tasks.context import Attempt, Scope
from perdure.tasks.meter import Meter

T = TypeVar("T")


class _NoDatabase:
    async def offload(self, call: Callable[[], T]) -> T:
        return call()


class Rehearsal(Attempt):
    def __init__(self, record: Record, turn: int, rules: Rules, shelf: ArtifactStore) -> None:
        unused: Any = None
        thread = ThreadRecord(
            ThreadInfo(record.thread, "", "", None, 0, record.fork_salt, record.forked_at, record.floor),
            Run(turn, record.graph, None),
            Execution(thread=record.thread, number=0),
            Lifecycle(),
            GraphCode(None, None, record.renames),
            0,
        )
        super().__init__(
            cast(Any, _NoDatabase()),
            unused,
            thread,
            unused,
            rules,
            time.time,
            0,
            1,
            lambda *_: None,
            Meter(record.thread),
            shelf,
        )
        self._record, self._lock = record, threading.Lock()
        self._taken: set[tuple[Scope, str]] = set()
        self.receipts_reused = 0

    def write(self, change: Callable[[Session], T]) -> T:
        return cast(T, None)

    def recall(self, tool_call: str) -> Any:
        return ""

    def callback(self, name: str) -> tuple[Any, str | None] | None:
        came = self._record.callbacks.get(name)
        return came and (decode(came[0])["value"], came[1])

    def recorded(
        self, declared: Declaration, scope: Scope, arguments: dict[str, Any], fingerprint: str
    ) -> Done:
        with self._lock:
            if entry := self._entry(declared, scope, declared.business_key(arguments), fingerprint):
                self._taken.add((scope, entry.id))
        if entry and entry.receipt is not None:
            self.receipts_reused += 1
            return Done(decode(entry.receipt))
        if entry and entry.rejected_by:
            raise Rejected(entry.name, *entry.rejected_by)
        if entry and entry.state == "not_done":
            raise NotDone(entry.note)
        scope.require_allowed(declared.name)
        raise Blocked(f"It calls {declared.name} with {brief(readable(arguments))}, which has no receipt.")

    def _entry(self, declared: Declaration, scope: Scope, key: str | None, fingerprint: str) -> Called | None:
        same = [each for each in self._record.effects if each.fingerprint == fingerprint]
        if key is not None:
            return next((each for each in same if each.id == digest(declared.name, key)), None)
        mine = [each for each in same if each.place == scope.place and (scope, each.id) not in self._taken]
        return next(
            iter(mine or [each for each in same if each.is_from_file and not each.is_positional]), None
        )


def questions_at(record: Record, checkpoint: str) -> StepInterrupts:
    step = StepInterrupts()
    for asked in record.questions:
        if asked.checkpoint == checkpoint and not asked.withdrawn and asked.answer is not None:
            id = langgraph_id(asked.id)
            step.answers[id] = decode(asked.answer)
            step.standing[id] = InterruptRecord(
                id, asked.node, b"", asked.value_json, None, "", True, None, None, None
            )
    return step
