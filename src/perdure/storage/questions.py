"""Questions: the interrupts and static breakpoints that a thread has stopped at."""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from perdure._messages import APPROVAL_PREFIX, BLOCK_PREFIX, PAUSE_PREFIX
from perdure._text import brief, to_json
from perdure.storage.database import Row, Session
from perdure.storage.decoding import decode
from perdure.storage.encoding import encode


@dataclass(frozen=True)
class Ask:
    """A question as a task raised it."""

    id: str
    node: str
    value: Any
    schema: Any = None


@dataclass(frozen=True)
class Question:
    id: str
    node: str
    value: bytes
    value_json: str
    schema: dict[str, Any] | None
    answer_id: str | None
    closed: bool
    """Its task has moved on, with the answer or without."""

    @property
    def is_pause(self) -> bool:
        return self.id.startswith(PAUSE_PREFIX)

    @property
    def is_approval(self) -> bool:
        return self.id.startswith(APPROVAL_PREFIX)

    @property
    def is_block(self) -> bool:
        return self.id.startswith(BLOCK_PREFIX)


@dataclass(frozen=True)
class StepQuestions:
    """What has been asked and answered at one checkpoint."""

    answers: dict[str, Any]
    unclosed: dict[str, list[str]]
    """Question ids by task id."""


def ask(
    session: Session, thread_id: str, checkpoint: str, task: str, position: int, asks: Sequence[Ask]
) -> None:
    """Make `asks` the task's open questions, and close its others. An answered one stays as it is."""
    session.execute(
        "UPDATE perdure_questions SET closed_at = ? "
        "WHERE thread_id = ? AND checkpoint_id = ? AND task_id = ? AND closed_at IS NULL",
        [time.time(), thread_id, checkpoint, task],
    )
    for item in asks:
        schema = None if item.schema is None else to_json(item.schema)
        content = [brief(item.node), encode(item.value), to_json(item.value), schema]
        session.execute(
            "INSERT INTO perdure_questions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, NULL) "
            "ON CONFLICT (thread_id, id) DO UPDATE SET closed_at = NULL",
            [thread_id, item.id, checkpoint, task, position, *content, time.time()],
        )


def close_all_but(session: Session, thread_id: str, keep: Collection[str]) -> None:
    for row in session.rows(
        "SELECT id FROM perdure_questions WHERE thread_id = ? AND closed_at IS NULL", [thread_id]
    ):
        if row["id"] not in keep:
            sql = "UPDATE perdure_questions SET closed_at = ? WHERE thread_id = ? AND id = ?"
            session.execute(sql, [time.time(), thread_id, row["id"]])


def at_checkpoint(session: Session, thread_id: str, checkpoint: str) -> StepQuestions:
    step = StepQuestions({}, {})
    for row in session.rows(
        "SELECT q.id, q.task_id, q.closed_at, a.value FROM perdure_questions q "
        "LEFT JOIN perdure_answers a ON a.thread_id = q.thread_id AND a.id = q.answer_id "
        "WHERE q.thread_id = ? AND q.checkpoint_id = ?",
        [thread_id, checkpoint],
    ):
        if row["value"] is not None:
            step.answers[row["id"]] = decode(row["value"])
        if row["closed_at"] is None:
            step.unclosed.setdefault(row["task_id"], []).append(row["id"])
    return step


def find(session: Session, thread_id: str, question_id: str) -> Question | None:
    row = session.row(
        "SELECT * FROM perdure_questions WHERE thread_id = ? AND id = ?", [thread_id, question_id]
    )
    return _question(row) if row else None


def unanswered(session: Session, thread_id: str) -> list[Question]:
    sql = (
        "SELECT * FROM perdure_questions WHERE thread_id = ? AND answer_id IS NULL AND closed_at IS NULL "
        "ORDER BY position, asked_at"
    )
    return [_question(row) for row in session.rows(sql, [thread_id])]


def blocks_on(session: Session, thread_id: str, effect_id: str) -> list[Question]:
    blocks = [question for question in unanswered(session, thread_id) if question.is_block]
    return [block for block in blocks if json.loads(block.value_json)["effect"] == effect_id]


def _question(row: Row) -> Question:
    schema = json.loads(row["schema_json"]) if row["schema_json"] else None
    closed = row["closed_at"] is not None
    return Question(row["id"], row["node"], row["value"], row["value_json"], schema, row["answer_id"], closed)
