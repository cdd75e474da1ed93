"""Answers, and the choice of one winner for each question.

The sender and the workflow both call `decide` for the same answer. Whoever comes first records the
verdict under the thread's row lock, and the other reads it. So a sender needs no worker to learn it.
"""

import json
import time
import uuid
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any

from perdure.core.codec.decoding import decode
from perdure.core.codec.encoding import fingerprint
from perdure.core.durations import on_the_clock
from perdure.core.errors import Refused
from perdure.core.messages import is_interrupt
from perdure.core.text import brief, readable, to_json
from perdure.core.types.approval import Authorization
from perdure.core.types.status import ENDED
from perdure.core.validation import checked_name, checked_value
from perdure.storage.database import Private, Row, Session
from perdure.storage.tables import events, interrupts, ledger, threads
from perdure.storage.tables.interrupts import InterruptRecord
from perdure.storage.tables.threads import ThreadRecord
from perdure.threads import approvals
from perdure.threads.approvals import Vote

TIMER = "(timer)"
"""The sender of an expired question's answer."""

_RULING = {
    "type": "object",
    "properties": {"done": {"type": "boolean"}, "receipt": {}},
    "required": ["done"],
    "additionalProperties": False,
}


class VerdictKind(StrEnum):
    ACCEPTED = "accepted"
    REPEATED = "repeated"
    """The same as the answer that won."""
    REFUSED = "refused"


@dataclass(frozen=True)
class Verdict:
    interrupt_id: str
    kind: VerdictKind
    reason: str | None = None
    settles: bool = False
    """This answer closed its question. An accepted vote need not."""


class Answer:
    """An answer, ready to store. Raises `Refused` if it could not be."""

    def __init__(self, id: str, question_id: str, value: Any, sender: Any, roles: Any = ()) -> None:
        encoded = checked_value("answer", value)
        if not isinstance(sender, str | None):
            raise Refused('An answer\'s "by" must be text.')
        if not isinstance(roles, list | tuple | set | frozenset):
            raise Refused('An answer\'s "roles" must be a list of names.')
        self.id = id
        self.columns = [
            brief(question_id),
            Private(encoded),
            Private(to_json(value)),
            fingerprint(value),
            sender and brief(sender),
        ]
        self.roles = json.dumps(sorted(checked_name("role", role) for role in roles))


class _Power(IntEnum):
    """What the caller of `_judge` may accept."""

    NOTHING = 0
    UNLESS_AUTHORIZER_IS_NEEDED = 1
    ANYTHING = 2


def submit(session: Session, thread_id: str, answer: Answer, refusal: str | None = None) -> Verdict | None:
    """Record an answer. Returns its verdict, or None if it may win, which only `decide` settles."""
    thread = threads.get(session, thread_id, lock=True)
    verdict = [refusal and VerdictKind.REFUSED.value, Private(refusal)]
    session.execute(
        "INSERT INTO perdure_answers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [thread_id, answer.id, *answer.columns, *verdict, time.time(), answer.roles],
    )
    return _decide(session, thread, answer.id, _Power.NOTHING)


def decide(session: Session, thread_id: str, answer_id: str) -> Verdict | None:
    """None if only the authorizer's word is lacking. A worker then gets that, and calls `conclude`."""
    thread = threads.get(session, thread_id, lock=True)
    return _decide(session, thread, answer_id, _Power.UNLESS_AUTHORIZER_IS_NEEDED)


def for_authorizer(session: Session, thread_id: str, answer_id: str) -> Authorization:
    answer = _find(session, thread_id, answer_id)
    question, vote = interrupts.find(session, thread_id, answer["question_id"]), approvals.read_vote(answer)
    assert question is not None and isinstance(vote, Vote)
    asked, thread = json.loads(question.value_json), threads.get(session, thread_id)
    return approvals.authorization(
        thread, vote.by, vote.roles, asked["action"], asked["arguments"] | vote.edits
    )


