"""A thread's effects, usage and audit trail, put together from their rows."""

import json
from datetime import UTC, datetime

from perdure.core.codec.decoding import decode
from perdure.core.durations import on_the_clock
from perdure.core.messages import BUDGET_PREFIX, WAIT_PREFIX
from perdure.core.text import brief, readable
from perdure.core.types.limits import KINDS
from perdure.core.types.status import ENDED, AuditEntry, Effect, Usage
from perdure.storage.database import Row, Session
from perdure.storage.tables import budgets, interrupts, ledger
from perdure.storage.tables.threads import ThreadRecord


def read_effects(session: Session, thread: ThreadRecord) -> list[Effect]:
    open_now = [] if thread.state in ENDED else interrupts.unanswered(session, thread.id)
    blocks = {each["effect"]: each for each in (json.loads(q.value_json) for q in open_now if q.is_block)}
    rows = session.rows(
        "SELECT e.* FROM perdure_effect_uses u JOIN perdure_effects e ON e.id = u.effect_id "
        "WHERE u.thread_id = ? ORDER BY e.created_at",
        [thread.id],
    )
    return [_effect(session, row, blocks.get(row["id"])) for row in rows]


def _effect(session: Session, row: Row, block: dict[str, str] | None) -> Effect:
    sends = session.rows(
        "SELECT grant_id, receipt_json FROM perdure_sends WHERE effect_id = ? ORDER BY number", [row["id"]]
    )
    state = "compensated" if row["compensated_at"] else row["state"]
    if state == "sent":
        state = "sending" if ledger.is_in_flight(session, row["id"]) else "unknown"
    receipt = row["receipt_json"] or (sends[-1]["receipt_json"] if sends else None)
    overtaken = [] if row["idempotent"] else [send["receipt_json"] for send in sends[:-1]]
    return Effect(
        id=row["id"],
        key=row["key"],
        has_business_key=row["ordinal"] is None,
        name=row["name"],
        node=row["node"],
        state=block["problem"] if block else state,
        arguments=json.loads(row["arguments_json"]),
        fingerprint=row["fingerprint"],
        attempts=row["sends"],
        receipt=json.loads(receipt or "null"),
        grant=sends[-1]["grant_id"] if sends else None,
        note=block["why"] if block else row["note"],
        duplicates=[json.loads(each) for each in overtaken if each],
    )


def read_usage(session: Session, thread: ThreadRecord) -> list[Usage]:
    unused = budgets.Account(dict.fromkeys(KINDS, 0.0), {}, 0)
    return [
        Usage(
            agent=agent or None,
            kind=kind,
            spent=round(account.spent[kind], 9),
            limit=account.limits.get(kind),
        )
        for agent, account in ({budgets.WHOLE: unused} | budgets.accounts(session, thread.id)).items()
        for kind in KINDS
    ]


def read_audit(session: Session, thread: ThreadRecord) -> list[AuditEntry]:
    trail: list[AuditEntry] = []

    def add(at: float, event: str, by: str | None, subject: str, detail: str) -> None:
        trail.append(
            AuditEntry(at=datetime.fromtimestamp(at, UTC), event=event, by=by, subject=subject, detail=detail)
        )

    for row in session.rows("SELECT * FROM perdure_journal WHERE thread_id = ?", [thread.id]):
        add(row["at"], row["event"], row["actor"], row["subject"], row["detail"])
    for row in session.rows(
        "SELECT id, kind, sender, verdict, reason, sent_at FROM perdure_orders "
        "WHERE thread_id = ? AND verdict IN ('accepted', 'refused')",
        [thread.id],
    ):
        if row["verdict"] == "accepted":
            add(row["sent_at"], row["kind"], row["sender"], row["id"], row["reason"])
        else:
            add(row["sent_at"], "refused", row["sender"], row["id"], f"{row['kind']}. {row['reason']}")
    for row in session.rows(
        "SELECT question_id, value_json, sender, roles_json, verdict, reason, sent_at FROM perdure_answers "
        "WHERE thread_id = ? AND verdict IS NOT NULL",
        [thread.id],
    ):
        if row["verdict"] == "accepted" and row["question_id"].startswith((WAIT_PREFIX, BUDGET_PREFIX)):
            continue  # the order that lifted it is listed
        roles = ", ".join(json.loads(row["roles_json"]))
        said = brief(readable(json.loads(row["value_json"]))) + (f" as {brief(roles)}" if roles else "")
        add(
            row["sent_at"],
            row["verdict"],
            row["sender"],
            row["question_id"],
            f"{said}. {row['reason'] or ''}".strip(),
        )
    for row in session.rows("SELECT * FROM perdure_decisions WHERE thread_id = ?", [thread.id]):
        names = ", ".join(name for name, _ in json.loads(row["deciders_json"]))
        if row["approved"]:
            edits = f" with {brief(readable(edits))}" if (edits := decode(row["edits"])) else ""
            until = on_the_clock(row["expires_at"])
            add(row["decided_at"], "granted", names, row["id"], f"{row['action']}{edits}, until {until}.")
        else:
            add(
                row["decided_at"],
                "rejected",
                names,
                row["id"],
                f"{row['action']}. {row['reason'] or ''}".strip(),
            )
        if row["voided_at"]:
            add(row["voided_at"], "voided", None, row["id"], row["void_reason"])
    for row in session.rows(
        "SELECT s.grant_id, s.sent_at, e.name, e.key FROM perdure_effect_uses u "
        "JOIN perdure_effects e ON e.id = u.effect_id "
        "JOIN perdure_sends s ON s.effect_id = e.id AND s.thread_id = u.thread_id "
        "WHERE u.thread_id = ? AND s.grant_id IS NOT NULL",
        [thread.id],
    ):
        add(row["sent_at"], "sent", None, row["grant_id"], f"{row['name']}, with the key {row['key']}.")
    return sorted(trail, key=lambda entry: entry.at)
