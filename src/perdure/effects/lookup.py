"""An intent with no receipt: finding out what happened, before anything is sent again."""

from perdure.core.callbacks import call_back
from perdure.core.codec.digest import digest
from perdure.core.errors import BadValue, NotDone
from perdure.core.interrupts import InterruptKind
from perdure.core.task_exits import AwaitAnswer, Backoff
from perdure.core.text import brief
from perdure.core.types.declaration import Absent, Declaration, Done, Pending, Unknown
from perdure.storage.tables import ledger
from perdure.storage.tables.ledger import EffectRecord, Receipt
from perdure.tasks.context import Attempt

LOOKUP_SECONDS = 60


def look_up(attempt: Attempt, declared: Declaration, entry: EffectRecord) -> Done | None:
    """None means that it is safe to send again. Raises a `Halt` while neither is known."""
    assert entry.doubted_at is not None
    # Measured before the lookup: only one that begins after the settle window can prove absence.
    waited = attempt.clock() - entry.doubted_at
    if declared.idempotent:
        if entry.errors >= attempt.max_attempts:
            raise _block(entry, f"It raised on each of {entry.errors} sends.")
        if entry.errors and (early := _backoff(entry.errors) - waited) > 0:
            raise Backoff(early, f"{entry.name} raised {entry.note}. Sending it again with the same key")
        return None
    if declared.lookup is None:
        raise _block(entry, "It has no lookup and is not idempotent.")

    try:
        found = call_back(declared.lookup, entry.key, attempt.authority.loop, LOOKUP_SECONDS)
    except Exception as error:
        errors = entry.lookup_errors + 1
        attempt.write(lambda session: ledger.count_lookup_errors(session, entry, errors))
        if errors >= attempt.max_attempts:
            raise _block(
                entry, f"Its lookup failed {errors} times, last with {brief(repr(error))}."
            ) from None
        raise Backoff(
            _backoff(errors), f"The lookup of {entry.name} raised {brief(repr(error))}. Asking again"
        ) from None
    if entry.lookup_errors:
        attempt.write(lambda session: ledger.count_lookup_errors(session, entry, 0))

    match found:
        case Done():
            try:
                receipt = Receipt(found.receipt)
            except BadValue as error:
                raise _block(
                    entry, f"Its lookup found it, but the receipt cannot be saved: {error}."
                ) from None
            attempt.write(
                lambda session: ledger.mark_done(session, entry.id, receipt, "Found by its lookup.")
            )
            return found
        case Pending() if waited < declared.deadline:
            seconds = min(max(waited / 4, 1), 60, declared.deadline - waited)
            raise Backoff(seconds, f"{entry.name} is pending at the service. Asking again")
        case Pending():
            raise _block(entry, f"It was still pending after {declared.deadline:g} s.")
        case Absent() if waited < declared.settle:
            raise Backoff(declared.settle - waited, f"{entry.name} is not at the service yet. Looking again")
        case Absent() if entry.errors >= attempt.max_attempts:
            note = f"{entry.name} raised on each of {entry.errors} sends, last with {entry.note}"
            attempt.write(lambda session: ledger.mark_not_done(session, entry.id, entry.sends, note))
            raise NotDone(note)
        case Absent():
            return None
        case Unknown():
            raise _block(entry, f"Its lookup cannot tell. {found.reason or ''}".strip())
    raise _block(
        entry, f"Its lookup returned {brief(repr(found), 80)}, not Done, Pending, Absent or Unknown."
    )


def _backoff(errors: int) -> float:
    return min(2.0 ** min(errors - 1, 6), 60)


def _block(entry: EffectRecord, why: str) -> AwaitAnswer:
    told = f"Whether {entry.name} happened is not known. {(entry.note or '').rstrip('.')}. {why}"
    asked = {
        "effect": entry.id,
        "problem": "unknown",
        "why": told,
        "key": entry.key,
        "arguments": entry.arguments,
    }
    return AwaitAnswer(InterruptKind.EFFECT.prefix + digest(entry.id, entry.sends), asked)
