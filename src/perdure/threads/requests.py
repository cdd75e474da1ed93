"""Deciding an order, and making the change that it asks for. The caller's transaction covers both."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from perdure.core.errors import Refused
from perdure.core.text import brief, readable
from perdure.core.types.limits import Budget
from perdure.core.types.status import ENDED, State
from perdure.storage.database import Session
from perdure.storage.tables import budgets, catalogue, interrupts, ledger, threads
from perdure.storage.tables import requests as request_table
from perdure.storage.tables import timers as timer_table
from perdure.storage.tables.ledger import Phase
from perdure.storage.tables.requests import Request, RequestStage
from perdure.storage.tables.threads import Stop, ThreadRecord
from perdure.threads import answers, runs


def decide(
    session: Session,
    thread_id: str,
    order_id: str,
    *,
    objection: str | None = None,
    execution: int | None = None,
) -> Request:
    """An earlier verdict stands. `execution` is the number for a workflow that the caller would launch."""
    thread, order = (
        threads.get(session, thread_id, lock=True),
        request_table.find(session, thread_id, order_id),
    )
    assert order is not None
    if order.verdict:
        return order
    try:
        if objection:
            raise Refused(objection)
        if first := _repeated(session, thread, order):
            request_table.change(session, thread_id, order_id, verdict="repeated", number=first.number)
        else:
            told = _HANDLERS[order.kind](_Case(session, thread, order, execution))
            request_table.change(session, thread_id, order_id, verdict="accepted", reason=told)
    except Refused as refusal:
        request_table.change(session, thread_id, order_id, verdict="refused", reason=refusal.reason)
    return request_table.find(session, thread_id, order_id) or order


def take_cancellation(session: Session, thread_id: str, order_id: str) -> None:
    """Temporal has been asked to cancel the workflow, by Perdure's client or by any other."""
    thread = threads.get(session, thread_id, lock=True)
    if stored := request_table.select(session, thread_id, "kind = 'cancel' AND verdict IS NULL"):
        decide(session, thread_id, stored[0].id)
    elif thread.stopping is not Stop.CANCEL and thread.state not in ENDED:
        request_table.submit(
            session, thread_id, request_table.NewRequest(order_id, "cancel", {}, "a Temporal client")
        )
        decide(session, thread_id, order_id)


def answer_fulfilled_waits(session: Session, thread: ThreadRecord) -> None:
    """Answer each wait whose callback has come, and each block on a budget that has since been set."""
    for question in interrupts.unanswered(session, thread.id):
        if question.is_wait:
            name = json.loads(question.value_json)["callback"]
            if name and request_table.accepted(session, thread.id, "callback", name):
                answers.impose(session, thread, question, True, None)
        elif question.is_budget:
            held = json.loads(question.value_json)
            if budgets.accounts(session, thread.id)[held["agent"]].revision != held["revision"]:
                answers.impose(session, thread, question, True, None)


def _repeated(session: Session, thread: ThreadRecord, order: Request) -> Request | None:
    first = None if order.key is None else request_table.accepted(session, thread.id, order.kind, order.key)
    if first and first.fingerprint != order.fingerprint:
        what = "request id" if order.kind == "send" else "callback"
        raise Refused(f"Conflict: the {what} {order.key!r} has already come, with something else in it.")
    return first


