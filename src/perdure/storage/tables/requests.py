"""The record of orders: all that can be asked of a thread, other than an answer. `obeying` carries them out.

As with answers, the sender stores an order, signals its id, and decides it. The workflow decides it too.
Whoever comes first records the verdict under the thread's row lock, and the other reads it.
"""

import time
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from perdure.core.codec.decoding import decode
from perdure.core.codec.encoding import fingerprint
from perdure.core.durations import moment_or_seconds
from perdure.core.errors import Refused
from perdure.core.text import brief
from perdure.core.types.limits import Budget, read_as
from perdure.core.validation import checked_input, checked_name, checked_value
from perdure.storage.database import Private, Row, Session

BUSY_POLICIES = ("reject", "enqueue", "interrupt")


class RequestStage(StrEnum):
    """Of a turn or an update."""

    QUEUED = "queued"
    DEFERRED = "deferred"
    """A message, until the tool calls before it have their replies."""
    APPLIED = "applied"
    DROPPED = "dropped"


class NewRequest:
    """An order, checked and ready to store. Raises `Refused` if it could not be."""

    def __init__(self, id: str, kind: str, body: dict[str, Any] | None, by: Any) -> None:
        """With no `body`, it stands for one that was malformed, and is only there to be refused."""
        self.id, self.kind = id, kind
        self.by = None if by is None else checked_name("sender's name", by)
        self.key: str | None
        self.key, content, checked = (None, None, {}) if body is None else _checked(kind, body)
        self.body, self.fingerprint = checked_value(kind, checked), fingerprint(content)


@dataclass(frozen=True)
class Request:
    id: str
    kind: str
    key: str | None
    encoded: bytes
    fingerprint: str
    sender: str | None
    verdict: str | None
    reason: str | None
    number: int | None
    stage: str | None

    @property
    def body(self) -> dict[str, Any]:
        return dict(decode(self.encoded))

    @property
    def refusal(self) -> str | None:
        return self.reason if self.verdict == "refused" else None


def submit(session: Session, thread_id: str, order: NewRequest) -> None:
    session.put(
        "perdure_orders",
        thread_id=thread_id,
        id=order.id,
        kind=order.kind,
        key=order.key,
        body=Private(order.body),
        fingerprint=order.fingerprint,
        sender=order.by,
        sent_at=time.time(),
    )


def change(session: Session, thread_id: str, order_id: str, **columns: Any) -> None:
    values = [
        Private(brief(value, 1000))
        if name == "reason"
        else str(value)
        if isinstance(value, RequestStage)
        else value
        for name, value in columns.items()
    ]
    changes = ", ".join(f"{name} = ?" for name in columns)
    sql = f"UPDATE perdure_orders SET {changes} WHERE thread_id = ? AND id = ?"
    session.execute(sql, [*values, thread_id, order_id])


def select(session: Session, thread_id: str, where: str, *values: Any) -> list[Request]:
    sql = f"SELECT * FROM perdure_orders WHERE thread_id = ? AND {where} ORDER BY number, sent_at"
    return [_order(row) for row in session.rows(sql, [thread_id, *values])]


def find(session: Session, thread_id: str, order_id: str) -> Request | None:
    return next(iter(select(session, thread_id, "id = ?", order_id)), None)


def accepted(session: Session, thread_id: str, kind: str, key: str) -> Request | None:
    found = select(session, thread_id, "kind = ? AND key = ? AND verdict = 'accepted'", kind, key)
    return next(iter(found), None)


def count_queued(session: Session, thread_id: str, kind: str) -> int:
    sql = "SELECT count(*) AS n FROM perdure_orders WHERE thread_id = ? AND kind = ? AND stage = 'queued'"
    return int(session.rows(sql, [thread_id, kind])[0]["n"])


def last_number(session: Session, thread_id: str, kind: str) -> int:
    sql = "SELECT max(number) AS n FROM perdure_orders WHERE thread_id = ? AND kind = ?"
    return int(session.rows(sql, [thread_id, kind])[0]["n"] or 0)


def _checked(kind: str, body: dict[str, Any]) -> tuple[str | None, Any, dict[str, Any]]:
    """The order's key, the part of it that a repeat must match, and its body."""
    if kind == "send":
        checked_input(body.get("input"))
        if (policy := body.get("if_busy") or "reject") not in BUSY_POLICIES:
            raise Refused(f"if_busy is one of {', '.join(BUSY_POLICIES)}, not {brief(repr(policy), 40)}.")
        key = body.get("request_id")
        key = None if key is None else checked_name("request id", key)
        return key, body.get("input"), {"input": body.get("input"), "if_busy": policy}
    if kind == "callback":
        return (
            checked_name("callback's name", body.get("name")),
            body.get("value"),
            {"value": body.get("value")},
        )
    if kind == "update":
        values, message = body.get("values"), body.get("message")
        if not isinstance(values, dict | None) or not isinstance(message, str | None):
            raise Refused("An update's values are an object of state fields, and its message is text.")
        if bool(values) == bool(message):
            raise Refused("An update takes either values or a message.")
    elif kind == "budget":
        agent, limits = body.get("agent"), read_as(Budget, body.get("budget"))._limits()
        if not limits:
            raise Refused("Give at least one limit.")
        body = {"budget": limits, "agent": None if agent is None else checked_name("agent's name", agent)}
    elif kind == "deadline" and body.get("deadline") is not None:
        body = {"deadline": moment_or_seconds("The deadline", body["deadline"])}
    elif not isinstance(body.get("reason"), str | None):
        raise Refused("A reason must be text.")
    return None, None, body


def _order(row: Row) -> Request:
    same = ("id", "kind", "key", "fingerprint", "sender", "verdict", "reason", "number", "stage")
    return Request(**{name: row[name] for name in same}, encoded=row["body"])
