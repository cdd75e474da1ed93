"""The approval record: votes on a guarded effect, and the grant or rejection that they add up to."""

import dataclasses
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure.core.codec.decoding import decode
from perdure.core.codec.encoding import encode, fingerprint
from perdure.core.text import brief, jsonable
from perdure.core.types.approval import Approval, Authorization
from perdure.core.types.shape import kind_of
from perdure.storage.database import Private, Row, Session
from perdure.storage.tables.audiences import person
from perdure.storage.tables.interrupts import InterruptRecord
from perdure.storage.tables.threads import ThreadRecord

_FORMS = (
    '{"decision": "approve"}, {"decision": "reject", "reason": "..."} '
    'or {"decision": "edit", "arguments": {...}}'
)


@dataclass(frozen=True)
class Vote:
    by: str
    roles: tuple[str, ...]
    approves: bool
    edits: dict[str, Any]
    reason: str | None
    at: float


@dataclass(frozen=True)
class Decision:
    id: str
    approved: bool
    edits: dict[str, Any]
    deciders: list[tuple[str, list[str]]]
    """Names, with their roles."""
    reason: str | None
    expires_at: float
    needs_authorizer: bool
    escalated_to: str | None


def read_vote(answer: Row) -> Vote | str:
    """The vote in an answer's row, or why it is none."""
    value = decode(answer["value"])
    value = {"decision": value} if isinstance(value, str) else value
    decision = value.get("decision") if isinstance(value, dict) else None
    allowed = {"approve": {"reason"}, "reject": {"reason"}, "edit": {"reason", "arguments"}}
    if (
        not isinstance(decision, str)
        or decision not in allowed
        or value.keys() - {"decision", *allowed[decision]}
    ):
        return f"That is no decision on an approval. Send {_FORMS}."
    edits, reason = value.get("arguments", {}), value.get("reason")
    if (
        not isinstance(edits, dict)
        or (decision == "edit" and not edits)
        or not isinstance(reason, str | None)
    ):
        return f"An edit needs an object of arguments, and a reason must be text. Send {_FORMS}."
    if not (answer["sender"] or "").strip():
        return 'A decision on an approval must say who made it, in "by".'
    roles = tuple(json.loads(answer["roles_json"]))
    return Vote(answer["sender"], roles, decision != "reject", edits, reason, answer["sent_at"])


def objection(question: InterruptRecord, vote: Vote, requester: str | None) -> str | None:
    """Why the effect's policy does not take this vote."""
    asked = json.loads(question.value_json)
    policy = _widened(Approval(**asked["policy"]), vote.roles, question.escalated_to)
    if barred := _bar(policy, vote.by, vote.roles, vote.approves, requester):
        return barred
    for name, value in vote.edits.items():
        if name not in asked["arguments"]:
            return f"There is no argument {brief(repr(name))}, only {', '.join(asked['arguments'])}."
        wanted, found = kind_of(asked["arguments"][name]), kind_of(jsonable(value))
        if wanted and found and wanted != found:
            return f"The argument {name!r} takes {wanted}, not {found}."
    return None


def shortfall(grant: Decision, policy: Approval, requester: str | None) -> str | None:
    """Why a grant does not meet `policy`, which a deploy may have tightened since it was given."""
    if len(grant.deciders) < policy.approvers:
        return f"The action now needs {policy.approvers} approvers."
    bars = (
        _bar(_widened(policy, roles, grant.escalated_to), by, roles, True, requester)
        for by, roles in grant.deciders
    )
    return next(filter(None, bars), None)


def _widened(policy: Approval, roles: Sequence[str], escalated_to: str | None) -> Approval:
    """The role that a question was escalated to may decide it, whoever the policy names."""
    return dataclasses.replace(policy, role=None, among=()) if escalated_to in roles else policy


def _bar(
    policy: Approval, by: str, roles: Sequence[str], approves: bool, requester: str | None
) -> str | None:
    if policy.role is not None and policy.role not in roles:
        return f"{by} lacks the role {policy.role!r}, which this approval needs."
    if policy.among and person(by) not in map(person, policy.among):
        return f"{by} is not among this action's approvers: {brief(', '.join(policy.among))}."
    if policy.not_requester and approves:
        if requester is None:
            return "The approver must not be the requester, and this thread was started without `by`."
        if person(by) == person(requester):
            return f"{by} started this thread, so someone else must approve."
    return None