def decide_finally(session: Session, thread_id: str, answer_id: str, objection: str | None) -> Verdict:
    """Refuse the answer for `objection`, or else let it win if it can. An earlier verdict stands."""
    thread = threads.get(session, thread_id, lock=True)
    if objection:
        session.execute(
            "UPDATE perdure_answers SET verdict = 'refused', reason = ? "
            "WHERE thread_id = ? AND id = ? AND verdict IS NULL",
            [Private(objection), thread_id, answer_id],
        )
    verdict = _decide(session, thread, answer_id, _Power.ANYTHING)
    assert verdict is not None
    return verdict


def resolve_afterwards(session: Session, thread_id: str, effect_id: str, answer: Answer) -> None:
    """A ruling on an effect of a thread that has ended, so that no workflow is there to signal."""
    submit(session, thread_id, answer, "undecided")
    row = _find(session, thread_id, answer.id)
    ruling = decode(row["value"])
    ledger.resolve(session, effect_id, ruling["done"], ruling.get("receipt"), row["sender"])
    _record(session, thread_id, answer.id, Verdict(row["question_id"], VerdictKind.ACCEPTED))
    for block in interrupts.blocks_on(session, thread_id, effect_id):
        _set_winner(session, thread_id, block.id, answer.id)


def impose(
    session: Session, thread: ThreadRecord, question: InterruptRecord, value: Any, by: str | None
) -> str | None:
    """Perdure's own answer to an open question, such as a timer's. Returns why it does not fit, if so."""
    answer = Answer(uuid.uuid4().hex, question.id, value, by)
    if question.schema is not None and (problem := _violation(question.schema, json.loads(to_json(value)))):
        return problem
    submit(session, thread.id, answer, "undecided")
    _apply(session, thread, question, _find(session, thread.id, answer.id))
    _record(session, thread.id, answer.id, Verdict(question.id, VerdictKind.ACCEPTED))
    _set_winner(session, thread.id, question.id, answer.id)
    threads.wake(session, thread)
    return None


def winning_value(session: Session, thread_id: str, question_id: str) -> Any:
    question = interrupts.find(session, thread_id, question_id)
    return (
        decode(_find(session, thread_id, question.answer_id)["value"])
        if question and question.answer_id
        else None
    )


def exists(session: Session, thread_id: str, answer_id: str) -> bool:
    return bool(
        session.row("SELECT 1 FROM perdure_answers WHERE thread_id = ? AND id = ?", [thread_id, answer_id])
    )


def verdict_on(session: Session, thread_id: str, answer_id: str) -> Verdict | None:
    row = session.rows(
        "SELECT a.question_id, a.verdict, a.reason, q.answer_id FROM perdure_answers a "
        "LEFT JOIN perdure_questions q ON q.thread_id = a.thread_id AND q.id = a.question_id "
        "WHERE a.thread_id = ? AND a.id = ?",
        [thread_id, answer_id],
    )[0]
    settles = row["answer_id"] == answer_id
    return (
        Verdict(row["question_id"], VerdictKind(row["verdict"]), row["reason"], settles)
        if row["verdict"]
        else None
    )


def overturn(session: Session, thread_id: str, question_id: str, problem: str) -> None:
    """Open a question again, because the node's own response_schema turned down its answer."""
    threads.get(session, thread_id, lock=True)
    question = interrupts.find(session, thread_id, question_id)
    if question and question.answer_id:
        _record(
            session,
            thread_id,
            question.answer_id,
            Verdict(question_id, VerdictKind.REFUSED, _misfit(problem)),
        )
        _set_winner(session, thread_id, question_id, None)
        if _find(session, thread_id, question.answer_id)["sender"] == TIMER:
            interrupts.change(session, thread_id, question_id, expires_at=None)  # so that a person still can


