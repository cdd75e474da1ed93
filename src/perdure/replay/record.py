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

from perdure.core.codec.encoding import digest
from perdure.core.errors import Refused
from perdure.core.text import brief
from perdure.core.types.graph_version import GraphVersion
from perdure.core.types.status import State
from perdure.storage.database import Session
from perdure.storage.langgraph import records
from perdure.storage.tables import answers as answer_table
from perdure.storage.tables import catalogue, decisions, interrupts, ledger, threads
from perdure.storage.tables import requests as request_table
from perdure.storage.tables import runs as run_table

FORMAT, VERSION = "perdure-export", 1
MAX_BYTES = 2**31
"""Unpacked."""


class RecordedInterrupt(records.Stored):
    """An interrupt, with its winning answer."""

    id: str
    checkpoint: str
    task: str
    node: str
    value_json: str
    withdrawn: bool
    answer: bytes | None
    by: str | None


class RecordedEffect(records.Stored):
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


class Record(records.Stored):
    """Both records of a thread. Exports store these fields by name."""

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
    checkpoints: list[records.StoredCheckpoint]
    questions: list[RecordedInterrupt]
    effects: list[RecordedEffect]
    callbacks: dict[str, tuple[bytes, str | None]]
    sent: dict[str, str]
    """What each answer and request said, by the id that its signal carries."""
    histories: tuple[bytes, ...] = ()
    """Temporal's `History` for each workflow run, oldest first."""
    runs_missing: int = 0


def read_record(session: Session, thread_id: str) -> Record:
    """Read the database's part of a thread's record."""
    thread, checkpoints = threads.get(session, thread_id), records.read(session, thread_id)
    given = request_table.decided(session, thread_id, bodies=True)
    raised = interrupts.of_thread(session, thread_id)  # before the answers, so each winner is among those
    answers = {each.id: each for each in answer_table.of_thread(session, thread_id, encoded=True)}
    return Record(
        thread=thread.id,
        graph=thread.run.graph,
        state=thread.state,
        turn=thread.run.number,
        options=run_table.encoded_options(session, thread_id),
        result=run_table.encoded_result(session, thread_id) if thread.state is State.COMPLETED else None,
        renames=thread.code.renames,
        fork_salt=thread.info.fork_salt,
        forked_at=thread.info.forked_at,
        floor=thread.info.replay_floor,
        outline=catalogue.load_version(session, thread.code.version),
        checkpoints=checkpoints,
        questions=[
            RecordedInterrupt(
                id=row["id"],
                checkpoint=row["checkpoint_id"],
                task=row["task_id"],
                node=row["node"],
                value_json=row["value_json"],
                withdrawn=row["withdrawn"],
                answer=answers[row["answer_id"]].encoded if row["answer_id"] else None,
                by=answers[row["answer_id"]].sender if row["answer_id"] else None,
            )
            for row in raised
        ],
        effects=_ledger(session, thread_id),
        callbacks={
            each.key: (each.encoded, each.sender)
            for each in given
            if each.key and (each.kind, each.verdict) == ("callback", "accepted")
        },
        sent={id: f"{brief(each.value_json)}, {each.verdict}" for id, each in answers.items()}
        | {request.id: request.reason or request.verdict or "" for request in given},
    )


def _ledger(session: Session, thread_id: str) -> list[RecordedEffect]:
    rejected = [each for each in decisions.of_thread(session, thread_id) if not each.approved]
    rejections = {each.scope: (each.deciders[0][0], each.reason) for each in rejected}
    copied = ("id", "key", "name", "place", "fingerprint", "state", "arguments_json", "receipt", "note")
    return [
        RecordedEffect(
            **{name: row[name] for name in copied},
            is_positional=row["ordinal"] is not None,
            is_from_file=row["origin"] is None,
            tasks=row["tasks"].split(),
            attempts=row["sends"],
            rejected_by=rejections.get(digest(row["place"], row["id"], row["fingerprint"])),
        )
        for row in ledger.of_thread(session, thread_id)
    ]


def write_file(record: Record, path: Path) -> None:
    """Write an export, whole or not at all, and for its owner alone: its data is not encrypted."""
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
    """Read an export. Raises `Refused` if it is foreign, damaged, too new or too big."""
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
