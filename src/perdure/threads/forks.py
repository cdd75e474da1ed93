"""Starting a thread from another's checkpoint, and handing it the other's receipts."""

import time
import uuid
from collections.abc import Collection, Sequence

from perdure.core.codec.digest import digest
from perdure.core.types.limits import Budget
from perdure.storage.database import Private, Session
from perdure.storage.langgraph.records import TURN, StoredCheckpoint
from perdure.storage.tables import budgets, journal, ledger, threads
from perdure.storage.tables.ledger import EffectRecord
from perdure.storage.tables.threads import ThreadRecord
from perdure.threads import retention

_POOL = "inherited by "


def kept(
    checkpoints: Sequence[StoredCheckpoint], at: StoredCheckpoint
) -> tuple[list[StoredCheckpoint], list[StoredCheckpoint]]:
    """The checkpoints that a fork has, and those of them whose steps were over by then."""
    earlier = [each for each in checkpoints if each.id <= at.id]
    parents = {each.parent for each in earlier}
    return earlier, [each for each in earlier if each.id in parents]


def ahead(session: Session, thread_id: str, past_tasks: Collection[str]) -> set[str]:
    """The ids of the thread's effects that no task in `past_tasks` called."""
    sql = "SELECT effect_id, tasks FROM perdure_effect_uses WHERE thread_id = ? AND tasks <> ''"
    return {
        row["effect_id"]
        for row in session.rows(sql, [thread_id])
        if not any(task in past_tasks for task in row["tasks"].split())
    }


def copy(
    session: Session,
    source: ThreadRecord,
    fork: ThreadRecord,
    checkpoints: Sequence[StoredCheckpoint],
    at: StoredCheckpoint,
) -> None:
    """No question, answer or grant is copied."""
    earlier, over = kept(checkpoints, at)
    _copy_rows(session, "checkpoints", source.id, fork.id, "checkpoint_id <= ?", at.id)
    _copy_rows(session, session.writes_table, source.id, fork.id, "checkpoint_id <= ?", at.id)
    for open_step in {each.id for each in earlier} - {each.id for each in over}:
        session.execute(
            f"DELETE FROM {session.writes_table} WHERE thread_id = ? AND checkpoint_id = ?",
            [fork.id, open_step],
        )
    if session.has_table("checkpoint_blobs"):
        _copy_rows(session, "checkpoint_blobs", source.id, fork.id, "channel <> ?", "")
        retention.drop_unused_blobs(session, fork.id)
    top = next(each for each in reversed(earlier) if not each.namespace)
    row = session.rows("SELECT renames_json, timers FROM perdure_threads WHERE id = ?", [source.id])[0]
    threads.change(
        session,
        fork.execution,
        turn=top.metadata.get(TURN, 1),
        source_json=source.source,
        renames_json=row["renames_json"],
        timers=Private(row["timers"]),
        fork_salt=uuid.uuid4().hex,
        forked_at=at.id,
        replay_floor=source.replay_floor,
    )
    for agent, account in budgets.accounts(session, source.id).items():
        budgets.set_limits(session, fork.id, agent, Budget(**account.limits))  # type: ignore[arg-type]
    journal.note(
        session, fork.id, "forked", source.id, f"From thread {source.id} at {at.id}.", by=fork.requester
    )


def copy_receipts(session: Session, source_id: str, fork_id: str, effect_ids: Sequence[str]) -> None:
    """Copy these entries for the fork's calls to take. It did not send them, so it never compensates them."""
    for effect_id in effect_ids:
        row = session.rows("SELECT * FROM perdure_effects WHERE id = ?", [effect_id])[0]
        id = digest(fork_id, effect_id)
        row |= {"id": id, "place": _POOL + fork_id, "sends": 0, "tool_call": None, "created_at": time.time()}
        row["note"] = f"Done by thread {source_id}, whose receipt this fork reuses."
        private = ("arguments", "arguments_json", "note", "receipt", "receipt_json")
        session.put("perdure_effects", **row | {name: Private(row[name]) for name in private})
        ledger.use(session, fork_id, id, "")


def take_copied_receipt(
    session: Session,
    thread_id: str,
    name: str,
    fingerprint: str,
    place: str,
    ordinal: int,
    node: str,
    tasks: str,
) -> list[EffectRecord]:
    """Move to `place` the entry with these arguments, or else one from the same node, which will conflict."""
    sql = (
        "SELECT id FROM perdure_effects WHERE name = ? AND (place = ? AND ordinal = ? "
        "OR place = ? AND (fingerprint = ? OR node = ?)) ORDER BY place <> ?, fingerprint <> ?, created_at"
    )
    row = session.row(sql, [name, place, ordinal, _POOL + thread_id, fingerprint, node, place, fingerprint])
    if row is None:
        return []
    session.execute(
        "UPDATE perdure_effects SET place = ?, ordinal = ? WHERE id = ?", [place, ordinal, row["id"]]
    )
    session.execute("UPDATE perdure_effect_uses SET tasks = ? WHERE effect_id = ?", [tasks, row["id"]])
    return [entry for entry in [ledger.find(session, row["id"])] if entry]


def _copy_rows(session: Session, table: str, source_id: str, fork_id: str, where: str, value: str) -> None:
    if sample := session.row(f"SELECT * FROM {table} WHERE thread_id = ? LIMIT 1", [source_id]):
        columns = ", ".join(name for name in sample if name != "thread_id")
        session.execute(
            f"INSERT INTO {table} (thread_id, {columns}) "
            f"SELECT ?, {columns} FROM {table} WHERE thread_id = ? AND {where}",
            [fork_id, source_id, value],
        )
