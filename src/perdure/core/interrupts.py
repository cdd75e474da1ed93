"""The kinds of interrupt. An interrupt is anything that a thread awaits by id."""

from enum import StrEnum


class InterruptKind(StrEnum):
    """What an interrupt waits for. Its id starts with the value and a colon, except for a question's."""

    QUESTION = "question"
    """A node called LangGraph's `interrupt()`. The id is LangGraph's own."""
    BREAKPOINT = "pause"
    """A static breakpoint. It takes no value, and the rest of its id is its checkpoint's."""
    APPROVAL = "approval"
    """A guarded effect needs a grant."""
    EFFECT = "effect"
    """A person must say what became of an effect."""
    BUDGET = "budget"
    """A budget is spent. Raising it is the answer."""
    WAIT = "wait"
    """A sleep, or a wait for a callback."""

    @classmethod
    def of(cls, interrupt_id: str) -> "InterruptKind":
        return next((kind for kind in cls if interrupt_id.startswith(kind.prefix)), cls.QUESTION)

    @property
    def prefix(self) -> str:
        return f"{self}:"

    @property
    def is_listed(self) -> bool:
        """Whether `Status.interrupts` shows it."""
        return self in (InterruptKind.QUESTION, InterruptKind.APPROVAL)

    @property
    def blocks(self) -> bool:
        """Whether a thread that awaits it counts as blocked."""
        return self in (InterruptKind.EFFECT, InterruptKind.BUDGET)
