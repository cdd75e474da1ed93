"""`perdure_thread_runs`: each input that a thread has been given, whether it is queued or has begun."""

from typing import Any, Literal

from perdure.core.codec.decoding import decode
from perdure.core.types.thread import Run
from perdure.core.validation import Options
from perdure.storage.database import Private, Session

_QUEUED = "thread_id = ? AND stage = 'queued'"


def insert(
    session: Session,
    thread_id: str,
    run: Run,
    input: bytes,
    stage: Literal["queued", "begun", "dropped"],
    options: bytes | None = None,
) -> None:
    """Store a run with its encoded input. Without `options` it has the thread's context and config."""
    encoded = {"input": Private(input), "options": Private(options)}
    session.put("perdure_thread_runs", thread_id=thread_id, **vars(run), **encoded, stage=stage)


def next_queued(session: Session, thread_id: str) -> Run | None:
    sql = f"SELECT number, graph, requester FROM perdure_thread_runs WHERE {_QUEUED} ORDER BY number LIMIT 1"
    row = session.row(sql, [thread_id])
    return Run(**row) if row else None


def count_queued(session: Session, thread_id: str) -> int:
    return int(session.value(f"SELECT count(*) FROM perdure_thread_runs WHERE {_QUEUED}", [thread_id]))


def last_number(session: Session, thread_id: str) -> int:
    return int(session.value("SELECT max(number) FROM perdure_thread_runs WHERE thread_id = ?", [thread_id]))


def mark_begun(session: Session, thread_id: str, number: int) -> None:
    sql = "UPDATE perdure_thread_runs SET stage = 'begun' WHERE thread_id = ? AND number = ?"
    session.send(sql, [thread_id, number])


def drop_queued(session: Session, thread_id: str) -> None:
    session.send(f"UPDATE perdure_thread_runs SET stage = 'dropped' WHERE {_QUEUED}", [thread_id])


def read_input(session: Session, thread_id: str, number: int) -> Any:
    sql = "SELECT input FROM perdure_thread_runs WHERE thread_id = ? AND number = ?"
    return decode(session.value(sql, [thread_id, number]))


def encoded_options(session: Session, thread_id: str) -> bytes:
    """Return the context and config of the thread's current run, as they are stored."""
    sql = (
        "SELECT coalesce(r.options, t.options) FROM perdure_threads t "
        "JOIN perdure_thread_runs r ON r.thread_id = t.id AND r.number = t.turn WHERE t.id = ?"
    )
    return bytes(session.value(sql, [thread_id]))


def read_options(session: Session, thread_id: str) -> Options:
    return Options(*decode(encoded_options(session, thread_id)))
