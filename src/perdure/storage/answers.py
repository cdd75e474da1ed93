"""Answers, and the choice of one winner for each question.

The sender and the workflow both call `decide` for the same answer. Whoever comes first records the
verdict under the thread's row lock, and the other reads it. So a sender needs no worker to learn it.
"""

import json
import time
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from perdure._status import ENDED, State
from perdure._text import brief, to_json
from perdure.storage import questions, threads
from perdure.storage.database import Row, Session
from perdure.storage.encoding import fingerprint
from perdure.storage.questions import Question
from perdure.storage.requests import checked_value
from perdure.storage.threads import ThreadRecord


class Ruling(StrEnum):
    ACCEPTED = "accepted"
    REPEATED = "repeated"
    """The same as the answer that won."""
    REFUSED = "refused"


@dataclass(frozen=True)
class Verdict:
    question_id: str
    ruling: Ruling
    reason: str | None = None


class Answer:
    """An answer, ready to store. Raises `Refused` if it could not be."""

    def __init__(self, id: str, question_id: str, value: Any, sender: str | None) -> None:
        encoded = checked_value("answer", value)
        self.id = id
        self.columns = [
            brief(question_id),
            encoded,
            to_json(value),
            fingerprint(value),
            sender and brief(sender),
        ]


def submit(session: Session, thread_id: str, answer: Answer, refusal: str | None = None) -> Verdict | None:
    """Record an answer. Returns its verdict, or None if it may win, which only `decide` settles."""
    thread = threads.get(session, thread_id, lock=True)
    session.execute(
        "INSERT INTO perdure_answers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [thread_id, answer.id, *answer.columns, refusal and Ruling.REFUSED.value, refusal, time.time()],
    )
    return _judge(session, thread, answer.id, may_accept=False)


def decide(session: Session, thread_id: str, answer_id: str) -> Verdict:
    verdict = _judge(session, threads.get(session, thread_id, lock=True), answer_id, may_accept=True)
    assert verdict is not None
    return verdict


def abandon(session: Session, thread_id: str, answer_id: str, reason: str) -> Verdict:
    """Refuse an answer whose signal could not be sent, unless it arrived after all."""
    threads.get(session, thread_id, lock=True)
    session.execute(
        "UPDATE perdure_answers SET verdict = 'refused', reason = ? "
        "WHERE thread_id = ? AND id = ? AND verdict IS NULL",
        [reason, thread_id, answer_id],
    )
    return verdict_on(session, thread_id, answer_id)


def exists(session: Session, thread_id: str, answer_id: str) -> bool:
    return bool(
        session.row("SELECT 1 FROM perdure_answers WHERE thread_id = ? AND id = ?", [thread_id, answer_id])
    )


def verdict_on(session: Session, thread_id: str, answer_id: str) -> Verdict:
    answer = _find(session, thread_id, answer_id)
    return Verdict(answer["question_id"], Ruling(answer["verdict"]), answer["reason"])


def overturn(session: Session, thread_id: str, question_id: str, problem: str) -> None:
    """Open a question again, because the node's own response_schema turned down its answer."""
    threads.get(session, thread_id, lock=True)
    question = questions.find(session, thread_id, question_id)
    if question and question.answer_id:
        _record(
            session, thread_id, question.answer_id, Verdict(question_id, Ruling.REFUSED, _misfit(problem))
        )
        _set_winner(session, thread_id, question_id, None)


def _judge(session: Session, thread: ThreadRecord, answer_id: str, *, may_accept: bool) -> Verdict | None:
    answer = _find(session, thread.id, answer_id)
    question_id = answer["question_id"]
    if answer["verdict"]:
        return verdict_on(session, thread.id, answer_id)
    question = questions.find(session, thread.id, question_id)
    if question and question.answer_id:
        verdict = _against_winner(answer, _find(session, thread.id, question.answer_id))
    elif objection := _objection(session, thread, question, answer):
        verdict = Verdict(question_id, Ruling.REFUSED, objection)
    elif may_accept:
        verdict = Verdict(question_id, Ruling.ACCEPTED)
        _set_winner(session, thread.id, question_id, answer_id)
        threads.set_state(session, thread.execution, State.RUNNING)
    else:
        return None
    _record(session, thread.id, answer_id, verdict)
    return verdict


def _against_winner(answer: Row, winner: Row) -> Verdict:
    if answer["fingerprint"] == winner["fingerprint"]:
        return Verdict(answer["question_id"], Ruling.REPEATED)
    decided = brief(json.dumps(json.loads(winner["value_json"]), ensure_ascii=False))
    reason = (
        f"That question was already answered with {decided} by {winner['sender'] or 'an unnamed sender'}."
    )
    return Verdict(answer["question_id"], Ruling.REFUSED, reason)


def _objection(session: Session, thread: ThreadRecord, question: Question | None, answer: Row) -> str | None:
    if question is None or question.closed:
        ids = (
            []
            if thread.state in ENDED
            else [q.id for q in questions.unanswered(session, thread.id) if not q.is_pause]
        )
        others = (
            f"Open interrupts: {brief(', '.join(ids))}." if ids else f"It is {thread.state} and asks nothing."
        )
        return f"Thread {thread.id!r} has no open interrupt '{answer['question_id']}'. {others}"
    if thread.state in ENDED:
        return f"Thread {thread.id!r} is {thread.state}. Retry it first, then answer."
    if question.schema is not None and (
        problem := _violation(question.schema, json.loads(answer["value_json"]))
    ):
        return _misfit(problem)
    return None


def _violation(schema: dict[str, Any], value: Any) -> str | None:
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        validator.check_schema(schema)
        # An empty registry: a $ref in a schema must never make this process fetch a URL.
        error = jsonschema.exceptions.best_match(validator(schema, registry=Registry()).iter_errors(value))
    except (jsonschema.SchemaError, Unresolvable):
        return None  # LangGraph takes any dict as a hint for forms. One that is no schema binds nothing.
    if error is None:
        return None
    field = ".".join(map(str, error.absolute_path))
    return f"{field}: {error.message}" if field else error.message


def _misfit(problem: str) -> str:
    return f"The answer does not fit the response_schema ({brief(problem)}). The question stays open."


def _find(session: Session, thread_id: str, answer_id: str) -> Row:
    return session.rows(
        "SELECT question_id, value_json, fingerprint, sender, verdict, reason FROM perdure_answers "
        "WHERE thread_id = ? AND id = ?",
        [thread_id, answer_id],
    )[0]


def _record(session: Session, thread_id: str, answer_id: str, verdict: Verdict) -> None:
    sql = "UPDATE perdure_answers SET verdict = ?, reason = ? WHERE thread_id = ? AND id = ?"
    session.execute(sql, [verdict.ruling.value, verdict.reason, thread_id, answer_id])


def _set_winner(session: Session, thread_id: str, question_id: str, answer_id: str | None) -> None:
    sql = "UPDATE perdure_questions SET answer_id = ? WHERE thread_id = ? AND id = ?"
    session.execute(sql, [answer_id, thread_id, question_id])
