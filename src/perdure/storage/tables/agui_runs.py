"""`perdure_agui_runs`: the record of each AG-UI run."""

import json

from perdure.core.text import to_json
from perdure.core.types.agui import AguiRun
from perdure.storage.database import Private, Session
from perdure.storage.tables import threads


def find(session: Session, thread_id: str, run_id: str) -> AguiRun | None:
    return _select(session, thread_id, "id = ?", run_id)


def last_sent(session: Session, thread_id: str) -> AguiRun | None:
    """Return the latest run that gave the thread an input."""
    return _select(session, thread_id, "turn IS NOT NULL ORDER BY turn DESC LIMIT 1")


def save(session: Session, thread_id: str, run_id: str, run: AguiRun) -> AguiRun:
    """Store a run under the thread's row lock. Return the one that stands, maybe an identical request's."""
    threads.get(session, thread_id, lock=True)
    first = find(session, thread_id, run_id)
    if first and (first.ends_from is not None or run.ends_from is None):
        return first
    key = {"thread_id": thread_id, "id": run_id}
    session.upsert("perdure_agui_runs", key, turn=run.turn, run_json=Private(to_json(run)))
    return run


def forget(session: Session, thread_id: str, run_id: str) -> None:
    """Delete a run whose request was not carried out."""
    if (run := find(session, thread_id, run_id)) and run.ends_from is None:
        session.execute("DELETE FROM perdure_agui_runs WHERE thread_id = ? AND id = ?", [thread_id, run_id])


def _select(session: Session, thread_id: str, where: str, *values: str) -> AguiRun | None:
    sql = f"SELECT run_json FROM perdure_agui_runs WHERE thread_id = ? AND {where}"
    return AguiRun(**json.loads(stored)) if (stored := session.value(sql, [thread_id, *values])) else None
