"""As a thread stops: finding out what became of the effects that it had under way. Nothing is sent."""

import dataclasses
from collections import Counter
from contextlib import suppress

from perdure.core.errors import NotDone
from perdure.core.task_exits import AwaitAnswer, Backoff
from perdure.effects import registry
from perdure.effects.lookup import look_up
from perdure.storage.database import Session
from perdure.storage.tables import ledger
from perdure.storage.tables.ledger import EffectRecord, Phase
from perdure.tasks.context import Attempt


def settle(attempt: Attempt) -> Backoff | None:
    """Blocks. Returns the wait after which to call it again, if a lookup could still tell more."""

    def doubt(session: Session) -> list[EffectRecord]:
        for entry in ledger.sent_by(session, attempt.thread.id, Phase.SENT):
            ledger.adopt_late_receipt(session, entry.id)
            ledger.doubt(session, entry.id, entry.sends, attempt.clock())
        return ledger.sent_by(session, attempt.thread.id, Phase.SENT)

    waits = []
    for entry in attempt.write(doubt):
        try:
            with suppress(AwaitAnswer, NotDone):
                _look_up(attempt, entry)
        except Backoff as wait:
            waits.append(wait)
    return min(waits, key=lambda wait: wait.seconds, default=None)


def committed(session: Session, thread_id: str) -> str:
    """What the thread leaves behind in the world, as a sentence or two."""
    done = [
        each
        for each in ledger.sent_by(session, thread_id, Phase.DONE, compensations=False)
        if not each.compensated_at
    ]
    unknown = ledger.sent_by(session, thread_id, Phase.SENT)
    told = f"Committed, and not undone: {names(done)}." if done else "No effect is known to be committed."
    return f"{told} Unknown: {names(unknown)}." if unknown else told.replace("is known to be", "was")


def names(entries: list[EffectRecord]) -> str:
    counts = Counter(entry.name for entry in reversed(entries))
    return ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in counts.items())


def _look_up(attempt: Attempt, entry: EffectRecord) -> None:
    declared = registry.find(attempt, entry)
    if declared is None or declared.lookup is None:
        return
    # One that is still pending must not hold up the stop for its whole deadline.
    looking = dataclasses.replace(
        declared, idempotent=False, deadline=min(declared.deadline, max(declared.settle, 1))
    )
    if look_up(attempt, looking, entry) is None:
        note = "Its lookup did not find it, and the thread was stopped."
        attempt.write(lambda session: ledger.mark_not_done(session, entry.id, entry.sends, note))
