"""Callers, their roles, and which threads they may read or change."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from starlette.requests import Request

from perdure.core.errors import Refused
from perdure.core.types.lists import Reader
from perdure.core.types.thread import ThreadRecord
from perdure.core.validation import checked_name

OPERATOR = "operator"
"""May do anything to any thread, except approve what a policy keeps for others."""
APPROVER = "approver"
"""May read any thread, and answer its questions."""
MONITOR = "monitor"
"""May read the metrics."""


@dataclass(frozen=True)
class Caller:
    """An authenticated person or service. The name is what owners, approvals and the audit go by.

    The gateway gives rights to the roles `operator`, `approver` and `monitor`. Policies may name any other.
    """

    name: str
    roles: Sequence[str] = ()

    def __post_init__(self) -> None:
        checked_name("caller's name", self.name)
        if isinstance(self.roles, str):
            raise Refused("A caller's roles are a list of names, not one name.")
        object.__setattr__(self, "roles", tuple(checked_name("role", role) for role in self.roles))


Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]


def is_operator(caller: Caller) -> bool:
    return OPERATOR in caller.roles


def as_reader(caller: Caller) -> Reader | None:
    """Return what limits the caller's view, or None if they see every thread."""
    return None if is_operator(caller) or APPROVER in caller.roles else Reader(caller.name, caller.roles)


def may_read(caller: Caller, thread: ThreadRecord) -> bool:
    return as_reader(caller) is None or thread.info.owner == caller.name


def may_change(caller: Caller, thread: ThreadRecord) -> bool:
    return is_operator(caller) or thread.info.owner == caller.name
