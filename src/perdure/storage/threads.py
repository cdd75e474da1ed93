"""The thread index: what each thread was asked to do, and how far it is."""

import json
import time
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from perdure._errors import Refused
from perdure._messages import Execution
from perdure._status import ENDED, State
from perdure._text import brief, to_json
from perdure.storage import catalogue, questions, untracked
from perdure.storage.database import Row, Session
from perdure.storage.decoding import decode
from perdure.storage.encoding import encode
from perdure.storage.requests import Options, Request


class Stage(StrEnum):
    """How far the thread's latest execution has got with starting."""

    REGISTERED = "registered"
    """Temporal may not know of it yet."""
    LAUNCHED = "launched"
    ADMITTED = "admitted"
    """A worker has taken it on."""
    REJECTED = "rejected"
    """A worker refused the input. No node has run, so the id may be used again."""


@dataclass(frozen=True)
class ThreadRecord:
    id: str
    graph: str
    task_queue: str
    source: str | None
    fingerprint: str
    execution: Execution
    stage: Stage
    retried_at: str | None
    """The checkpoint that the latest retry began from."""
    state: State
    reason: str | None
    created_at: float
    updated_at: float
    requester: str | None


_COLUMNS = (
    "id, graph, task_queue, source_json, fingerprint, execution, stage, retried_at, state, reason, "
    "created_at, updated_at, requester"
)


def find(session: Session, thread_id: str, *, lock: bool = False) -> ThreadRecord | None:
    """Locking the row orders every change to the thread's state and its questions."""
    sql = f"SELECT {_COLUMNS} FROM perdure_threads WHERE id = ?{session.lock_row if lock else ''}"
    row = session.row(sql, [thread_id])
    return _record(row) if row else None


def get(session: Session, thread_id: str, *, lock: bool = False) -> ThreadRecord:
    if thread := find(session, thread_id, lock=lock):
        return thread
    raise Refused(f"Unknown thread {thread_id!r}. `perdure list` shows the threads in this database.")


def live(session: Session, execution: Execution, *, lock: bool = False) -> ThreadRecord | None:
    """The thread, unless this execution has ended or another has taken its place."""
    thread = find(session, execution.thread, lock=lock)
    return thread if thread and thread.execution == execution and thread.state not in ENDED else None


def newest(session: Session, state: State | None, graph: str | None, limit: int | None) -> list[ThreadRecord]:
    filters = {name: value for name, value in {"state": state, "graph": graph}.items() if value is not None}
    where = "".join(f" AND {name} = ?" for name in filters)
    sql = f"SELECT {_COLUMNS} FROM perdure_threads WHERE TRUE{where} ORDER BY created_at DESC, id LIMIT ?"
    most = 2**62 if limit is None else min(limit, 2**62)
    return [_record(row) for row in session.rows(sql, [*map(str, filters.values()), most])]


