"""Votes on a guarded effect, and the grant or rejection that they add up to."""

import dataclasses
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure.core.codec.encoding import encode, fingerprint
from perdure.core.text import brief, jsonable
from perdure.core.types.approval import Approval, Authorization
from perdure.core.types.shape import kind_of
from perdure.core.types.thread import ThreadRecord
from perdure.storage.database import Session
from perdure.storage.tables import answers as answer_table
from perdure.storage.tables import decisions
from perdure.storage.tables.audiences import person
from perdure.storage.tables.interrupts import InterruptRecord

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


def read_vote(answer: answer_table.Answer) -> Vote | str:
    """Return the vote that an answer holds, or why it is none."""
    value = answer.value
    value = {"decision": value} if isinstance(value, str) else value
    decision = value.get("decision") if isinstance(value, dict) else None
    allowed = {"approve": {"reason"}, "reject": {"reason"}, "edit": {"reason", "arguments"}}
    is_known = isinstance(decision, str) and decision in allowed
    if not is_known or value.keys() - {"decision", *allowed[str(decision)]}:
        return f"That is no decision on an approval. Send {_FORMS}."
    edits, reason = value.get("arguments", {}), value.get("reason")
    edits_fit = isinstance(edits, dict) and (edits or decision != "edit")
    if not edits_fit or not isinstance(reason, str | None):
        return f"An edit needs an object of arguments, and a reason must be text. Send {_FORMS}."
    if not answer.sender or not answer.sender.strip():
        return 'A decision on an approval must say who made it, in "by".'
    roles = tuple(json.loads(answer.roles_json))
    return Vote(answer.sender, roles, decision != "reject", edits, reason, answer.sent_at)


def objection(approval: InterruptRecord, vote: Vote, requester: str | None) -> str | None:
    """Return why the effect's policy does not take this vote, if it does not."""
    asked = approval.data
    policy = _widened(Approval(**asked["policy"]), vote.roles, approval.escalated_to)
    if barred := _bar(policy, vote.by, vote.roles, vote.approves, requester):
        return barred
    for name, value in vote.edits.items():
        if name not in asked["arguments"]:
            return f"There is no argument {brief(repr(name))}, only {', '.join(asked['arguments'])}."
        wanted, found = kind_of(asked["arguments"][name]), kind_of(jsonable(value))
        if wanted and found and wanted != found:
            return f"The argument {name!r} takes {wanted}, not {found}."
    return None


def shortfall(grant: decisions.Decision, policy: Approval, requester: str | None) -> str | None:
    """Return why a grant does not meet `policy`, which a deploy may have tightened since it was given."""
    if len(grant.deciders) < policy.approvers:
        return f"The action now needs {policy.approvers} approvers."
    for by, roles in grant.deciders:
        if barred := _bar(_widened(policy, roles, grant.escalated_to), by, roles, True, requester):
            return barred
    return None


def _widened(policy: Approval, roles: Sequence[str], escalated_to: str | None) -> Approval:
    """Lift the policy's role and names for someone who has the role that it was escalated to."""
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


def count(session: Session, thread_id: str, approval: InterruptRecord, vote: Vote) -> bool:
    """Add `vote` to the accepted ones. If that decides the approval, record the decision and return True."""
    asked = approval.data
    policy = Approval(**asked["policy"])
    earlier = map(read_vote, answer_table.accepted_for(session, thread_id, approval.id))
    latest = {person(each.by): each for each in [*earlier, vote] if isinstance(each, Vote)}
    agreeing = [
        each
        for each in latest.values()
        if _outcome(asked, each) == _outcome(asked, vote)
        and (each is vote or each.at + policy.expires > time.time())
    ]
    if vote.approves and len(agreeing) < policy.approvers:
        return False
    votes = agreeing if vote.approves else [vote]
    decision = decisions.Decision(
        **{name: asked[name] for name in ("scope", "action", "needs_authorizer")},
        id=approval.id,
        approved=vote.approves,
        encoded_edits=encode(votes[-1].edits),
        deciders=[(each.by, list(each.roles)) for each in votes],
        reason=votes[-1].reason,
        decided_at=time.time(),
        expires_at=min(each.at for each in votes) + policy.expires,
        escalated_to=approval.escalated_to,
    )
    decisions.insert(session, thread_id, decision)
    return True


def authorization(
    thread: ThreadRecord, by: str, roles: Sequence[str], action: str, arguments: dict[str, Any]
) -> Authorization:
    run = thread.run
    where: dict[str, Any] = {"thread": thread.id, "graph": run.graph, "requester": run.requester}
    return Authorization(by=by, roles=tuple(roles), action=action, arguments=jsonable(arguments), **where)


def _outcome(asked: dict[str, Any], vote: Vote) -> tuple[bool, str]:
    """Return what a vote is for. Votes agree only if they are for the very same arguments."""
    return vote.approves, fingerprint({**asked["arguments"], **jsonable(vote.edits)}, normalise=True)
