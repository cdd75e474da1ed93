"""Suspending a thread once none of its tasks can go on, and saying why."""

from collections.abc import Collection, Sequence

from perdure.core.durations import on_the_clock
from perdure.core.interrupts import InterruptKind
from perdure.core.lifecycle import Trigger
from perdure.core.types.status import State
from perdure.core.types.thread import ThreadRecord
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, untracked
from perdure.storage.tables import requests as request_table
from perdure.threads import requests, transitions


def suspend(
    session: Session, thread: ThreadRecord, awaited: Collection[str]
) -> tuple[State, str | None, list[interrupts.InterruptRecord]]:
    """Return the thread's state, the reason, and its open interrupts. It runs on if it has work after all."""
    requests.answer_fulfilled_waits(session, thread)
    life = thread.lifecycle
    open_now = [
        each for each in interrupts.unanswered(session, thread.id) if each.id in awaited or not awaited
    ]
    can_be_edited = not life.blocker and not life.compensating
    if life.is_ending or (can_be_edited and request_table.has_queued_update(session, thread.id)):
        return State.RUNNING, None, open_now
    if life.is_held:
        trigger, reason = Trigger.TASKS_STOPPED, None
    elif not awaited or len(open_now) < len(awaited):
        return State.RUNNING, None, open_now
    else:
        trigger, reason = _awaits(open_now)
        interrupts.close_all_but(session, thread.id, awaited)
        untracked.drop(session, thread.id)
    after = transitions.apply(session, thread.execution, trigger, reason) or life
    return after.state, after.reason, open_now


def _awaits(open_now: Sequence[interrupts.InterruptRecord]) -> tuple[Trigger, str]:
    if blocking := [each for each in open_now if each.kind.blocks]:
        return Trigger.AWAITS_OPERATOR, blocking[0].data["why"]
    if asking := [each for each in open_now if each.kind.is_listed]:
        count = "an answer" if len(asking) == 1 else f"{len(asking)} answers"
        return Trigger.AWAITS_ANSWER, f"Waiting for {count} at {_nodes(asking)}."
    if breakpoints := [each for each in open_now if each.kind is InterruptKind.BREAKPOINT]:
        return Trigger.AWAITS_RESUME, f"At a breakpoint {_nodes(breakpoints)}."
    first = min(open_now, key=lambda wait: wait.expires_at or float("inf"))
    doing = f"Waiting for the callback {name!r}" if (name := first.data["callback"]) else "Sleeping"
    until = f" until {on_the_clock(first.expires_at)}" if first.expires_at else ""
    return Trigger.AWAITS_ANSWER, f"{doing} at {first.node}{until}."


def _nodes(asked: Sequence[interrupts.InterruptRecord]) -> str:
    return ", ".join(dict.fromkeys(each.node for each in asked))
