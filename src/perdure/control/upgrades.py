"""What a client does to many threads at once: retention, and checking or migrating them for a deploy."""

import asyncio
import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
    ScheduleUpdate,
)
from temporalio.service import RPCError, RPCStatusCode

from perdure.control.backend import Backend
from perdure.control.delivery import Delivery
from perdure.control.launch import Executions
from perdure.control.retention import Pruner
from perdure.core.durations import Duration, in_words, seconds
from perdure.core.errors import BadValue, Refused, Unavailable
from perdure.core.messages import PRUNE_WORKFLOW
from perdure.core.text import brief
from perdure.core.types.migration import Finding, Migration
from perdure.core.types.status import ENDED, Pruned
from perdure.core.validation import Options, checked_name
from perdure.engine.loader.credentials import in_config
from perdure.storage.tables import catalogue, threads
from perdure.storage.tables.threads import ThreadRecord
from perdure.threads import retention
from perdure.threads.retention import KEY_SECONDS, Policy

if TYPE_CHECKING:
    from perdure.engine.versions.upgrade import Upgrade


@dataclass(frozen=True)
class Upkeep:
    backend: Backend

    async def retention(self) -> Policy | None:
        return await self.backend.database.read(
            lambda s: retention.policy(s, self.backend.settings.task_queue)
        )

    async def set_retention(self, threads: Duration | None, keys: Duration | None) -> None:
        policy = None if threads is None else _policy(threads, keys, await self.retention())
        queue, client = self.backend.settings.task_queue, await self.backend.temporal()
        id = f"perdure-prune/{queue}"
        try:
            if policy is None:
                await client.get_schedule_handle(id).delete()
            else:
                every = timedelta(seconds=int(min(max(policy.threads, 1), 3600)))
                schedule = Schedule(
                    action=ScheduleActionStartWorkflow(PRUNE_WORKFLOW, id=id, task_queue=queue),
                    spec=ScheduleSpec(intervals=[ScheduleIntervalSpec(every)]),
                )
                try:
                    await client.create_schedule(id, schedule)
                except ScheduleAlreadyRunningError:
                    await client.get_schedule_handle(id).update(lambda _: ScheduleUpdate(schedule))
        except RPCError as error:
            if policy is not None or error.status is not RPCStatusCode.NOT_FOUND:
                raise Unavailable(f"Temporal did not take the Schedule: {brief(error.message)}.") from error
        await self.backend.database.write(lambda session: retention.set_policy(session, queue, policy))

    async def prune(self, older_than: Duration | None, only_checkpoints: bool, dry_run: bool) -> Pruned:
        policy = await self.retention()
        if older_than is not None:
            policy = _policy(older_than, None, policy)
        if policy is None:
            raise Refused("No retention is set. Give an age, or set one with `perdure retention 7d`.")
        return await (await self.pruner(dry_run)).prune(policy, only_checkpoints=only_checkpoints)

    async def pruner(self, dry_run: bool = False) -> Pruner:
        backend = self.backend
        return Pruner(backend.database, backend.settings, None if dry_run else await backend.temporal())

    async def check(self, name: str, graph: Any) -> list[Finding]:
        open_now = [each for each in await self._threads(name, ()) if each.state not in ENDED]
        return await self._each(name, graph, open_now, lambda upgrade: upgrade.check())

    async def migrate(
        self, name: str, graph: Any, migration: Migration, ids: Collection[str], dry_run: bool, by: str | None
    ) -> list[Finding]:
        if not isinstance(migration, Migration):
            raise Refused(f"A migration is a perdure.Migration, not a {type(migration).__name__}.")
        chosen = await self._threads(name, ids)
        found = await self._each(
            name, graph, chosen, lambda upgrade: upgrade.migrate(migration, dry_run=dry_run, by=by)
        )
        for thread, finding in zip(chosen, found, strict=True):
            if not dry_run and finding.verdict == "migrated" and thread.state not in ENDED:
                await self.wake(thread.id, by)
        return found

    async def wake(self, thread_id: str, by: str | None) -> None:
        with suppress(Refused):  # it has ended since
            await Delivery(self.backend, Executions(self.backend), thread_id).order("wake", {}, by)

    async def _threads(self, name: str, ids: Collection[str]) -> list[ThreadRecord]:
        database, queue = self.backend.database, self.backend.settings.task_queue
        found = await database.read(
            lambda session: threads.newest(session, None, checked_name("graph name", name), None)
        )
        found = [each for each in reversed(found) if each.task_queue == queue]
        if not found:  # a misspelt name must not pass for "nothing would break"
            await database.read(lambda session: catalogue.look_up(session, queue, name))
        wanted = {ids} if isinstance(ids, str) else set(ids)
        if unknown := sorted(wanted - {each.id for each in found}):
            raise Refused(f"Graph {name!r} has no thread {unknown[0]!r}.")
        return [each for each in found if not wanted or each.id in wanted]

    async def _each(
        self, name: str, target: Any, chosen: list[ThreadRecord], act: Callable[["Upgrade"], Finding]
    ) -> list[Finding]:
        from perdure.engine.loader.served import ServedGraph
        from perdure.engine.versions.upgrade import Upgrade
        from perdure.storage.langgraph.store import DatabaseStore

        database, found = self.backend.database, []
        served = target if isinstance(target, ServedGraph) else ServedGraph(name, target)
        for thread in chosen:
            try:
                options = await database.read(functools.partial(threads.read_options, thread_id=thread.id))
            except BadValue:
                options = Options(None, {})
            async with served.open(
                thread.id, in_config(options, served.rules.credentials), DatabaseStore(database)
            ) as graph:
                found.append(
                    await asyncio.to_thread(
                        act, Upgrade(database, thread, graph, served.outline(graph), served.source)
                    )
                )
        return found


def _policy(threads: Duration, keys: Duration | None, current: Policy | None) -> Policy:
    kept = seconds("The retention", threads)
    if keys is None:
        return Policy(kept, max(kept, current.keys if current else KEY_SECONDS))
    if (keys_kept := seconds("The keys' retention", keys)) < kept:
        raise Refused(
            f"Business keys must be kept for at least as long as threads, which is {in_words(kept)}."
        )
    return Policy(kept, keys_kept)
