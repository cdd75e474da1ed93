"""Run unmodified LangGraph graphs durably on Temporal.

The names below and `perdure.testing` are the public Python API. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure._errors import BadValue, PerdureError, Refused, ThreadFailed, Unavailable
from perdure._status import Interrupt, State, Status

if TYPE_CHECKING:
    from perdure._embedded import embedded
    from perdure.client import Client, Thread

__all__ = [
    "BadValue",
    "Client",
    "Interrupt",
    "PerdureError",
    "Refused",
    "State",
    "Status",
    "Thread",
    "ThreadFailed",
    "Unavailable",
    "embedded",
]

# Loaded on first use: Temporal's SDK and LangGraph take about a second to import.
_HOMES = {"Client": "perdure.client", "Thread": "perdure.client", "embedded": "perdure._embedded"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
