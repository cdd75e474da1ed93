"""Seeing to it that a saved answer goes only to the question that it was given for.

An answer is compared only if the code has changed or the state has been edited since. Otherwise a question
that merely differs from run to run, by a timestamp say, could never be answered.
"""

import json
from typing import Any

from perdure.core.codec.encoding import fingerprint
from perdure.core.task_exits import Blocked
from perdure.core.text import brief, readable, to_json
from perdure.storage.tables.interrupts import STALE, TRUSTED, InterruptRecord, StepInterrupts
from perdure.tasks.context import here


class SavedAnswers:
    """A step's interrupts and answers, checked against the graph version that now runs it."""

    def __init__(self, step: StepInterrupts, version: str) -> None:
        self.step, self.version = step, version
        self.withdrawn: list[InterruptRecord] = []
        """In this attempt, and yet to be recorded."""

    @property
    def may_be_outdated(self) -> bool:
        versions = {record.version for record in self.step.standing.values()}
        return bool(self.step.withdrawn or versions - {self.version, TRUSTED})

    def allows(self, id: str, value: Any) -> bool:
        """Whether the interrupt that now asks `value` may have its saved answer. It may block the thread."""
        self.withdraw_if_outdated(id, value)
        record = self.step.standing.get(id)
        if record is None or id not in self.step.answers:
            return id not in self.step.withdrawn
        if record.version in (self.version, TRUSTED) or _is_the_same(record, value):
            return True
        blocked = Blocked(
            f"The node {record.node!r} now asks {brief(readable(value), 150)}, but the saved answer is to "
            f"{brief(readable(json.loads(record.value_json)), 150)}.",
            "Roll the code back, or migrate the thread, to keep the answer or to ask again.",
        )
        raise scope.exit_with(blocked) if (scope := here().scope) else blocked

    def withdraw_if_outdated(self, id: str, value: Any) -> None:
        """Withdraw an interrupt if, since an edit, its node asks something else."""
        record = self.step.standing.get(id)
        if record and record.version == STALE and not _is_the_same(record, value):
            self.withdrawn.append(self.step.withdraw(id))


def _is_the_same(record: InterruptRecord, value: Any) -> bool:
    return fingerprint(json.loads(record.value_json)) == fingerprint(json.loads(to_json(value)))
