"""`perdure_orders`: requests, which are all that can be asked of a thread other than an answer."""

import time
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from perdure.core.codec.decoding import decode
from perdure.core.codec.encoding import encode
from perdure.core.text import brief
from perdure.core.validation import NewRequest
from perdure.storage.database import Private, Session


class UpdateStage(StrEnum):
    """How far an accepted update has got."""

    QUEUED = "queued"
    DEFERRED = "deferred"
    """A message, until the tool calls before it have their replies."""
    APPLIED = "applied"
    DROPPED = "dropped"


@dataclass(frozen=True)
class Request:
    """A stored request. Its verdict is accepted, repeated, refused, or None until it is decided."""

    id: str
    kind: str
    key: str | None
    """A run's request id, or a callback's name. A second request with the same key is a repeat."""
    encoded: bytes
    fingerprint: str
    sender: str | None
    sent_at: float
    verdict: str | None
    reason: str | None
    number: int | None
    """A run's number, or an update's place in line."""
    stage: str | None

    @property
    def body(self) -> dict[str, Any]:
        return dict(decode(self.encoded))

    @property
    def refusal(self) -> str | None:
        return self.reason if self.verdict == "refused" else None


def insert(session: Session, thread_id: str, request: NewRequest) -> None:
    session.put(
        "perdure_orders",
        thread_id=thread_id,
        id=request.id,
        kind=request.kind,
        key=request.key,
        body=Private(request.body),
        fingerprint=request.fingerprint,
        sender=request.by,
        sent_at=time.time(),
    )


def set_verdict(session: Session, thread_id: str, id: str, verdict: str, reason: str | None = None) -> None:
    _update(session, thread_id, id, verdict=verdict, reason=Private(reason and brief(reason, 1000)))


def set_run(session: Session, thread_id: str, id: str, number: int | None) -> None:
    """Point a `send` at its run. The run holds the input, so the request's copy is dropped."""
    _update(session, thread_id, id, number=number, body=Private(encode({})))


def queue_update(session: Session, thread_id: str, id: str) -> None:
    sql = "SELECT max(number) FROM perdure_orders WHERE thread_id = ? AND kind = 'update'"
    _update(session, thread_id, id, number=(session.value(sql, [thread_id]) or 0) + 1, stage="queued")


def set_stage(session: Session, thread_id: str, id: str, stage: UpdateStage, at: str | None = None) -> None:
    """Record what a worker did with an update. `at` is the checkpoint that it was applied to."""
    _update(session, thread_id, id, stage=stage.value, checkpoint_id=at)
    session.announce(thread_id, of_status=True)


def find(session: Session, thread_id: str, id: str) -> Request | None:
    return next(iter(_select(session, thread_id, "id = ?", id)), None)


def accepted(session: Session, thread_id: str, kind: str, key: str) -> Request | None:
    found = _select(session, thread_id, "kind = ? AND key = ? AND verdict = 'accepted'", kind, key)
    return next(iter(found), None)


def decided(session: Session, thread_id: str, *, bodies: bool) -> list[Request]:
    return _select(session, thread_id, "verdict IS NOT NULL", body="body" if bodies else "NULL")


def undecided_cancel(session: Session, thread_id: str) -> Request | None:
    return next(iter(_select(session, thread_id, "kind = 'cancel' AND verdict IS NULL")), None)


def updates_at(session: Session, thread_id: str, checkpoint: str) -> list[Request]:
    """List the updates that are still to apply, and those that were applied to this checkpoint."""
    where = "kind = 'update' AND (stage IN ('queued', 'deferred') OR checkpoint_id = ?)"
    return _select(session, thread_id, where, checkpoint)


def has_queued_update(session: Session, thread_id: str) -> bool:
    return bool(_select(session, thread_id, "kind = 'update' AND stage = 'queued'", body="NULL"))


def _update(session: Session, thread_id: str, id: str, **columns: Any) -> None:
    session.update("perdure_orders", {"thread_id": thread_id, "id": id}, **columns)


def _select(session: Session, thread_id: str, where: str, *values: Any, body: str = "body") -> list[Request]:
    sql = (
        f"SELECT id, kind, key, {body} AS encoded, fingerprint, sender, sent_at, verdict, reason, number, "
        f"stage FROM perdure_orders WHERE thread_id = ? AND {where} ORDER BY number, sent_at"
    )
    return [Request(**row) for row in session.rows(sql, [thread_id, *values])]
