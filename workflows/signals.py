"""What the workflow takes from outside, and shows. A signal is only queued here: an activity reads it."""

import json
from typing import Any

from temporalio import workflow

from perdure.core import messages as m
from perdure.core.interrupts import InterruptKind
from perdure.core.types.status import State
from perdure.workflows.signal_queue import SignalQueue


class Signals:
    def __init__(self) -> None:
        self._inbox = SignalQueue()
        self._graph: str | None = None
        self._parked = m.Suspended(state=State.RUNNING)
        self._ended: m.Ended | None = None

    @workflow.signal
    def answer(self, *arguments: Any) -> None:
        """`{"interrupt_id": ..., "value": ..., "by": ...}`"""
        self._inbox.receive(m.ANSWER_SIGNAL, arguments)

    @workflow.signal
    def resume(self, *arguments: Any) -> None:
        """Lift a pause, or go past the static breakpoint that holds the thread now."""
        pauses = tuple(
            each.id
            for each in self._open_questions()
            if InterruptKind.of(each.id) is InterruptKind.BREAKPOINT
        )
        self._inbox.receive(m.RESUME_SIGNAL, arguments, pauses)

    @workflow.signal
    def pause(self, *arguments: Any) -> None:
        """Optionally `{"by": ..., "reason": ...}`."""
        self._inbox.receive("pause", arguments)

    @workflow.signal
    def cancel(self, *arguments: Any) -> None:
        """Likewise."""
        self._inbox.receive("cancel", arguments)

    @workflow.signal
    def update(self, *arguments: Any) -> None:
        """`{"values": {...}}` or `{"message": "..."}`"""
        self._inbox.receive("update", arguments)

    @workflow.signal
    def send(self, *arguments: Any) -> None:
        """`{"input": ..., "request_id": ..., "if_busy": ...}`"""
        self._inbox.receive("send", arguments)

    @workflow.signal
    def callback(self, *arguments: Any) -> None:
        """`{"name": ..., "value": ...}`"""
        self._inbox.receive("callback", arguments)

    @workflow.signal
    def budget(self, *arguments: Any) -> None:
        """`{"budget": {...}, "agent": ...}`"""
        self._inbox.receive("budget", arguments)

    @workflow.signal
    def deadline(self, *arguments: Any) -> None:
        """`{"deadline": "2h"}`"""
        self._inbox.receive("deadline", arguments)

    @workflow.signal
    def wake(self, *arguments: Any) -> None:
        """Look again at what blocks the thread."""
        self._inbox.receive("wake", arguments)

    @workflow.query
    def status(self) -> dict[str, Any]:
        now = self._ended or self._parked
        questions = () if self._ended else self._open_questions()
        return {
            "id": workflow.info().workflow_id,
            "graph": self._graph,
            "state": now.state.value,
            "reason": now.reason,
            "interrupts": [_shown(q) for q in questions if InterruptKind.of(q.id).is_listed],
            "blocked": [_shown(q) for q in questions if InterruptKind.of(q.id).blocks],
            "last_signal_refused": self._inbox.last_refusal,
            "result": json.loads(self._ended.result) if self._ended and self._ended.result else None,
        }

    def _open_questions(self) -> tuple[m.OpenInterrupt, ...]:
        return tuple(each for each in self._parked.questions if not self._inbox.has_answer([each.id]))


def _shown(question: m.OpenInterrupt) -> dict[str, Any]:
    return {"id": question.id, "node": question.node, "value": json.loads(question.value or m.TOO_LARGE)}
