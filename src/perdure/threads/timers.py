"""Setting a new question's timers, and what happens when one of them is due."""

import json
from collections.abc import Sequence
from typing import Any

from perdure.core.durations import on_the_clock
from perdure.core.messages import BLOCK_PREFIX, BUDGET_PREFIX, is_interrupt
from perdure.core.text import brief
from perdure.core.types.limits import Timers
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, journal, notices, threads
from perdure.storage.tables import timers as timer_table
from perdure.storage.tables.interrupts import InterruptRecord, NewInterrupt
from perdure.storage.tables.threads import Stop, ThreadRecord
from perdure.storage.tables.timers import Timer, TimerKind
from perdure.threads import answers, requests

_EXPIRED = "Nobody decided in time."


def publish(
    session: Session,
    thread_id: str,
    new: Sequence[NewInterrupt],
    fallback: Timers | None,
    now: float,
    notify: bool,
) -> None:
    for ask in new:
        timers = ask.timers
        if is_interrupt(ask.id):
            timers = timers or threads.read_timers(session, thread_id) or fallback
        for alarm in timer_table.for_interrupt(ask.id, timers, now) if timers else ():
            timer_table.add(session, thread_id, alarm)
            if alarm.kind is TimerKind.EXPIRE:
                interrupts.change(session, thread_id, ask.id, expires_at=alarm.due_at)
        interrupts.emit(session, thread_id, ask.id)
        if notify and is_interrupt(ask.id):
            notices.post(session, thread_id, ask.id, "asked")
        elif notify and ask.id.startswith((BLOCK_PREFIX, BUDGET_PREFIX)):
            notices.post(session, thread_id, ask.id, "blocked")


def fire_due(session: Session, thread: ThreadRecord, now: float, notify: bool) -> None:
    """The caller holds the thread's row lock, which is what decides between an answer and its expiry."""
    requests.answer_fulfilled_waits(session, thread)
    for alarm in timer_table.take_due(session, thread.id, now):
        thread = threads.get(session, thread.id)
        if alarm.kind is TimerKind.DEADLINE:
            _fail(session, thread, past_deadline(alarm.due_at))
        elif (question := interrupts.find(session, thread.id, alarm.interrupt_id)) and question.is_open:
            event = _on_question(session, thread, question, alarm, now)
            if notify and not question.is_wait:
                notices.post(session, thread.id, question.id, event)


def past_deadline(deadline: float) -> str:
    return f"Its deadline passed at {on_the_clock(deadline)}."


def _on_question(
    session: Session, thread: ThreadRecord, question: InterruptRecord, alarm: Timer, now: float
) -> str:
    if alarm.kind is TimerKind.EXPIRE:
        _expire(session, thread, question, *alarm.detail)
        return "expired"
    if alarm.kind is TimerKind.ESCALATE:
        interrupts.change(session, thread.id, question.id, escalated_to=alarm.detail)
        journal.note(session, thread.id, "escalated", question.id, f"To the role {alarm.detail}.")
        return "escalated"
    if alarm.kind is TimerKind.REMIND_AGAIN:  # those that were missed while no worker was up count as one
        due_at = now + alarm.detail - (now - alarm.due_at) % alarm.detail
        timer_table.add(session, thread.id, Timer(question.id, alarm.kind, due_at, alarm.detail))
    return "reminder"


def _expire(
    session: Session, thread: ThreadRecord, question: InterruptRecord, then: str, default: Any
) -> None:
    misfit = None
    if then != "fail":
        # A timer has no authority, so it never approves.
        value = default if then == "default" and not question.is_approval else _rejection(question)
        if not (misfit := answers.impose(session, thread, question, value, answers.TIMER)):
            return
    reason = f"The question at {question.node} expired"
    reason += f", and the timer's answer does not fit it ({brief(misfit)})." if misfit else "."
    interrupts.change(session, thread.id, question.id, expires_at=None)  # a retry waits for a person
    journal.note(session, thread.id, "expired", question.id, reason)
    _fail(session, thread, reason)


def _rejection(question: InterruptRecord) -> Any:
    if question.is_approval:
        return {"decision": "reject", "reason": _EXPIRED}
    asked = json.loads(question.value_json)
    if isinstance(asked, dict) and isinstance(actions := asked.get("action_requests"), list):
        return {
            "decisions": [{"type": "reject", "message": _EXPIRED} for _ in actions]
        }  # LangChain's middleware
    return False


def _fail(session: Session, thread: ThreadRecord, reason: str) -> None:
    if not thread.is_ending:
        threads.stop(session, thread, Stop.FAIL, reason)