@dataclass(frozen=True)
class _Case:
    """Each handler raises `Refused` before it changes anything, and returns a line for the audit."""

    session: Session
    thread: ThreadRecord
    order: Request
    execution: int | None

    def pause(self) -> str:
        self._require_open()
        if self.thread.state is not State.PAUSED:
            threads.stop(self.session, self.thread, Stop.PAUSE, self._because("Paused"))
        return self._because("Paused")

    def resume(self) -> str:
        thread = self.thread
        self._require_open()
        if not thread.stopping and not thread.obstacle:
            raise Refused(f"Thread {thread.id!r} is {thread.state}, not paused.")
        cleared = dict.fromkeys(["stopping", "stop_reason", "obstacle", "obstacle_version", "reason"])
        threads.change(self.session, thread.execution, state=State.RUNNING, **cleared)
        return self._because("Resumed")

    def cancel(self) -> str:
        thread = self.thread
        if thread.state in (State.COMPLETED, State.FAILED):
            raise Refused(f"Thread {thread.id!r} is {thread.state}, so there is nothing to cancel.")
        if thread.state is not State.CANCELLED and thread.stopping is not Stop.CANCEL:
            threads.stop(self.session, thread, Stop.CANCEL, self._because("Cancelled"))
        return self._because("Cancelled")

    def update(self) -> str:
        thread = self.thread
        if thread.state in (State.RUNNING, State.COMPLETED) or thread.compensating:
            fix = (
                "Send it a new turn"
                if thread.state is State.COMPLETED
                else "Pause it, and wait until it has stopped"
            )
            raise Refused(f"Thread {thread.id!r} is {thread.state}, so its state cannot be edited. {fix}.")
        self._queue(after=0)
        if thread.state not in ENDED:
            threads.wake(self.session, thread)
        return brief(readable(self.order.body.get("values") or self.order.body["message"]))

    def send(self) -> str:
        session, thread, body = self.session, self.thread, self.order.body
        if listing := catalogue.look_up(session, thread.task_queue, thread.graph):
            listing.shape.check(thread.graph, body["input"], is_later_turn=True)
        is_busy = thread.state not in ENDED
        if is_busy and (body["if_busy"] == "reject" or thread.compensating):
            raise Refused(
                f"Thread {thread.id!r} is busy: it is {thread.state}. Wait for it, or send with "
                "if_busy set to enqueue or interrupt."
            )
        if thread.stopping is Stop.CANCEL:
            raise Refused(f"Thread {thread.id!r} is being cancelled. Send the turn once it has stopped.")
        if request_table.count_queued(session, thread.id, "send") >= runs.MAX_QUEUED:
            raise Refused(
                f"Thread {thread.id!r} already has {runs.MAX_QUEUED} turns queued, which is the limit."
            )
        number = self._queue(after=thread.turn)
        if not is_busy:
            timer_table.clear_all(session, thread.id)
            runs.begin_next(session, thread, self.execution)
        elif body["if_busy"] == "interrupt":
            threads.stop(session, thread, Stop.INTERRUPT, f"Interrupted by turn {number}.")
        return f"Turn {number}."

    def callback(self) -> str:
        if self.thread.state is State.COMPLETED:
            raise Refused(f"Thread {self.thread.id!r} is completed, and waits for no callback.")
        request_table.change(self.session, self.thread.id, self.order.id, verdict="accepted")
        self._lift()
        return f"{self.order.key}."

    def budget(self) -> str:
        agent, limits = self.order.body["agent"], self.order.body["budget"]
        budgets.set_limits(self.session, self.thread.id, agent or budgets.WHOLE, Budget(**limits))
        self._lift()
        return f"{readable(limits)}{f' for {agent}' if agent else ''}."

    def deadline(self) -> str:
        self._require_open()
        when = self.order.body.get("deadline")
        timer_table.set_deadline(self.session, self.thread.id, when)
        return "None." if when is None else f"In {when:g} s." if isinstance(when, float) else f"{when}."

    def wake(self) -> str:
        if self.thread.obstacle:
            threads.change(self.session, self.thread.execution, obstacle=None, obstacle_version=None)
            threads.wake(self.session, threads.get(self.session, self.thread.id))
        return "Looked at again, under other code."

    def compensate(self) -> str:
        session, thread = self.session, self.thread
        if thread.state not in ENDED:
            raise Refused(f"Thread {thread.id!r} is {thread.state}. Cancel it, or let it end, first.")
        if unknown := ledger.sent_by(session, thread.id, Phase.SENT, undoing=False):
            raise Refused(
                f"Whether {unknown[0].name} happened is not known. Settle that with `perdure resolve` first."
            )
        timer_table.clear_all(session, thread.id)
        threads.change(
            session,
            thread.execution,
            execution=self.execution,
            stage=threads.Stage.REGISTERED,
            state=State.RUNNING,
            reason="Compensating.",
            compensating=thread.compensating or thread.state,
        )
        return self._because("Compensation asked for")

    def _require_open(self) -> None:
        thread = self.thread
        if thread.state in ENDED:
            raise Refused(f"Thread {thread.id!r} is {thread.state}.")
        if thread.is_ending:
            raise Refused(f"Thread {thread.id!r} is stopping. {thread.stop_reason}")

    def _queue(self, after: int) -> int:
        number = max(after, request_table.last_number(self.session, self.thread.id, self.order.kind)) + 1
        request_table.change(
            self.session, self.thread.id, self.order.id, number=number, stage=RequestStage.QUEUED
        )
        return number

    def _lift(self) -> None:
        if self.thread.state not in ENDED:
            answer_fulfilled_waits(self.session, self.thread)

    def _because(self, done: str) -> str:
        by, reason = self.order.sender, self.order.body.get("reason")
        return done + (f" by {by}" if by else "") + (f": {brief(reason).rstrip('.')}." if reason else ".")


_HANDLERS: dict[str, Callable[[_Case], str]] = {
    name: handler for name, handler in vars(_Case).items() if callable(handler) and not name.startswith("_")
}
