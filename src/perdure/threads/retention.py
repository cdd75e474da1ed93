"""Removing finished threads, their old checkpoints, and business keys that have had their time."""

import json
import time
from dataclasses import dataclass

from perdure.core.types.status import ENDED
from perdure.storage.artifacts import ArtifactStore, owner_for
from perdure.storage.database import Session
from perdure.storage.tables import facts, ledger
from perdure.storage.tables.ledger import Phase
from perdure.storage.tables.threads import ThreadRecord

KEY_SECONDS = 365 * 86400
_UNUSED = "NOT EXISTS (SELECT 1 FROM perdure_effect_uses u WHERE u.effect_id = perdure_effects.id)"
_OLD_KEYS = (
    f"FROM perdure_effects WHERE ordinal IS NULL AND state <> 'sent' AND created_at < ? AND {_UNUSED} "
    "AND NOT EXISTS (SELECT 1 FROM perdure_sends s WHERE s.effect_id = perdure_effects.id AND s.sent_at >= ?)"
)


@dataclass(frozen=True)
class Policy:
    threads: float
    keys: float


def policy(session: Session, task_queue: str) -> Policy | None:
    stored = facts.get(session, f"retention {task_queue}")
    return Policy(**stored) if stored else None


def set_policy(session: Session, task_queue: str, wanted: Policy | None) -> None:
    facts.put(session, f"retention {task_queue}", wanted and vars(wanted))


def finished_before(session: Session, task_queue: str, moment: float) -> list[str]:
    sql = (
        "SELECT id FROM perdure_threads WHERE state IN ('completed', 'failed', 'cancelled') "
        "AND task_queue = ? AND updated_at < ? ORDER BY updated_at"
    )
    return [row["id"] for row in session.rows(sql, [task_queue, moment])]


def still_needed(session: Session, thread: ThreadRecord) -> str | None:
    """Why the thread must stay."""
    if thread.state not in ENDED:
        return f"It is {thread.state}. Cancel it first."
    if unknown := ledger.sent_by(session, thread.id, Phase.SENT):
        return f"Whether {unknown[0].name} happened is not known. Settle that with `perdure resolve` first."
    return None


def delete(session: Session, thread_id: str, shelf: ArtifactStore) -> None:
    """The caller holds the thread's row lock. Business keys stay."""
    session.execute(
        "DELETE FROM perdure_effects WHERE ordinal IS NOT NULL "
        "AND id IN (SELECT effect_id FROM perdure_effect_uses WHERE thread_id = ?)",
        [thread_id],
    )
    session.execute("DELETE FROM perdure_threads WHERE id = ?", [thread_id])
    session.announce(thread_id, of_status=True)
    for table in ("checkpoints", session.writes_table, "checkpoint_blobs"):
        if session.has_table(table):
            session.execute(f"DELETE FROM {table} WHERE thread_id = ?", [thread_id])
    shelf.clear(owner_for(thread_id))


def old_keys(session: Session, age: float, *, remove: bool) -> int:
    before = [time.time() - age] * 2
    if remove:
        return session.execute(f"DELETE {_OLD_KEYS}", before)
    return int(session.rows(f"SELECT count(*) AS n {_OLD_KEYS}", before)[0]["n"])


def trim(session: Session, thread_id: str, *, remove: bool) -> int:
    """Drop the checkpoints that the thread's latest state does not need. Returns how many.

    A DeltaChannel's value is its last snapshot and the writes since, so that stretch is kept. Of a thread
    that can be retried, so is all that its unfinished step made.
    """
    if not session.has_table("checkpoints"):
        return 0
    lines: dict[str, list[tuple[str, dict[str, list[int]]]]] = {}
    sql = (
        "SELECT checkpoint_ns, checkpoint_id, metadata FROM checkpoints "
        "WHERE thread_id = ? ORDER BY checkpoint_id DESC"
    )
    for row in session.rows(sql, [thread_id]):
        metadata = row["metadata"] if isinstance(row["metadata"], dict) else json.loads(row["metadata"])
        counters = metadata.get("counters_since_delta_snapshot") or {}
        lines.setdefault(row["checkpoint_ns"], []).append((row["checkpoint_id"], counters))
    top, dropped = lines.get("", [("", {})])[0][0], 0
    for namespace, line in lines.items():
        is_spent = ":" in namespace and line[0][0] < top  # the subgraph of one finished task
        keep = 0 if is_spent else 1 + max((steps for _, steps in line[0][1].values()), default=0)
        dropped += len(line[keep:])
        if remove and line[keep:]:
            for table in ("checkpoints", session.writes_table):
                where = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id <= ?"
                session.execute(f"DELETE FROM {table} {where}", [thread_id, namespace, line[keep][0]])
    if remove and dropped:
        session.execute("UPDATE perdure_threads SET replay_floor = ? WHERE id = ?", [top, thread_id])
        drop_unused_blobs(session, thread_id)
    return dropped


def drop_unused_blobs(session: Session, thread_id: str) -> None:
    """The PostgreSQL saver keeps channels' values apart from the checkpoints that share them."""
    if session.has_table("checkpoint_blobs"):
        session.execute(
            "DELETE FROM checkpoint_blobs b WHERE thread_id = ? AND NOT EXISTS (SELECT 1 FROM checkpoints c "
            "WHERE c.thread_id = b.thread_id AND c.checkpoint_ns = b.checkpoint_ns "
            "AND c.checkpoint -> 'channel_versions' ->> b.channel = b.version)",
            [thread_id],
        )
