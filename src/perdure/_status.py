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
    """An open question, asked by a node through LangGraph's `interrupt()`."""

    id: str
    value: Any
    node: str
    response_schema: dict[str, Any] | None = None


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
