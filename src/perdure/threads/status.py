"""A thread's status, put together from its rows."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from perdure.core.codec.decoding import decode
from perdure.core.errors import BadValue
from perdure.core.messages import is_interrupt
from perdure.core.types.status import ENDED, State, Status
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, threads
from perdure.storage.tables import requests as request_table
from perdure.storage.tables import timers as timer_table
from perdure.storage.tables.interrupts import InterruptRecord
from perdure.storage.tables.threads import ThreadRecord


def read_status(session: Session, thread: ThreadRecord, typed: bool) -> Status:
    """`typed` restores questions' Python types where it can, which may import the user's modules."""
    asked = [] if thread.state in ENDED else interrupts.unanswered(session, thread.id)
    state, reason = thread.state, thread.reason
    is_held = asked or thread.stopping or thread.obstacle
    if not is_held and state in (State.WAITING, State.PAUSED, State.BLOCKED):
        state, reason = State.RUNNING, None  # answered since `thread` was read
    waits = [question for question in asked if question.is_wait]
    wakes_at = min((wait.expires_at for wait in waits if wait.expires_at), default=None)
    deadline = None if state in ENDED else timer_table.deadline(session, thread.id)
    return Status(
        id=thread.id,
        graph=thread.graph,
        state=state,
        reason=reason,
        interrupts=[
            each.as_interrupt(_value(each, typed))
            for each in asked
            if is_interrupt(each.id) and not thread.is_ending
        ],
        stopping=thread.stopping.value if thread.stopping and state is State.RUNNING else None,
        turn=thread.turn,
        queued_turns=request_table.count_queued(session, thread.id, "send"),
        deadline=None if deadline is None else moment(deadline),
        wakes_at=None if wakes_at is None else moment(wakes_at),
        callbacks=[name for wait in waits if (name := json.loads(wait.value_json)["callback"])],
        version=thread.version,
        owner=thread.owner,
        metadata=threads.read_metadata(session, thread.id),
        result=threads.read_json(session, thread.id, "result") if state is State.COMPLETED else None,
        error=(threads.read_json(session, thread.id, "error") or reason) if state is State.FAILED else None,
        created_at=moment(thread.created_at),
        updated_at=moment(thread.updated_at),
    )


def _value(question: InterruptRecord, typed: bool) -> Any:
    if typed:
        with suppress(BadValue):
            return decode(question.value)
    return json.loads(question.value_json)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
