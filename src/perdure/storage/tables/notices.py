"""The outbox: what the user's hook or webhook has yet to be told."""

import json
import time
import uuid

from perdure.core.messages import Agenda
from perdure.core.types.status import Notice
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, journal
from perdure.storage.tables import timers as timer_table

MAX_ATTEMPTS = 20


def post(session: Session, thread_id: str, question_id: str, event: str) -> None:
    session.put(
        "perdure_notices",
        thread_id=thread_id,
        id=uuid.uuid4().hex,
        question_id=question_id,
        event=event,
        made_at=time.time(),
    )


def undelivered(session: Session, thread_id: str, graph: str, is_open: bool) -> list[Notice]:
    """Oldest first. Those that would call someone to a question that is closed are dropped."""
    found = []
    for row in session.rows(
        "SELECT * FROM perdure_notices WHERE thread_id = ? ORDER BY made_at", [thread_id]
    ):
        question = interrupts.find(session, thread_id, row["question_id"])
        if question and (row["event"] == "expired" or (is_open and question.is_open)):
            shown = question.as_interrupt(json.loads(question.value_json))
            found.append(
                Notice(id=row["id"], event=row["event"], thread=thread_id, graph=graph, interrupt=shown)
            )
        else:
            delivered(session, thread_id, row["id"])
    return found


def delivered(session: Session, thread_id: str, notice_id: str) -> None:
    session.execute("DELETE FROM perdure_notices WHERE thread_id = ? AND id = ?", [thread_id, notice_id])


def failed(session: Session, notice: Notice, problem: str) -> None:
    where, named = "WHERE thread_id = ? AND id = ?", [notice.thread, notice.id]
    session.execute(f"UPDATE perdure_notices SET attempts = attempts + 1 {where}", named)
    if session.execute(f"DELETE FROM perdure_notices {where} AND attempts >= ?", [*named, MAX_ATTEMPTS]):
        detail = f"The {notice.event} notice failed {MAX_ATTEMPTS} times. The last time, {problem}."
        journal.note(session, notice.thread, "undelivered", notice.interrupt.id, detail)


def agenda(session: Session, thread_id: str) -> Agenda:
    waiting = session.row("SELECT 1 FROM perdure_notices WHERE thread_id = ? LIMIT 1", [thread_id])
    return Agenda(alarm=timer_table.earliest(session, thread_id), has_notices=bool(waiting))
