"""Run unmodified LangGraph graphs durably on Temporal.

The names below and `perdure.testing` are the public Python API. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure._approval import Approval, Authorization
from perdure._errors import BadValue, NotDone, PerdureError, Refused, Rejected, ThreadFailed, Unavailable
from perdure._status import AuditEntry, Effect, Interrupt, State, Status

if TYPE_CHECKING:
    from perdure._embedded import embedded
    from perdure.client import Client, Thread
    from perdure.effects.declaration import Absent, Done, Pending, Unknown
    from perdure.effects.decorator import effect, idempotency_key

__all__ = [
    "Absent",
    "Approval",
    "AuditEntry",
    "Authorization",
    "BadValue",
    "Client",
    "Done",
    "Effect",
    "Interrupt",
    "NotDone",
    "Pending",
    "PerdureError",
    "Refused",
    "Rejected",
    "State",
    "Status",
    "Thread",
    "ThreadFailed",
    "Unavailable",
    "Unknown",
    "effect",
    "embedded",
    "idempotency_key",
]

# Loaded on first use: Temporal's SDK and LangGraph take about a second to import.
_HOMES = {
    "embedded": "perdure._embedded",
    **dict.fromkeys(["Client", "Thread"], "perdure.client"),
    **dict.fromkeys(["Absent", "Done", "Pending", "Unknown"], "perdure.effects.declaration"),
    **dict.fromkeys(["effect", "idempotency_key"], "perdure.effects.decorator"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
