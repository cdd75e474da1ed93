"""What an effect needs before it may run, and what an authorizer is asked."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.core.errors import Refused


@dataclass(frozen=True, kw_only=True)
class Approval:
    """A guarded effect's policy. With no arguments, any one named person may approve."""

    role: str | None = None
    """Each approver must have this role."""
    not_requester: bool = False
    """The requester may not approve: whoever started the thread, or sent its latest turn."""
    approvers: int = 1
    """How many different people must approve. One rejection is final."""
    among: Sequence[str] = ()
    """If given, only these people may decide."""
    expires: float = 24 * 3600
    """The seconds for which an approval holds."""

    def __post_init__(self) -> None:
        if isinstance(self.among, str):
            raise Refused("An approval's `among` is a list of names, not one name.")
        object.__setattr__(self, "among", tuple(self.among))
        if not 1 <= self.approvers <= (len(set(self.among)) or self.approvers):
            raise Refused(
                "An approval's `approvers` must be at least 1, and no more than the names in `among`."
            )
        if not 0 < self.expires < float("inf"):
            raise Refused("An approval's `expires` must be a positive number of seconds.")


@dataclass(frozen=True, kw_only=True)
class Authorization:
    """What an authorizer is asked: may `by` decide on this action, now?"""

    by: str
    roles: tuple[str, ...]
    """As given with the answer."""
    action: str
    arguments: dict[str, Any]
    """As JSON data, with the approver's edits."""
    thread: str
    graph: str
    requester: str | None


Authorizer = Callable[[Authorization], bool | Awaitable[bool]]
