"""The record of AG-UI runs. With it and the log, any gateway process makes the very same stream."""

import json

from perdure.core.text import to_json
from perdure.core.types.agui import Run
from perdure.storage.database import Private, Session
from perdure.storage.tables import threads


def find(session: Session, thread_id: str, run_id: str) -> Run | None:
    row = session.row(
        "SELECT run_json FROM perdure_agui_runs WHERE thread_id = ? AND id = ?", [thread_id, run_id]
    )
    return Run(**json.loads(row["run_json"])) if row else None


def last_sent(session: Session, thread_id: str) -> Run | None:
    sql = (
        "SELECT id FROM perdure_agui_runs WHERE thread_id = ? AND turn IS NOT NULL ORDER BY turn DESC LIMIT 1"
    )
    row = session.row(sql, [thread_id])
    return find(session, thread_id, row["id"]) if row else None


def save(session: Session, thread_id: str, run_id: str, run: Run) -> Run:
    """Returns the one that stands, which may be that of a twin request."""
    threads.get(session, thread_id, lock=True)
    first = find(session, thread_id, run_id)
    if first and (first.ends_from is not None or run.ends_from is None):
        return first
    session.insert(
        "perdure_agui_runs",
        "(thread_id, id) DO UPDATE SET turn = excluded.turn, run_json = excluded.run_json",
        thread_id=thread_id,
        id=run_id,
        turn=run.turn,
        run_json=Private(to_json(run)),
    )
    return run


def forget(session: Session, thread_id: str, run_id: str) -> None:
    """One that was refused, so that its id can be used again."""
    if (run := find(session, thread_id, run_id)) and run.ends_from is None:
        session.execute("DELETE FROM perdure_agui_runs WHERE thread_id = ? AND id = ?", [thread_id, run_id])