def next_execution(after: int = 0) -> int:
    """Clock-based, so that it also tells apart threads of one id in different databases."""
    return max(after + 1, time.time_ns() // 1000)


def register(
    session: Session, request: Request, task_queue: str, execution: int, stage: Stage
) -> ThreadRecord:
    """Create the thread, or return the one that the same request made. Raises `Refused` otherwise."""
    thread = find(session, request.thread, lock=True)
    if thread is None or thread.stage is Stage.REJECTED:
        listing = catalogue.look_up(session, task_queue, request.graph)
        if listing:
            listing.shape.check(request.graph, request.input)
        if thread:
            forget(session, thread.execution)
        now = time.time()
        identity = [
            request.thread,
            request.graph,
            task_queue,
            listing and listing.source,
            request.fingerprint,
        ]
        if session.execute(
            f"INSERT INTO perdure_threads ({_COLUMNS}, options) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, NULL, 'running', NULL, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            [*identity, execution, stage.value, now, now, request.by, request.encoded_options],
        ):
            _keep(session, request.thread, "input", request.encoded_input, None)
        thread = get(session, request.thread)
    if thread.fingerprint != request.fingerprint:
        differs = (
            f"graph {thread.graph!r}" if thread.graph != request.graph else "other input, context or config"
        )
        raise Refused(f"Conflict: thread {thread.id!r} already exists, with {differs}. Choose another id.")
    return thread


def forget(session: Session, execution: Execution) -> None:
    """Remove a thread that no worker has taken on."""
    session.execute(
        "DELETE FROM perdure_threads WHERE id = ? AND execution = ? AND stage <> 'admitted'",
        [execution.thread, execution.number],
    )


def mark_launched(session: Session, execution: Execution) -> None:
    _update(session, execution, "stage = 'launched'", [], only="stage = 'registered'")


def admit(session: Session, execution: Execution, retried_at: str | None) -> None:
    _update(
        session, execution, "stage = 'admitted', retried_at = ?", [retried_at], only="stage <> 'admitted'"
    )


def reject(session: Session, execution: Execution) -> None:
    _update(session, execution, "stage = 'rejected'", [])


def set_state(session: Session, execution: Execution, state: State, reason: str | None = None) -> None:
    _update(session, execution, "state = ?, reason = ?", [state.value, reason and brief(reason, 1000)])


def end(session: Session, execution: Execution, state: State, reason: str | None) -> None:
    if live(session, execution, lock=True):
        set_state(session, execution, state, reason)
        untracked.drop(session, execution.thread)
        session.execute("DELETE FROM perdure_leases WHERE thread_id = ?", [execution.thread])
        if state is State.COMPLETED:
            questions.close_all_but(session, execution.thread, ())


def reopen(session: Session, thread_id: str, execution: int) -> ThreadRecord:
    """Give a failed or cancelled thread a new execution."""
    thread = get(session, thread_id, lock=True)
    if thread.execution.number != execution:
        if thread.state not in (State.FAILED, State.CANCELLED):
            raise Refused(
                f"Thread {thread_id!r} is {thread.state}. Only a failed or cancelled one can be retried."
            )
        changes = "execution = ?, stage = 'registered', state = 'running', reason = NULL"
        _update(session, thread.execution, changes, [execution])
        session.execute("DELETE FROM perdure_values WHERE thread_id = ? AND name = 'error'", [thread_id])
    return get(session, thread_id)


def read_options(session: Session, thread_id: str) -> Options:
    context, config = decode(
        session.rows("SELECT options FROM perdure_threads WHERE id = ?", [thread_id])[0]["options"]
    )
    return Options(context, config)


def read_value(session: Session, thread_id: str, name: str) -> Any:
    """The thread's "input" or "result", with its Python types."""
    sql = "SELECT value FROM perdure_values WHERE thread_id = ? AND name = ?"
    return decode(session.rows(sql, [thread_id, name])[0]["value"])


def read_json(session: Session, thread_id: str, name: str) -> Any:
    """The thread's "result" or "error" as JSON data, or None."""
    row = session.row(
        "SELECT value_json FROM perdure_values WHERE thread_id = ? AND name = ?", [thread_id, name]
    )
    return json.loads(row["value_json"]) if row else None


def keep_result(session: Session, thread_id: str, result: Any) -> None:
    _keep(session, thread_id, "result", encode(result), to_json(result))


def keep_error(session: Session, thread_id: str, error: str) -> None:
    """Of several errors in one step, the first is kept."""
    _keep(session, thread_id, "error", None, to_json(error))


def _keep(session: Session, thread_id: str, name: str, value: bytes | None, as_json: str | None) -> None:
    session.execute(
        "INSERT INTO perdure_values VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [thread_id, name, value, as_json],
    )


def _update(
    session: Session, execution: Execution, changes: str, values: list[Any], only: str = "TRUE"
) -> None:
    session.execute(
        f"UPDATE perdure_threads SET {changes}, updated_at = ? WHERE id = ? AND execution = ? AND {only}",
        [*values, time.time(), execution.thread, execution.number],
    )


def _record(row: Row) -> ThreadRecord:
    return ThreadRecord(
        id=row["id"],
        graph=row["graph"],
        task_queue=row["task_queue"],
        source=row["source_json"],
        fingerprint=row["fingerprint"],
        execution=Execution(thread=row["id"], number=row["execution"]),
        stage=Stage(row["stage"]),
        retried_at=row["retried_at"],
        state=State(row["state"]),
        reason=row["reason"],
        created_at=row["created_at"],
        updated_at=row["updated_at"],
        requester=row["requester"],
    )