def _decide(session: Session, thread: ThreadRecord, answer_id: str, power: _Power) -> Verdict | None:
    if verdict := verdict_on(session, thread.id, answer_id):
        return verdict
    answer = _find(session, thread.id, answer_id)
    question = interrupts.find(session, thread.id, answer["question_id"])
    if question and question.answer_id:
        verdict = _against_winner(answer, _find(session, thread.id, question.answer_id))
    elif objection := _objection(session, thread, question, answer):
        verdict = Verdict(answer["question_id"], VerdictKind.REFUSED, objection)
    else:
        assert question is not None
        guarded = question.is_approval and json.loads(question.value_json)["needs_authorizer"]
        if power < (_Power.ANYTHING if guarded else _Power.UNLESS_AUTHORIZER_IS_NEEDED):
            return None
        verdict = Verdict(
            question.id, VerdictKind.ACCEPTED, settles=_apply(session, thread, question, answer)
        )
        if verdict.settles:
            _set_winner(session, thread.id, question.id, answer_id)
            threads.wake(session, thread)
    _record(session, thread.id, answer_id, verdict)
    return verdict


def _apply(session: Session, thread: ThreadRecord, question: InterruptRecord, answer: Row) -> bool:
    """False if the question stays open, for more approvers."""
    if question.is_approval:
        vote = approvals.read_vote(answer)
        assert isinstance(vote, Vote)
        return approvals.count(session, thread.id, question, vote)
    if question.is_block:
        ruling, effect_id = decode(answer["value"]), json.loads(question.value_json)["effect"]
        ledger.resolve(session, effect_id, ruling["done"], ruling.get("receipt"), answer["sender"])
    return True


def _against_winner(answer: Row, winner: Row) -> Verdict:
    if answer["fingerprint"] == winner["fingerprint"]:
        return Verdict(answer["question_id"], VerdictKind.REPEATED)
    decided = brief(readable(json.loads(winner["value_json"])))
    if winner["sender"] == TIMER:
        return Verdict(
            answer["question_id"], VerdictKind.REFUSED, f"That question expired, and took {decided}."
        )
    reason = (
        f"That question was already answered with {decided} by {winner['sender'] or 'an unnamed sender'}."
    )
    return Verdict(answer["question_id"], VerdictKind.REFUSED, reason)


def _objection(
    session: Session, thread: ThreadRecord, question: InterruptRecord | None, answer: Row
) -> str | None:
    if question is None or question.closed:
        ids = (
            []
            if thread.state in ENDED
            else [q.id for q in interrupts.unanswered(session, thread.id) if is_interrupt(q.id)]
        )
        others = (
            f"Open interrupts: {brief(', '.join(ids))}." if ids else f"It is {thread.state} and asks nothing."
        )
        return f"Thread {thread.id!r} has no open interrupt '{answer['question_id']}'. {others}"
    if thread.state in ENDED:
        return f"Thread {thread.id!r} is {thread.state}. Retry it first, then answer."
    if thread.is_ending:
        return f"Thread {thread.id!r} is stopping. {thread.stop_reason}"
    if question.is_wait or question.is_budget:
        return "That takes no answer. Send the callback, or raise the budget."
    if question.expires_at is not None and answer["sent_at"] >= question.expires_at:
        return f"That question expired at {on_the_clock(question.expires_at)}."
    if question.is_approval:
        vote = approvals.read_vote(answer)
        return vote if isinstance(vote, str) else approvals.objection(question, vote, thread.requester)
    if question.is_block and (problem := _violation(_RULING, json.loads(answer["value_json"]))):
        return (
            f'A blocked effect takes {{"done": true, "receipt": ...}} or {{"done": false}}: {brief(problem)}.'
        )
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
        "SELECT * FROM perdure_answers WHERE thread_id = ? AND id = ?",
        [thread_id, answer_id],
    )[0]


def _record(session: Session, thread_id: str, answer_id: str, verdict: Verdict) -> None:
    sql = "UPDATE perdure_answers SET verdict = ?, reason = ? WHERE thread_id = ? AND id = ?"
    session.execute(sql, [verdict.kind.value, Private(verdict.reason), thread_id, answer_id])


def _set_winner(session: Session, thread_id: str, question_id: str, answer_id: str | None) -> None:
    interrupts.change(session, thread_id, question_id, answer_id=answer_id)
    if answer_id is None:
        interrupts.emit(session, thread_id, question_id)
    elif is_interrupt(question_id):
        answer = _find(session, thread_id, answer_id)
        value = json.loads(answer["value_json"])
        events.add(session, thread_id, "answer", id=question_id, value=value, by=answer["sender"])
