"""All that a replay reads of a thread, and the export file that holds it.

The file is gzipped. Its first line is `{"format", "version", "sha256"}`, and the rest a `Record` as JSON.
"""

import gzip
import hashlib
import json
import os
import tempfile
import zlib
from pathlib import Path

from pydantic import ValidationError

from perdure.core.codec.digest import digest
from perdure.core.errors import Refused
from perdure.core.text import brief
from perdure.core.types import graph_version
from perdure.core.types.graph_version import GraphVersion
from perdure.core.types.status import State
from perdure.storage.database import Session
from perdure.storage.langgraph import records
from perdure.storage.langgraph.records import Stored, StoredCheckpoint
from perdure.storage.tables import requests as request_table
from perdure.storage.tables import threads

FORMAT, VERSION = "perdure-export", 1
MAX_BYTES = 2**31
"""Unpacked."""


class Asked(Stored):
    id: str
    checkpoint: str
    task: str
    node: str
    value_json: str
    withdrawn: bool
    answer: bytes | None
    by: str | None


class Called(Stored):
    """A ledger entry."""

    id: str
    key: str
    name: str
    place: str
    is_positional: bool
    is_from_file: bool
    """A node or a tool that perdure.toml protects."""
    tasks: list[str]
    fingerprint: str
    state: str
    attempts: int
    arguments_json: str
    receipt: bytes | None
    note: str | None
    rejected_by: tuple[str, str | None] | None = None
    """Who, and why."""


class Record(Stored):
    thread: str
    graph: str
    state: State
    turn: int
    options: bytes
    result: bytes | None
    renames: list[dict[str, str]]
    fork_salt: str | None
    forked_at: str | None
    floor: str | None
    outline: GraphVersion | None
    checkpoints: list[StoredCheckpoint]
    questions: list[Asked]
    effects: list[Called]
    callbacks: dict[str, tuple[bytes, str | None]]
    sent: dict[str, str]
    """What each answer and order said, by the id that its signal carries."""
    histories: tuple[bytes, ...] = ()
    """Temporal's `History` for each run, oldest first."""
    runs_missing: int = 0


def read_record(session: Session, thread_id: str) -> Record:
    """Without Temporal's part."""
    thread, named = threads.get(session, thread_id), [thread_id]
    result = session.row("SELECT value FROM perdure_values WHERE thread_id = ? AND name = 'result'", named)
    checkpoints, given = (
        records.read(session, thread_id),
        request_table.select(session, thread_id, "verdict IS NOT NULL"),
    )
    answers = {
        row["id"]: row for row in session.rows("SELECT * FROM perdure_answers WHERE thread_id = ?", named)
    }
    return Record(
        thread=thread.id,
        graph=thread.graph,
        state=thread.state,
        turn=thread.turn,
        options=session.rows("SELECT options FROM perdure_threads WHERE id = ?", named)[0]["options"],
        result=result["value"] if result and thread.state is State.COMPLETED else None,
        renames=thread.renames,
        fork_salt=thread.fork_salt,
        forked_at=thread.forked_at,
        floor=thread.replay_floor,
        outline=graph_version.load(session, thread.version),
        checkpoints=checkpoints,
        questions=[
            Asked(
                id=row["id"],
                checkpoint=row["checkpoint_id"],
                task=row["task_id"],
                node=row["node"],
                value_json=row["value_json"],
                withdrawn=row["withdrawn"],
                answer=answers.get(row["answer_id"], {}).get("value"),
                by=answers.get(row["answer_id"], {}).get("sender"),
            )
            for row in session.rows(
                "SELECT * FROM perdure_questions WHERE thread_id = ? ORDER BY asked_at", named
            )
        ],
        effects=_ledger(session, thread_id),
        callbacks={
            o.key: (o.encoded, o.sender)
            for o in given
            if o.key and (o.kind, o.verdict) == ("callback", "accepted")
        },
        sent={id: f"{brief(row['value_json'])}, {row['verdict']}" for id, row in answers.items()}
        | {order.id: order.reason or order.verdict or "" for order in given},
    )


def _ledger(session: Session, thread_id: str) -> list[Called]:
    sql = "SELECT scope, deciders_json, reason FROM perdure_decisions WHERE thread_id = ? AND approved = 0"
    rejections = {
        row["scope"]: (json.loads(row["deciders_json"])[0][0], row["reason"])
        for row in session.rows(sql, [thread_id])
    }
    return [
        Called(
            **{
                name: row[name]
                for name in (
                    "id",
                    "key",
                    "name",
                    "place",
                    "fingerprint",
                    "state",
                    "arguments_json",
                    "receipt",
                    "note",
                )
            },
            is_positional=row["ordinal"] is not None,
            is_from_file=row["origin"] is None,
            tasks=row["tasks"].split(),
            attempts=row["sends"],
            rejected_by=rejections.get(digest(row["place"], row["id"], row["fingerprint"])),
        )
        for row in session.rows(
            "SELECT e.*, u.tasks FROM perdure_effect_uses u JOIN perdure_effects e ON e.id = u.effect_id "
            "WHERE u.thread_id = ? ORDER BY e.created_at",
            [thread_id],
        )
    ]


def write_file(record: Record, path: Path) -> None:
    """Whole or not at all, and for its owner alone: it holds the thread's data, unencrypted."""
    body = record.model_dump_json().encode()
    header = json.dumps({"format": FORMAT, "version": VERSION, "sha256": hashlib.sha256(body).hexdigest()})
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            part = Path(scratch) / "part"
            part.touch(0o600)
            part.write_bytes(gzip.compress(header.encode() + b"\n" + body, 6, mtime=0))
            os.replace(part, path)
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror}.") from None


def read_file(path: Path) -> Record:
    damaged = Refused(f"{path} is damaged. Export the thread again.")
    foreign = Refused(f"{path} is not a Perdure export. Make one with `perdure export ID`.")
    try:
        with path.open("rb") as raw, gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw as file:
            try:
                header = json.loads(file.readline(1000))
            except (RecursionError, ValueError):
                raise foreign from None
            if not isinstance(header, dict) or header.get("format") != FORMAT:
                raise foreign
            if not isinstance(version := header.get("version"), int):
                raise damaged
            if version > VERSION:
                raise Refused(
                    f"{path} is from a newer Perdure (format {version}; this one reads {VERSION}). "
                    "Upgrade Perdure."
                )
            body = bytearray()
            while chunk := file.read(2**22):
                body += chunk
                if len(body) > MAX_BYTES:
                    raise Refused(f"{path} unpacks to over {MAX_BYTES // 2**30} GiB, which is the limit.")
        if hashlib.sha256(body).hexdigest() != header.get("sha256"):
            raise damaged
        return Record.model_validate_json(body)
    except (EOFError, gzip.BadGzipFile, ValidationError, zlib.error):
        raise damaged from None
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
