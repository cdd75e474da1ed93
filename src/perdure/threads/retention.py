"""What retention may remove: ended threads, their old checkpoints, and business keys past their time."""

from dataclasses import dataclass

from perdure.core.errors import Refused
from perdure.core.types.status import ENDED
from perdure.storage.artifacts import ArtifactStore, owner_for
from perdure.storage.database import Session
from perdure.storage.langgraph import rows
from perdure.storage.tables import facts, ledger, threads

KEY_SECONDS = 365 * 86400


@dataclass(frozen=True)
class Policy:
    """For how many seconds ended threads, and business keys, are kept. Stored by field."""

    threads: float
    keys: float


def policy(session: Session, task_queue: str) -> Policy | None:
    stored = facts.get(session, f"retention {task_queue}")
    return Policy(**stored) if stored else None


def set_policy(session: Session, task_queue: str, wanted: Policy | None) -> None:
    facts.put(session, f"retention {task_queue}", wanted and vars(wanted))


def require_removable(session: Session, thread_id: str, before: float) -> None:
    """Lock the thread, and raise `Refused` unless it ended before that time with no effect in doubt."""
    thread, must_stay = threads.get(session, thread_id, lock=True), f"Thread {thread_id!r} must stay."
    if thread.state not in ENDED:
        raise Refused(f"{must_stay} It is {thread.state}. Cancel it first.")
    if unknown := ledger.sent_by(session, thread_id, ledger.Phase.SENT):
        fix = "Settle that with `perdure resolve` first."
        raise Refused(f"{must_stay} Whether {unknown[0].name} happened is not known. {fix}")
    if thread.updated_at >= before:
        raise Refused(f"Thread {thread_id!r} has just been used again.")


def delete(session: Session, thread_id: str, before: float, artifacts: ArtifactStore) -> None:
    """Delete the thread, if it is still there, with its checkpoints and artifacts. Business keys stay."""
    if threads.find(session, thread_id, lock=True):
        require_removable(session, thread_id, before)
        ledger.delete_positional(session, thread_id)
        threads.delete(session, thread_id)
        rows.delete(session, thread_id)
        artifacts.clear(owner_for(thread_id))


def trim(session: Session, thread_id: str, before: float, *, remove: bool) -> int:
    """Drop the checkpoints that the thread's latest state does not need, and return how many."""
    require_removable(session, thread_id, before)
    dropped, latest = rows.trim(session, thread_id, remove=remove)
    if remove and dropped:
        threads.set_replay_floor(session, thread_id, latest)
    return dropped
