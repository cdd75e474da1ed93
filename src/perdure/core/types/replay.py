"""What `history` and `replay` give back."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Change:
    """One difference between two states, as JSON data."""

    path: str
    kind: str
    """added, removed or changed; or written, for a write to a DeltaChannel."""
    before: Any = None
    after: Any = None


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """One checkpoint in `Thread.history()`."""

    id: str
    namespace: str
    """Empty for the top graph."""
    step: int
    created_at: datetime | None
    ran: list[str]
    """The nodes whose writes made it."""
    next: list[str]
    changes: list[Change]
    edited: list[str]
    """Fields that a person or a migration set here."""


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """A step at which a replay did not give what was recorded."""

    step: int
    namespace: str
    checkpoint: str
    found_by: str
    """temporal or langgraph for one replay, or both if the two records contradict each other."""
    problem: str
    diff: list[Change] = field(default_factory=list)
    """From what was recorded to what the replay made."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """The making of one checkpoint, as each record has it."""

    step: int
    namespace: str
    checkpoint: str | None
    """None for a step that is not over."""
    agree: bool
    events: list[dict[str, Any]]
    """Temporal's activities, signals and timers."""
    tasks: list[dict[str, Any]]
    changes: list[Change]
    answers: list[dict[str, Any]]
    effects: list[dict[str, Any]]
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """What one of the two replays ran again, what it reused, and what that cost."""

    ran_again: str
    reused: str
    bytes_read: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Replay:
    """The verdict of `Thread.replay()`: Temporal's replay and LangGraph's, compared step by step."""

    thread: str
    graph: str
    agree: bool
    executed: bool
    divergence: Divergence | None
    """The first."""
    temporal: Mechanism | None
    """None if its history has aged out."""
    langgraph: Mechanism
    notes: list[str]
    steps: list[Step]
