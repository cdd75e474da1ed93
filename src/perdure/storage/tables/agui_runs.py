"""The record of AG-UI runs. With it and the log, any gateway process makes the very same stream."""

import json
from dataclasses import dataclass, field
from typing import Any

from perdure.core.text import to_json
from perdure.storage.database import Private, Session


@dataclass
class Run:
    """Stored as JSON: add only fields that have defaults."""

    asks: str
    """A digest of what the request asked for."""
    origin: int = 0
    """The event at which the last step closed. What has been streamed since is not yet in the state."""
    after: int = 0
    """The last event before the run."""
    input: Any = None
    """The turn that it sends, until that is done."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """Those that the client has and the state has not."""
    is_out_of_order: bool = False
    warnings: list[str] = field(default_factory=list)
    turn: int | None = None
    ends_from: int | None = None
    """It ends at the first status at rest from this event on. None until what it asked for is done."""


def find(session: Session, thread_id: str, run_id: str) -> Run | None:
    row = session.row(
        "SELECT run_json FROM perdure_agui_runs WHERE thread_id = ? AND id = ?", [thread_id, run_id]
    )
    return Run(**json.loads(row["run_json"])) if row else None


def latest_turn(session: Session, thread_id: str) -> Run | None:
    sql = (
        "SELECT id FROM perdure_agui_runs WHERE thread_id = ? AND turn IS NOT NULL ORDER BY turn DESC LIMIT 1"
    )
    row = session.row(sql, [thread_id])
    return find(session, thread_id, row["id"]) if row else None


def keep(session: Session, thread_id: str, run_id: str, run: Run) -> Run:
    """Returns the one that stands, which may be that of a twin request. The caller holds the row lock."""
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
