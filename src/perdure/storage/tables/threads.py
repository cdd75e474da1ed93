"""The thread index: what each thread was asked to do, and how far it is."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from perdure.core.codec.decoding import decode
from perdure.core.codec.encoding import encode
from perdure.core.codec.secrets import redact
from perdure.core.errors import Refused, Unknown
from perdure.core.messages import Execution, is_interrupt
from perdure.core.text import brief, jsonable, to_json
from perdure.core.types.limits import Timers
from perdure.core.types.status import ENDED, State
from perdure.core.validation import Options, StartRequest
from perdure.storage.database import Private, Row, Session
from perdure.storage.tables import budgets, catalogue, events, interrupts, journal, labels, untracked
from perdure.storage.tables import timers as timer_table


class Stage(StrEnum):
    """How far the thread's latest execution has got with starting."""

    REGISTERED = "registered"
    """Temporal may not know of it yet."""
    LAUNCHED = "launched"
    ADMITTED = "admitted"
    """A worker has taken it on."""
    REJECTED = "rejected"
    """A worker refused the input. No node has run, so the id may be used again."""


class Stop(StrEnum):
    PAUSE = "pause"
    CANCEL = "cancel"
    INTERRUPT = "interrupt"
    """End this turn, for the next one's sake."""
    FAIL = "fail"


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
    owner: str | None
    turn: int
    stopping: Stop | None
    stop_reason: str | None
    obstacle: str | None
    obstacle_version: str | None
    version: str | None
    renames: list[dict[str, str]]
    compensating: State | None
    compensated_turn: int | None
    fork_salt: str | None
    forked_at: str | None
    replay_floor: str | None

    @property
    def is_ending(self) -> bool:
        return self.stopping not in (None, Stop.PAUSE)


_PLAIN = (
    *("id", "graph", "task_queue", "fingerprint", "retried_at", "reason", "created_at", "updated_at"),
    *("requester", "turn", "stop_reason", "obstacle", "obstacle_version", "version", "compensated_turn"),
    *("fork_salt", "forked_at", "replay_floor", "owner"),
)
_COLUMNS = ", ".join(
    [*_PLAIN, "source_json", "execution", "stage", "state", "stopping", "renames_json", "compensating"]
)
_PRIVATE = {"reason", "stop_reason", "obstacle"}


def find(session: Session, thread_id: str, *, lock: bool = False) -> ThreadRecord | None:
    """Locking the row orders every change to the thread's state and its questions."""
    sql = f"SELECT {_COLUMNS} FROM perdure_threads WHERE id = ?{session.lock_row if lock else ''}"
    row = session.row(sql, [thread_id])
    return _record(row) if row else None


def ask_for(session: Session, thread_id: str, then: Callable[[ThreadRecord], object]) -> None:
    """As `find`, without waiting."""
    sql = f"SELECT {_COLUMNS} FROM perdure_threads WHERE id = ?"
    session.send(sql, [thread_id], lambda rows: [then(_record(row)) for row in rows])


def get(session: Session, thread_id: str, *, lock: bool = False) -> ThreadRecord:
    if thread := find(session, thread_id, lock=lock):
        return thread
    raise unknown(thread_id)


def unknown(thread_id: str) -> Unknown:
    return Unknown(f"Unknown thread {thread_id!r}. `perdure list` shows the threads in this database.")


def live(session: Session, execution: Execution, *, lock: bool = False) -> ThreadRecord | None:
    """The thread, unless this execution has ended or another has taken its place."""
    thread = find(session, execution.thread, lock=lock)
    return thread if thread and thread.execution == execution and thread.state not in ENDED else None


def newest(
    session: Session,
    state: State | None,
    graph: str | None,
    limit: int | None,
    *,
    owner: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    before: tuple[float, str] | None = None,
) -> list[ThreadRecord]:
    """`before` is the time and the id of the last thread on the page before."""
    filters = {"state = ?": state and state.value, "graph = ?": graph, "owner = ?": owner}
    where = [condition for condition, value in filters.items() if value is not None]
    values: list[Any] = [value for value in filters.values() if value is not None]
    for name, value in (metadata or {}).items():
        where.append("id IN (SELECT thread_id FROM perdure_labels WHERE label = ?)")
        values.append(labels.label(name, jsonable(value)))
    if before:
        where.append("created_at <= ? AND (created_at < ? OR id > ?)")
        values += [before[0], *before]
    sql = (
        f"SELECT {_COLUMNS} FROM perdure_threads WHERE {' AND '.join(where) or 'TRUE'} "
        "ORDER BY created_at DESC, id LIMIT ?"
    )
    return [
        _record(row) for row in session.rows(sql, [*values, 2**62 if limit is None else min(limit, 2**62)])
    ]


