"""`perdure_untracked`: UntrackedValue channels, kept only on their way from one activity to the next."""

from typing import Any

from perdure.core.codec.decoding import decode
from perdure.storage.database import Private, Session

AT_CHECKPOINT = ""
"""In place of a task id: the values that the step begins with."""


def carry(session: Session, thread_id: str, checkpoint: str, task: str, value: bytes) -> None:
    key = {"thread_id": thread_id, "checkpoint_id": checkpoint, "task_id": task}
    session.upsert("perdure_untracked", key, value=Private(value))


def drop(session: Session, thread_id: str, before: str | None = None) -> None:
    """Forget what was carried to checkpoints older than `before`, or to any."""
    older, values = ("", []) if before is None else (" AND checkpoint_id < ?", [before])
    session.send(f"DELETE FROM perdure_untracked WHERE thread_id = ?{older}", [thread_id, *values])


def carried_to(session: Session, thread_id: str, checkpoint: str) -> dict[str, Any]:
    sql = "SELECT task_id, value FROM perdure_untracked WHERE thread_id = ? AND checkpoint_id = ?"
    return {row["task_id"]: decode(row["value"]) for row in session.rows(sql, [thread_id, checkpoint])}
