"""A conversation's turns: ending one, and beginning the next that is queued."""

from typing import Any

from perdure.core.messages import Execution
from perdure.core.types.status import ENDED, State
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, threads
from perdure.storage.tables import requests as request_table
from perdure.storage.tables import timers as timer_table
from perdure.storage.tables.threads import Stage, Stop, ThreadRecord

MAX_QUEUED = 1000


def end(session: Session, execution: Execution, state: State, reason: str | None) -> None:
    """After a failure the queue waits, so that the failed turn can be retried. A cancel empties it."""
    thread = threads.live(session, execution, lock=True)
    if thread is None:
        return
    finished = state is State.COMPLETED
    if finished and not _queued(session, thread.id, limit=1):
        timer_table.clear_all(session, thread.id)
    if thread.compensating and finished:
        threads.change(session, execution, compensating=None)
        state = thread.compensating
    threads.end(session, execution, state, reason)
    if thread.stopping is Stop.CANCEL:
        for turn in _queued(session, thread.id):
            request_table.change(session, thread.id, turn.id, stage=request_table.RequestStage.DROPPED)
    elif (finished and not thread.compensating) or thread.stopping is Stop.INTERRUPT:
        begin_next(session, threads.get(session, thread.id), None)


def begin_next(session: Session, thread: ThreadRecord, number: int | None) -> None:
    """`number` is for an execution that a client will launch. With None, the open workflow goes on to it."""
    for turn in _queued(session, thread.id, limit=1):
        request_table.change(session, thread.id, turn.id, stage=request_table.RequestStage.APPLIED)
        interrupts.close_all_but(session, thread.id, ())
        threads.drop_value(session, thread.id, "result")
        threads.drop_value(session, thread.id, "error")
        threads.change(
            session,
            thread.execution,
            execution=number or thread.execution.number + 1,
            stage=Stage.REGISTERED if number else Stage.LAUNCHED,
            state=State.RUNNING,
            reason=None,
            turn=turn.number,
            requester=turn.sender or thread.requester,
            compensating=None,
        )


def following(session: Session, execution: Execution) -> Execution | None:
    """The execution that `begin_next` left for this one's workflow to run."""
    thread = threads.find(session, execution.thread)
    if thread is None or thread.state in ENDED or thread.stage is not Stage.LAUNCHED:
        return None
    return thread.execution if thread.execution.number == execution.number + 1 else None


def read_input(session: Session, thread: ThreadRecord) -> Any:
    if thread.turn == 1:
        return threads.read_value(session, thread.id, "input")
    where = "kind = 'send' AND stage = 'applied' AND number = ?"
    return request_table.select(session, thread.id, where, thread.turn)[0].body["input"]


def _queued(session: Session, thread_id: str, limit: int = MAX_QUEUED) -> list[request_table.Request]:
    ids = "SELECT id FROM perdure_orders WHERE thread_id = ? AND kind = 'send' AND stage = 'queued'"
    return request_table.select(
        session, thread_id, f"id IN ({ids} ORDER BY number LIMIT ?)", thread_id, limit
    )
