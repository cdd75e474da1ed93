"""What is stored about an AG-UI run, and what is read to plan the next."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class AguiRun:
    """One AG-UI request, as a stretch of the event log. Stored as JSON: add only fields with defaults."""

    asks: str
    """A digest of what the request asked for."""
    origin: int = 0
    """The event at which the last step closed. What has been streamed since is not yet in the state."""
    after: int = 0
    """The last event before the run."""
    input: Any = None
    """What it sends to the thread, until that is done."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """Those that the client has and the state has not."""
    is_out_of_order: bool = False
    warnings: list[str] = field(default_factory=list)
    turn: int | None = None
    ends_from: int | None = None
    """It ends once the thread is suspended or ended, from this event on. None until its request is done."""


@dataclass(frozen=True)
class LogEnd:
    """The end of a thread's event log, read at one moment."""

    head: int
    last_step_closed: int
    state: dict[str, Any]
    last_sent: AguiRun | None
    """The latest AG-UI run that gave the thread an input."""
