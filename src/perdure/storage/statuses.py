"""A thread's status, put together from its rows."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from perdure._errors import BadValue
from perdure._status import ENDED, Interrupt, State, Status
from perdure.storage import questions, threads
from perdure.storage.database import Session
from perdure.storage.decoding import decode
from perdure.storage.questions import Question
from perdure.storage.threads import ThreadRecord


def read_status(session: Session, thread: ThreadRecord, typed: bool) -> Status:
    """`typed` restores questions' Python types where it can, which may import the user's modules."""
    asked = [] if thread.state in ENDED else questions.unanswered(session, thread.id)
    state, reason = thread.state, thread.reason
    if not asked and state in (State.WAITING, State.PAUSED, State.BLOCKED):
        state, reason = State.RUNNING, None  # answered since `thread` was read
    return Status(
        id=thread.id,
        graph=thread.graph,
        state=state,
        reason=reason,
        interrupts=[
            Interrupt(
                id=each.id,
                is_approval=each.is_approval,
                value=_value(each, typed),
                node=each.node,
                response_schema=each.schema,
            )
            for each in asked
            if not each.is_pause and not each.is_block
        ],
        result=threads.read_json(session, thread.id, "result") if state is State.COMPLETED else None,
        error=(threads.read_json(session, thread.id, "error") or reason) if state is State.FAILED else None,
        created_at=_moment(thread.created_at),
        updated_at=_moment(thread.updated_at),
    )


def _value(question: Question, typed: bool) -> Any:
    if typed:
        with suppress(BadValue):
            return decode(question.value)
    return json.loads(question.value_json)


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
