"""Bringing a thread to rest, once none of its tasks can go on, and saying why."""

import json
from collections.abc import Collection, Sequence

from perdure.core.durations import on_the_clock
from perdure.core.messages import is_interrupt
from perdure.core.types.status import State
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, threads, untracked
from perdure.storage.tables import requests as request_table
from perdure.storage.tables.interrupts import InterruptRecord
from perdure.storage.tables.threads import ThreadRecord
from perdure.threads import requests


def suspend(
    session: Session, thread: ThreadRecord, awaited: Collection[str]
) -> tuple[State, str | None, list[InterruptRecord]]:
    """The thread's state, the reason, and its open questions. It stays running if it has work after all."""
    requests.answer_fulfilled_waits(session, thread)
    open_now = interrupts.unanswered(session, thread.id)
    if awaited:
        open_now = [question for question in open_now if question.id in awaited]
    is_edited = not (thread.obstacle or thread.compensating) and request_table.count_queued(
        session, thread.id, "update"
    )
    reason: str | None
    if thread.is_ending or is_edited:
        return State.RUNNING, None, open_now
    if thread.stopping:
        state, reason = State.PAUSED, thread.stop_reason
    elif thread.obstacle:
        state, reason = State.BLOCKED, thread.obstacle
    elif not awaited or len(open_now) < len(awaited):
        return State.RUNNING, None, open_now
    else:
        state, reason = _held_by(open_now)
        interrupts.close_all_but(session, thread.id, awaited)
        untracked.drop(session, thread.id)
    threads.set_state(session, thread.execution, state, reason)
    return state, reason, open_now


def _held_by(open_now: Sequence[InterruptRecord]) -> tuple[State, str]:
    if blocks := [question for question in open_now if question.is_block or question.is_budget]:
        return State.BLOCKED, json.loads(blocks[0].value_json)["why"]
    if asking := [question for question in open_now if is_interrupt(question.id)]:
        count = "an answer" if len(asking) == 1 else f"{len(asking)} answers"
        return State.WAITING, f"Waiting for {count} at {_nodes(asking)}."
    if pauses := [question for question in open_now if question.is_pause]:
        return State.PAUSED, f"At a breakpoint {_nodes(pauses)}."
    first = min(open_now, key=lambda question: question.expires_at or float("inf"))
    name = json.loads(first.value_json)["callback"]
    doing = f"Waiting for the callback {name!r}" if name else "Sleeping"
    until = f" until {on_the_clock(first.expires_at)}" if first.expires_at else ""
    return State.WAITING, f"{doing} at {first.node}{until}."


def _nodes(asked: Sequence[InterruptRecord]) -> str:
    return ", ".join(dict.fromkeys(question.node for question in asked))
