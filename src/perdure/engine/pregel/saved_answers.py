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


class Referee:
    def __init__(self, asked: StepInterrupts, version: str) -> None:
        self.asked, self.version = asked, version
        self.withdrawn: list[InterruptRecord] = []
        """In this visit, and yet to be recorded."""

    @property
    def is_needed(self) -> bool:
        versions = {question.version for question in self.asked.standing.values()}
        return bool(self.asked.withdrawn or versions - {self.version, TRUSTED})

    def allows(self, id: str, value: Any) -> bool:
        """Whether the interrupt that now asks `value` may have its saved answer. It may halt the task."""
        self.withdraw_if_outdated(id, value)
        question = self.asked.standing.get(id)
        if question is None or id not in self.asked.answers:
            return id not in self.asked.withdrawn
        if question.version in (self.version, TRUSTED) or _is_the_same(question, value):
            return True
        obstacle = Blocked(
            f"The node {question.node!r} now asks {brief(readable(value), 150)}, but the saved answer is to "
            f"{brief(readable(json.loads(question.value_json)), 150)}.",
            "Roll the code back, or migrate the thread, to keep the answer or to ask again.",
        )
        raise scope.halt(obstacle) if (scope := here().scope) else obstacle

    def withdraw_if_outdated(self, id: str, value: Any) -> None:
        question = self.asked.standing.get(id)
        if question and question.version == STALE and not _is_the_same(question, value):
            self.withdrawn.append(self.asked.withdraw(id))


def _is_the_same(question: InterruptRecord, value: Any) -> bool:
    return fingerprint(json.loads(question.value_json)) == fingerprint(json.loads(to_json(value)))
