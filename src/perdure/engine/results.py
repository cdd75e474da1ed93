"""What a visit writes at its end, once LangGraph's own writes are committed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec

from perdure.core.messages import Agenda
from perdure.core.types.rules import EVERY_QUESTION
from perdure.effects.approval import RejectedCall
from perdure.engine.faults import causes
from perdure.storage.database import Session
from perdure.storage.tables import decisions, interrupts, ledger, notices
from perdure.storage.tables.interrupts import NewInterrupt
from perdure.tasks.context import Attempt
from perdure.threads import timers

P = ParamSpec("P")


@dataclass
class Changes:
    attempt: Attempt
    notify: bool
    """Whether a hook or a webhook is there to be told of new questions."""
    pending: list[Callable[[Session], object]] = field(default_factory=list)

    def add(
        self, change: Callable[Concatenate[Session, str, P], object], *args: P.args, **kw: P.kwargs
    ) -> None:
        self.pending.append(lambda session: change(session, self.attempt.thread.id, *args, **kw))

    def ask(
        self, checkpoint: str, task: str, position: int, asks: Sequence[NewInterrupt], version: str
    ) -> None:
        def change(session: Session, thread_id: str) -> None:
            new = interrupts.replace_open(session, thread_id, checkpoint, task, position, asks, version)
            fallback = self.attempt.rules.timers.get(EVERY_QUESTION)
            timers.publish(session, thread_id, new, fallback, self.attempt.clock(), self.notify)

        self.add(change)

    def release(self, error: BaseException) -> None:
        """A task did not go on from this error, so its next run may send, or ask, anew."""
        for cause in causes(error):
            if isinstance(cause, RejectedCall):
                self.add(decisions.void, cause.decision_id, "It was rejected, and the thread was retried.")
            elif effect_id := getattr(cause, "effect_id", None):
                self.add(lambda session, _, id: ledger.mark_survived(session, [id], False), effect_id)

    def commit(self, session: Session) -> Agenda:
        for change in self.pending:
            change(session)
        return notices.agenda(session, self.attempt.thread.id)
