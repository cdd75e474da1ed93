"""A thread's status, put together from its rows."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from perdure.core.codec.decoding import decode
from perdure.core.errors import BadValue
from perdure.core.interrupts import InterruptKind
from perdure.core.types.status import ENDED, State, Status
from perdure.core.types.thread import ThreadRecord
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, results, threads
from perdure.storage.tables import runs as run_table
from perdure.storage.tables import timers as timer_table
from perdure.storage.tables.interrupts import InterruptRecord


def read_status(session: Session, thread: ThreadRecord, typed: bool) -> Status:
    """Build the status. `typed` restores interrupts' Python types, which may import the user's modules."""
    asked = [] if thread.state in ENDED else interrupts.unanswered(session, thread.id)
    life, state, reason = thread.lifecycle, thread.state, thread.lifecycle.reason
    if not asked and not life.is_held and state in (State.WAITING, State.PAUSED, State.BLOCKED):
        state, reason = State.RUNNING, None  # answered since `thread` was read
    listed = [each for each in asked if each.kind.is_listed]
    waits = [interrupt for interrupt in asked if interrupt.kind is InterruptKind.WAIT]
    wakes_at = min((wait.expires_at for wait in waits if wait.expires_at), default=None)
    deadline = None if state in ENDED else timer_table.deadline(session, thread.id)
    return Status(
        id=thread.id,
        graph=thread.run.graph,
        state=state,
        reason=reason,
        interrupts=[] if life.is_ending else [each.as_interrupt(_value(each, typed)) for each in listed],
        stopping=life.stopping.value if life.stopping and state is State.RUNNING else None,
        turn=thread.run.number,
        queued_turns=run_table.count_queued(session, thread.id),
        deadline=None if deadline is None else moment(deadline),
        wakes_at=None if wakes_at is None else moment(wakes_at),
        callbacks=[name for wait in waits if (name := wait.data["callback"])],
        version=thread.code.version,
        owner=thread.info.owner,
        metadata=threads.read_metadata(session, thread.id),
        result=results.read_json(session, thread.id, "result") if state is State.COMPLETED else None,
        error=(results.read_json(session, thread.id, "error") or reason) if state is State.FAILED else None,
        created_at=moment(thread.info.created_at),
        updated_at=moment(thread.updated_at),
    )


def _value(interrupt: InterruptRecord, typed: bool) -> Any:
    if typed:
        with suppress(BadValue):
            return decode(interrupt.value)
    return interrupt.data


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