def count(session: Session, thread_id: str, question: InterruptRecord, vote: Vote) -> bool:
    """Add `vote` to the accepted ones. True if that decides the question."""
    asked = json.loads(question.value_json)
    policy = Approval(**asked["policy"])
    sql = (
        "SELECT * FROM perdure_answers WHERE thread_id = ? AND question_id = ? "
        "AND verdict = 'accepted' ORDER BY sent_at"
    )
    earlier = [read_vote(row) for row in session.rows(sql, [thread_id, question.id])]
    latest = {person(each.by): each for each in [*earlier, vote] if isinstance(each, Vote)}
    agreeing = [
        each
        for each in latest.values()
        if _outcome(asked, each) == _outcome(asked, vote)
        and (each is vote or each.at + policy.expires > time.time())
    ]
    if vote.approves and len(agreeing) < policy.approvers:
        return False
    _insert(session, thread_id, question, asked, agreeing if vote.approves else [vote], policy)
    return True


def authorization(
    thread: ThreadRecord, by: str, roles: Sequence[str], action: str, arguments: dict[str, Any]
) -> Authorization:
    where: dict[str, Any] = {"thread": thread.id, "graph": thread.graph, "requester": thread.requester}
    return Authorization(by=by, roles=tuple(roles), action=action, arguments=jsonable(arguments), **where)


def in_force(session: Session, thread_id: str, scope: str) -> Decision | None:
    sql = "SELECT * FROM perdure_decisions WHERE thread_id = ? AND scope = ? AND voided_at IS NULL"
    row = session.row(sql, [thread_id, scope])
    if row is None:
        return None
    deciders = json.loads(row["deciders_json"])
    return Decision(
        row["id"],
        bool(row["approved"]),
        decode(row["edits"]),
        deciders,
        row["reason"],
        row["expires_at"],
        bool(row["authorized"]),
        row["escalated_to"],
    )


def voided(session: Session, thread_id: str, scope: str) -> list[str]:
    """Why each earlier decision on this call no longer holds, oldest first."""
    sql = "SELECT void_reason FROM perdure_decisions WHERE thread_id = ? AND scope = ? ORDER BY decided_at"
    return [row["void_reason"] for row in session.rows(sql, [thread_id, scope]) if row["void_reason"]]


def void(session: Session, thread_id: str, decision_id: str, reason: str) -> None:
    session.execute(
        "UPDATE perdure_decisions SET voided_at = ?, void_reason = ? "
        "WHERE thread_id = ? AND id = ? AND voided_at IS NULL",
        [time.time(), Private(brief(reason, 1000)), thread_id, decision_id],
    )


def void_unused(session: Session, thread_id: str, decision_id: str, reason: str) -> None:
    if not session.row(
        "SELECT 1 FROM perdure_sends WHERE thread_id = ? AND grant_id = ?", [thread_id, decision_id]
    ):
        void(session, thread_id, decision_id, reason)


def _insert(
    session: Session,
    thread_id: str,
    question: InterruptRecord,
    asked: dict[str, Any],
    votes: Sequence[Vote],
    policy: Approval,
) -> None:
    last = votes[-1]
    session.put(
        "perdure_decisions",
        thread_id=thread_id,
        id=question.id,
        scope=asked["scope"],
        action=asked["action"],
        approved=int(last.approves),
        authorized=int(asked["needs_authorizer"]),
        edits=Private(encode(last.edits)),
        deciders_json=json.dumps([[vote.by, vote.roles] for vote in votes]),
        reason=Private(last.reason and brief(last.reason, 2000)),
        decided_at=time.time(),
        expires_at=min(vote.at for vote in votes) + policy.expires,
        escalated_to=question.escalated_to,
    )


def _outcome(asked: dict[str, Any], vote: Vote) -> tuple[bool, str]:
    """Votes agree only if they are for the very same arguments."""
    return vote.approves, fingerprint({**asked["arguments"], **jsonable(vote.edits)}, normalise=True)
