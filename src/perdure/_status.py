"""What a caller sees of a thread."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any


class State(StrEnum):
    """Where a thread is in its life. Members compare equal to their lower-case names."""

    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    BLOCKED = "blocked"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED})


@dataclass(frozen=True, kw_only=True)
class Interrupt:
    """An open question, asked by a node through LangGraph's `interrupt()`, or by a guarded effect."""

    id: str
    value: Any
    node: str
    response_schema: dict[str, Any] | None = None
    is_approval: bool = False


@dataclass(frozen=True, kw_only=True)
class Status:
    """A thread, as the database has it now."""

    id: str
    graph: str
    state: State
    reason: str | None
    """Why the thread is in this state, in one line."""
    interrupts: list[Interrupt]
    result: Any
    """The output as JSON data, once completed. `Thread.result()` gives it with its Python types."""
    error: str | None
    """The failing node and its traceback."""
    created_at: datetime
    updated_at: datetime


@dataclass(frozen=True, kw_only=True)
class Effect:
    """An entry of the effect ledger. Arguments and receipts are JSON data."""

    id: str
    key: str
    name: str
    node: str
    state: str
    """proposed, sending, unknown, conflict, done or not_done."""
    arguments: Any
    fingerprint: str
    attempts: int
    receipt: Any
    grant: str | None
    """The id of the approval that the latest send relied on."""
    note: str | None
    duplicates: list[Any]
    """Receipts that arrived after the effect had been sent again. Each is something done twice."""


@dataclass(frozen=True, kw_only=True)
class AuditEntry:
    at: datetime
    event: str
    """started, accepted, repeated, refused, granted, rejected, voided or sent."""
    by: str | None
    subject: str
    """The id of the question or approval."""
    detail: str
