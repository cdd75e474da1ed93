"""What a client does with a thread's past: read it, export it, replay it and fork it."""

import asyncio
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perdure.control.backend import Backend
from perdure.core.codec.cipher import cipher_for
from perdure.core.codec.encoding import fingerprint
from perdure.core.errors import Refused
from perdure.core.settings import load_settings
from perdure.core.text import brief, readable
from perdure.core.types import graph_version
from perdure.core.types.replay import Replay
from perdure.core.types.status import Effect
from perdure.core.validation import StartRequest
from perdure.engine.loader.targets import find_config
from perdure.replay.record import Record, read_file, read_record
from perdure.storage.artifacts import ArtifactStore
from perdure.storage.database import Session
from perdure.storage.langgraph import records
from perdure.storage.langgraph.records import StoredCheckpoint
from perdure.storage.tables import requests as request_table
from perdure.storage.tables import threads
from perdure.storage.tables.requests import NewRequest
from perdure.storage.tables.threads import Stage, ThreadRecord
from perdure.threads import forks
from perdure.threads.history import Timeline
from perdure.threads.reports import read_effects

if TYPE_CHECKING:
    from perdure.engine.loader.served import ServedGraph


@dataclass(frozen=True)
class Travel:
    backend: Backend
    thread_id: str

    async def timeline(self) -> Timeline:
        def read(session: Session) -> Timeline:
            return Timeline(records.read(session, threads.get(session, self.thread_id).id))

        return await self.backend.database.read(read)

    async def record(self) -> Record:
        """Temporal's part is read first: if the thread is running, the database must be the one ahead."""
        from perdure.replay import temporal

        database = self.backend.database
        known = await database.read(
            lambda session: threads.workflow_runs(session, threads.get(session, self.thread_id).id)
        )
        histories, missing = await temporal.fetch(
            await self.backend.temporal(), self.thread_id, known, database.cipher
        )
        record = await database.read(lambda session: read_record(session, self.thread_id))
        return record.model_copy(update={"histories": tuple(histories), "runs_missing": missing})

    async def replay(self, graph: Any, execute: bool, *, apart: bool = False, **options: Any) -> Replay:
        """`apart`: on a thread of its own, leaving the caller's event loop free."""
        from perdure.replay.comparing import compare
        from perdure.storage.langgraph.store import DatabaseStore

        backend, record = self.backend, await self.record()
        if graph is None and (graph := backend.graphs.get(record.graph)) is None:
            raise Refused(f"This process does not serve the graph {record.graph!r}, so pass it to replay().")
        shelf = ArtifactStore(backend.settings.artifacts, backend.database.cipher)
        served = _as_served(record.graph, graph, backend.settings.config, backend.graphs.get(record.graph))
        comparing = compare(
            record, served, DatabaseStore(backend.database), shelf, execute=execute, **options
        )
        return await (asyncio.to_thread(asyncio.run, comparing) if apart else comparing)

    async def effects_ahead(self, checkpoint: str | int | None) -> list[Effect]:
        timeline = await self.timeline()
        return await self.backend.database.read(
            lambda s: self._ahead(s, timeline, timeline.named(checkpoint))
        )

    async def fork(
        self,
        checkpoint: str | int | None,
        id: str | None,
        values: Mapping[str, Any] | None,
        effects: str | None,
        by: str | None,
    ) -> tuple[ThreadRecord, bool]:
        """The new thread, and whether one of its id was there before."""
        if effects not in (None, "reuse", "anew"):
            raise Refused(f'effects is "reuse" or "anew", not {brief(repr(effects), 40)}.')
        timeline, number = await self.timeline(), threads.next_execution()
        at, id = timeline.named(checkpoint), uuid.uuid4().hex if id is None else id
        body = {"values": dict(values) if isinstance(values, Mapping) else values, "is_required": True}
        edit = NewRequest(uuid.uuid4().hex, "update", body, by) if values else None

        def change(session: Session) -> tuple[ThreadRecord, bool]:
            source, existed = threads.get(session, self.thread_id), threads.find(session, id) is not None
            if at.id < (source.replay_floor or ""):
                raise Refused(
                    "That checkpoint is from before a migration or a prune, so its state may not be whole. "
                    f"Fork from {source.replay_floor} or later."
                )
            reused = _to_reuse(self._ahead(session, timeline, at), effects)
            _require_fields(session, source, values or {})
            options = threads.read_options(session, source.id)
            request = StartRequest(id, source.graph, {}, options.context, options.config, by)
            request.fingerprint = fingerprint([source.id, at.id, values, effects])
            fork = threads.register(
                session, request, source.task_queue, number, Stage.REGISTERED, check=False
            )
            if not existed:
                forks.copy(session, source, fork, timeline.checkpoints, at)
                forks.copy_receipts(session, source.id, id, reused)
            if not existed and edit:
                request_table.submit(session, id, edit)
                told = brief(readable(values))
                request_table.change(
                    session,
                    id,
                    edit.id,
                    verdict="accepted",
                    reason=told,
                    number=1,
                    stage=request_table.RequestStage.QUEUED,
                )
            return threads.get(session, id), existed

        return await self.backend.database.write(change)

    def _ahead(self, session: Session, timeline: Timeline, at: StoredCheckpoint) -> list[Effect]:
        """Those that were, or may have been, done after that checkpoint, and still stand."""
        past = {write.task for saved in forks.kept(timeline.checkpoints, at)[1] for write in saved.writes}
        ids, source = forks.ahead(session, self.thread_id, past), threads.get(session, self.thread_id)
        unsent = ("proposed", "not_done", "compensated")
        return [each for each in read_effects(session, source) if each.id in ids and each.state not in unsent]


