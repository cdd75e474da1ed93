"""What a user declares about an effect, and what its lookup can say."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perdure.core.errors import Refused
from perdure.core.types.approval import Approval
from perdure.core.validation import checked_name

SETTLE_SECONDS = 30
DEADLINE_SECONDS = 3600


@dataclass(frozen=True)
class Done:
    """The service did it. `receipt` is what the effect would have returned."""

    receipt: Any = None


@dataclass(frozen=True)
class Pending:
    """The service has the request and is still working on it."""


@dataclass(frozen=True)
class Absent:
    """The service has no trace of it."""


@dataclass(frozen=True)
class Unknown:
    """The service cannot tell, so a person must."""

    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Declaration:
    name: str
    key: str | Callable[..., str] | None = None
    idempotent: bool = False
    lookup: Callable[[str], Any] | None = None
    settle: float = SETTLE_SECONDS
    deadline: float = DEADLINE_SECONDS
    approval: Approval | None = None
    preview: str | Callable[..., str] | None = None
    compensate: Callable[..., Any] | None = None
    origin: str | None = None
    """Its function, as MODULE:NAME."""

    def __post_init__(self) -> None:
        checked_name("effect's name", self.name)
        if not (0 <= self.settle < float("inf") and 0 < self.deadline < float("inf")):
            raise Refused(
                f"The settle and deadline of effect {self.name!r} must be seconds, and not negative."
            )
        if self.lookup is not None and not callable(self.lookup):
            raise Refused(f"The lookup of effect {self.name!r} must be a function that takes the key.")
        if self.compensate is not None and not _takes_an_argument(self.compensate):
            raise Refused(
                f"The compensation of effect {self.name!r} must be a function that takes the receipt."
            )

    def business_key(self, arguments: dict[str, Any]) -> str | None:
        if self.key is None:
            return None
        key = self._fill("key", self.key, arguments)
        return checked_name(f"key of effect {self.name!r}", str(key) if type(key) is int else key)

    def describe(self, arguments: dict[str, Any]) -> str | None:
        return None if self.preview is None else str(self._fill("preview", self.preview, arguments))

    def _fill(self, what: str, template: str | Callable[..., str], arguments: dict[str, Any]) -> Any:
        try:
            return template.format(**arguments) if isinstance(template, str) else template(**arguments)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refused(
                f"The {what} of effect {self.name!r} cannot be made from its arguments "
                f"({', '.join(arguments)}): {error!r}."
            ) from None


def _takes_an_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind_partial(None)
    except (TypeError, ValueError):
        return False
    return True
