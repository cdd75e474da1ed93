"""What a visit writes at its end, once LangGraph's own writes are committed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec

from perdure._messages import Agenda
from perdure.effects.guarding import RejectedCall
from perdure.effects.rules import EVERY_QUESTION
from perdure.effects.scope import Attempt
from perdure.graphs.faults import causes
from perdure.storage import decisions, ledger, notices, questions, ringing
from perdure.storage.database import Session
from perdure.storage.questions import Ask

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

    def ask(self, checkpoint: str, task: str, position: int, asks: Sequence[Ask], version: str) -> None:
        def change(session: Session, thread_id: str) -> None:
            new = questions.ask(session, thread_id, checkpoint, task, position, asks, version)
            fallback = self.attempt.rules.timers.get(EVERY_QUESTION)
            ringing.announce(session, thread_id, new, fallback, self.attempt.clock(), self.notify)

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