async def replay_export(path: str | os.PathLike[str], graph: Any, *, execute: bool = False) -> Replay:
    """Replay a file from `perdure export` against `graph`. It needs no server and no database.

    With `execute` the nodes run again, which repeats model calls and any undeclared side effect.
    """
    return await replay_record(await asyncio.to_thread(read_file, Path(path)), graph, execute)


async def replay_record(record: Record, graph: Any, execute: bool) -> Replay:
    from perdure.replay.comparing import compare

    settings = load_settings()
    shelf = ArtifactStore(settings.artifacts, cipher_for(settings.encryption_key))
    return await compare(
        record, _as_served(record.graph, graph, settings.config), None, shelf, execute=execute
    )


def _as_served(
    name: str, graph: Any, config: Path | None, local: "ServedGraph | None" = None
) -> "ServedGraph":
    """With its perdure.toml: a node that is protected there must not be called for real."""
    from perdure.engine.loader.config_file import read_rules
    from perdure.engine.loader.served import ServedGraph

    if isinstance(graph, ServedGraph):
        return graph
    rules = local.rules if local else read_rules(find_config(config), name, lend=False)
    return ServedGraph(name, graph, rules=rules)


def _to_reuse(ahead: list[Effect], choice: str | None) -> list[str]:
    """A business key holds across forks, so there is no choice to make about one."""
    positional = [each for each in ahead if not each.has_business_key]
    if positional and choice is None:
        calls = "; ".join(f"{each.name} {brief(readable(each.arguments), 80)}" for each in positional[:10])
        more = f"; and {len(positional) - 10} more" if len(positional) > 10 else ""
        raise Refused(
            f"These effects would happen again: {calls}{more}. Choose with --effects, or effects=: "
            "'reuse' takes their receipts, and 'anew' sends them again."
        )
    if choice == "reuse" and (unsure := next((each for each in positional if each.state != "done"), None)):
        raise Refused(f"{unsure.name} is {unsure.state}, so it has no receipt to reuse. Settle that first.")
    return [each.id for each in positional] if choice == "reuse" else []


def _require_fields(session: Session, source: ThreadRecord, values: Mapping[str, Any]) -> None:
    if (known := graph_version.load(session, source.version)) and (
        unknown := sorted(values.keys() - known.fields.keys())
    ):
        raise Refused(f"The state has no field {unknown[0]!r}, only {', '.join(known.fields) or 'none'}.")