def next_execution(after: int = 0) -> int:
    """Clock-based, so that it also tells apart threads of one id in different databases."""
    return max(after + 1, time.time_ns() // 1000)


def register(
    session: Session,
    request: StartRequest,
    task_queue: str,
    execution: int,
    stage: Stage,
    *,
    check: bool = True,
) -> ThreadRecord:
    """Create the thread, or return the one that the same request made. Raises `Refused` otherwise."""
    thread = find(session, request.thread, lock=True)
    if thread is None or thread.stage is Stage.REJECTED:
        listing = catalogue.look_up(session, task_queue, request.graph)
        if listing and check:
            listing.shape.check(request.graph, request.input)
        if thread:
            forget(session, thread.execution)
        now = time.time()
        if session.insert(
            "perdure_threads",
            id=request.thread,
            graph=request.graph,
            task_queue=task_queue,
            source_json=listing and listing.source,
            fingerprint=request.fingerprint,
            options=Private(request.encoded_options),
            execution=execution,
            stage=stage.value,
            state=State.RUNNING.value,
            created_at=now,
            updated_at=now,
            requester=request.by,
            owner=request.by,
            timers=Private(request.timers),
        ):
            _furnish(session, request)
        thread = get(session, request.thread)
    if thread.fingerprint != request.fingerprint:
        differs = (
            f"graph {thread.graph!r}" if thread.graph != request.graph else "other input, context or config"
        )
        raise Refused(f"Conflict: thread {thread.id!r} already exists, with {differs}. Choose another id.")
    return thread


def _furnish(session: Session, request: StartRequest) -> None:
    _keep(session, request.thread, "input", request.encoded_input, None)
    journal.note(session, request.thread, "started", request.thread, f"Graph {request.graph}.", by=request.by)
    if request.options.config.get("metadata"):
        labels.attach(session, request.thread, labels.metadata(request.encoded_options))
    _tell_status(session, get(session, request.thread))
    if request.budget:
        budgets.set_limits(session, request.thread, budgets.WHOLE, request.budget)
    if request.deadline is not None:
        timer_table.set_deadline(session, request.thread, request.deadline)


def forget(session: Session, execution: Execution) -> None:
    """Remove a thread that no worker has taken on."""
    session.execute(
        "DELETE FROM perdure_threads WHERE id = ? AND execution = ? AND stage <> 'admitted'",
        [execution.thread, execution.number],
    )
    session.announce(execution.thread, of_status=True)


def mark_launched(session: Session, execution: Execution) -> None:
    _update(session, execution, "stage = 'launched'", [], only="stage = 'registered'")


def admit(session: Session, execution: Execution, retried_at: str | None) -> None:
    _update(
        session, execution, "stage = 'admitted', retried_at = ?", [retried_at], only="stage <> 'admitted'"
    )


def reject(session: Session, execution: Execution) -> None:
    _update(session, execution, "stage = 'rejected'", [])


def change(session: Session, execution: Execution, /, **columns: Any) -> None:
    values = [
        Private(value and brief(value, 1000))
        if name in _PRIVATE
        else str(value)
        if isinstance(value, StrEnum)
        else value
        for name, value in columns.items()
    ]
    _update(session, execution, ", ".join(f"{name} = ?" for name in columns), values)
    if "state" in columns:
        _tell_status(session, get(session, execution.thread))


def _tell_status(session: Session, thread: ThreadRecord) -> None:
    asked = [] if thread.state in (*ENDED, State.RUNNING) else interrupts.unanswered(session, thread.id)
    status: dict[str, Any] = {"state": thread.state.value, "reason": thread.reason, "turn": thread.turn}
    status["questions"] = [each.id for each in asked if is_interrupt(each.id)]
    if (told := events.latest(session, thread.id, events.STATUS)) is None or told.data != status:
        events.add(session, thread.id, events.STATUS, **status)


def set_state(session: Session, execution: Execution, state: State, reason: str | None = None) -> None:
    change(session, execution, state=state, reason=reason)


def wake(session: Session, thread: ThreadRecord) -> None:
    """One of its questions has been answered. A pause or an obstacle still holds it."""
    if not thread.stopping and not thread.obstacle:
        set_state(session, thread.execution, State.RUNNING)


def stop(session: Session, thread: ThreadRecord, how: Stop, reason: str) -> None:
    """It counts as running until a worker has stopped it, unless it is at rest and need only stay so."""
    if how is Stop.PAUSE and thread.state is not State.RUNNING:
        state, shown = State.PAUSED, reason
    else:
        state, shown = State.RUNNING, f"Stopping. {reason}"
    change(session, thread.execution, stopping=how, stop_reason=reason, state=state, reason=shown)


def blocked_by_other_version(session: Session, task_queue: str, graph: str, version: str | None) -> list[str]:
    """Threads that some other version of the graph has blocked."""
    sql = (
        "SELECT id FROM perdure_threads WHERE state = 'blocked' "
        "AND task_queue = ? AND graph = ? AND obstacle_version <> ?"
    )
    return [row["id"] for row in session.rows(sql, [task_queue, graph, version or "?"])]


def note_workflow_run(session: Session, thread_id: str, run_id: str) -> None:
    session.put("perdure_runs", thread_id=thread_id, run_id=run_id)


def workflow_runs(session: Session, thread_id: str) -> set[str]:
    return {
        row["run_id"]
        for row in session.rows("SELECT run_id FROM perdure_runs WHERE thread_id = ?", [thread_id])
    }


def being_stopped(session: Session) -> set[str]:
    sql = "SELECT id FROM perdure_threads WHERE stopping IS NOT NULL AND state = 'running'"
    return {row["id"] for row in session.rows(sql)}


def attend(session: Session, thread_id: str, then: Callable[[bool, int], object]) -> None:
    """Tell `then` whether the thread has been told to stop, and how many orders it has accepted."""
    orders = "SELECT count(*) FROM perdure_orders WHERE thread_id = t.id AND verdict = 'accepted'"
    session.send(
        f"SELECT stopping, ({orders}) AS orders FROM perdure_threads t WHERE id = ?",
        [thread_id],
        lambda rows: then(rows[0]["stopping"] is not None, rows[0]["orders"]),
    )


def end(session: Session, execution: Execution, state: State, reason: str | None) -> None:
    if live(session, execution, lock=True):
        cleared = dict.fromkeys(["stopping", "stop_reason", "obstacle", "obstacle_version"])
        change(session, execution, state=state, reason=reason, **cleared)
        untracked.drop(session, execution.thread)
        session.send("DELETE FROM perdure_leases WHERE thread_id = ?", [execution.thread])
        if state is State.COMPLETED:
            interrupts.close_all_but(session, execution.thread, ())


def reopen(session: Session, thread_id: str, execution: int, stage: Stage = Stage.REGISTERED) -> ThreadRecord:
    """Give a failed or cancelled thread a new execution."""
    thread = get(session, thread_id, lock=True)
    if thread.execution.number != execution:
        if thread.state not in (State.FAILED, State.CANCELLED):
            raise Refused(
                f"Thread {thread_id!r} is {thread.state}. Only a failed or cancelled one can be retried."
            )
        if thread.compensated_turn == thread.turn and not thread.compensating:
            raise Refused(
                f"Thread {thread_id!r} has been compensated, so its checkpoint relies on what is now undone. "
                "Send it a new turn, or start another thread."
            )
        change(session, thread.execution, execution=execution, stage=stage, state=State.RUNNING, reason=None)
        drop_value(session, thread_id, "error")
    return get(session, thread_id)


def drop_value(session: Session, thread_id: str, name: str) -> None:
    session.send("DELETE FROM perdure_values WHERE thread_id = ? AND name = ?", [thread_id, name])


def read_timers(session: Session, thread_id: str) -> Timers | None:
    stored = session.rows("SELECT timers FROM perdure_threads WHERE id = ?", [thread_id])[0]["timers"]
    return Timers(**decode(stored)) if stored else None


def read_options(session: Session, thread_id: str) -> Options:
    context, config = decode(
        session.rows("SELECT options FROM perdure_threads WHERE id = ?", [thread_id])[0]["options"]
    )
    return Options(context, config)


def read_metadata(session: Session, thread_id: str) -> dict[str, Any]:
    """A thread without labels has none, so its options, which may be large, need not be read."""
    sql = (
        "SELECT options FROM perdure_threads t WHERE id = ? "
        "AND EXISTS (SELECT 1 FROM perdure_labels WHERE thread_id = t.id)"
    )
    row = session.row(sql, [thread_id])
    return labels.metadata(row["options"]) if row else {}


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
    drop_value(session, thread_id, "result")  # a thread can be paused, and edited, on its last step
    _keep(session, thread_id, "result", encode(result), to_json(result))


def keep_error(session: Session, thread_id: str, error: str) -> None:
    """Of several errors in one step, the first is kept."""
    _keep(session, thread_id, "error", None, to_json(redact(error)))


def _keep(session: Session, thread_id: str, name: str, value: bytes | None, as_json: str | None) -> None:
    session.send(
        "INSERT INTO perdure_values VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [thread_id, name, Private(value), Private(as_json)],
    )


def _update(
    session: Session, execution: Execution, changes: str, values: list[Any], only: str = "TRUE"
) -> None:
    session.send(
        f"UPDATE perdure_threads SET {changes}, updated_at = ? WHERE id = ? AND execution = ? AND {only}",
        [*values, time.time(), execution.thread, execution.number],
    )


def _record(row: Row) -> ThreadRecord:
    return ThreadRecord(
        **{name: row[name] for name in _PLAIN},
        source=row["source_json"],
        execution=Execution(thread=row["id"], number=row["execution"]),
        stage=Stage(row["stage"]),
        state=State(row["state"]),
        stopping=row["stopping"] and Stop(row["stopping"]),
        renames=json.loads(row["renames_json"]),
        compensating=row["compensating"] and State(row["compensating"]),
    )
