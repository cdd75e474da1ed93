"""Checking, just before a guarded effect, that a grant for exactly this call is there and still holds."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perdure.core.codec.encoding import digest
from perdure.core.errors import Refused, Rejected
from perdure.core.interrupts import InterruptKind
from perdure.core.task_exits import AwaitAnswer
from perdure.core.text import brief, jsonable, readable
from perdure.core.types.declaration import Declaration
from perdure.storage.database import Session
from perdure.storage.tables import decisions, ledger
from perdure.storage.tables.decisions import Decision
from perdure.storage.tables.ledger import Intent
from perdure.tasks.context import AttemptInfo
from perdure.threads import approvals

Revise = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns an approver's edits, which are JSON data, into values of the arguments' own types."""


@dataclass(frozen=True)
class Grant:
    """An approval that allows one call, with the approver's edits."""

    id: str
    edits: dict[str, Any]
    expires_at: float


class RejectedCall(Rejected):
    """A rejection that names its decision, which a retry of the thread voids."""

    decision_id: str


def require_grant(
    attempt: AttemptInfo, declared: Declaration, intent: Intent, arguments: dict[str, Any], revise: Revise
) -> Grant:
    """Return the grant for this call. Raises `AwaitAnswer` to seek one, or `Rejected`."""
    assert declared.approval is not None
    thread_id, scope = attempt.thread.id, digest(intent.place, intent.id, intent.fingerprint)
    attempt.results.approval_scopes.add(scope)
    decision = attempt.writer.write(decisions.in_force, thread_id, scope)
    if decision and not decision.approved:
        rejection = RejectedCall(intent.name, decision.deciders[0][0], decision.reason)
        rejection.decision_id = decision.id
        raise rejection
    if decision:
        checked = _check(attempt, declared, decision, arguments, revise)
        if isinstance(checked, Grant):
            return checked
        attempt.writer.write(decisions.void, thread_id, decision.id, checked)

    def propose(session: Session) -> list[str]:
        ledger.propose(session, thread_id, intent, arguments)
        return decisions.voided(session, thread_id, scope)

    preview = declared.describe(arguments) or _as_a_call(intent.name, arguments)
    earlier = attempt.writer.write(propose)
    value = {
        "action": intent.name,
        "preview": preview,
        "arguments": jsonable(arguments),
        "fingerprint": intent.fingerprint,
        "policy": jsonable(dataclasses.asdict(declared.approval)),
        "needs_authorizer": attempt.authorizer.authorizer is not None,
        "asked_again_because": earlier[-1] if earlier else None,
        "scope": scope,
        "tool_call": intent.tool_call,
    }
    raise AwaitAnswer(InterruptKind.APPROVAL.prefix + digest(scope, len(earlier)), value)


def _check(
    attempt: AttemptInfo, declared: Declaration, decision: Decision, arguments: dict[str, Any], revise: Revise
) -> Grant | str:
    """Return the grant that a decision gives, or why it no longer holds."""
    try:
        edits = revise(decision.edits)
        if declared.business_key({**arguments, **edits}) != declared.business_key(arguments):
            return "The edit would change the effect's key. Reject it instead."
    except (ValueError, TypeError, Refused) as error:
        return f"The edited arguments do not fit: {brief(str(error))}"
    assert declared.approval is not None
    if shortfall := approvals.shortfall(decision, declared.approval, attempt.thread.run.requester):
        return shortfall
    if attempt.authorizer.authorizer is not None or decision.needs_authorizer:
        for by, roles in decision.deciders:
            value = approvals.authorization(attempt.thread, by, roles, declared.name, arguments | edits)
            if objection := attempt.authorizer.objection(value):
                return objection
    if time.time() >= decision.expires_at:
        return "The approval expired before the effect ran."
    return Grant(decision.id, edits, decision.expires_at)


def _as_a_call(name: str, arguments: dict[str, Any]) -> str:
    return brief(f"{name}({', '.join(f'{key}={readable(value)}' for key, value in arguments.items())})", 500)
