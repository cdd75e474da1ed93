"""What each command does, in terms of the client and the worker."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from perdure.cli.output import reports
from perdure.cli.output.follow import follow, own_worker, show, unless
from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit
from perdure.client import Client, Thread
from perdure.control.backend import Backend
from perdure.core.codec import signing
from perdure.core.errors import Refused
from perdure.core.settings import load_settings
from perdure.core.types.status import State
from perdure.core.types.thread import ThreadRecord
from perdure.core.validation import checked_name
from perdure.engine.loader.project import Project
from perdure.engine.loader.targets import Target, find_config, resolve
from perdure.storage.tables import threads
from perdure.temporal.connection import configured_target

SHOWN_THREADS = 50
STOP_SECONDS = 5
"""Without --wait, how long `pause` and `cancel` stay to see the thread stop."""

_Action = Callable[[Thread], Awaitable[object]]


@dataclass(frozen=True)
class NewThread:
    id: str | None
    input: Any
    context: Any
    config: Any
    by: str | None
    limits: dict[str, Any]
    is_bare: bool
    """No input, context or config was given, so the id alone may name an existing thread."""

    async def start(self, client: Client, graph: str, id: str | None) -> Thread:
        return await client.start(
            graph, self.input, id=id, context=self.context, config=self.config, by=self.by, **self.limits
        )


async def run(screen: Screen, spec: str | None, new: NewThread, ignore: Sequence[str]) -> int:
    thread_id = uuid.uuid4().hex if new.id is None else checked_name("thread id", new.id)
    target = await _remembered(thread_id) if spec is None and new.id and new.is_bare else None
    target = target or only(resolve([spec] if spec else [], ignore))
    async with await connect(apply_env=False) as client:
        backend = client._backend
        await backend.warm_up()
        graph = target.load()
        known = await backend.database.read(lambda session: threads.find(session, thread_id))
        async with own_worker(backend, target, graph, thread_id, screen) as broken:
            if new.is_bare and known and known.run.graph == target.name:
                thread = client.thread(thread_id)
            else:
                thread = await new.start(client, target.name, thread_id)
            return await follow(thread, screen, broken)


async def start(screen: Screen, graph: str, new: NewThread, wait: bool) -> int:
    async with await connect() as client:
        thread = await new.start(client, graph, new.id)
        return await _leave_to_workers(client, thread, screen, wait)


async def act(screen: Screen, thread_id: str, action: _Action, wait: bool, *, stays: bool = False) -> int:
    """Let a thread go on. On the embedded server with no worker up, also carry it on.

    `stays`: the action leaves the thread at rest, so that is no news, and nobody is asked anything.
    """
    async with await connect() as client:
        thread = client.thread(thread_id)
        async with _worker_if_needed(client, thread, screen) as broken:
            await action(thread)
            if stays:
                await show(
                    thread, await (unless(broken, thread.wait()) if broken else thread.status()), screen
                )
                return Exit.DONE
            return await (
                follow(thread, screen, broken) if broken else _leave_to_workers(client, thread, screen, wait)
            )


async def carry_on(client: Client, thread: Thread, screen: Screen, wait: bool) -> int:
    async with _worker_if_needed(client, thread, screen) as broken:
        return await (
            follow(thread, screen, broken) if broken else _leave_to_workers(client, thread, screen, wait)
        )


async def tell(screen: Screen, thread_id: str, action: _Action) -> int:
    """An action that needs no worker."""
    async with await connect() as client:
        await action(thread := client.thread(thread_id))
        await show(thread, await thread.status(), screen)
    return Exit.DONE


async def stop(screen: Screen, thread_id: str, action: _Action, wait: bool) -> int:
    """Pause or cancel. The request goes first, because loading a graph takes longer than a stop should."""
    async with await connect() as client:
        await action(thread := client.thread(thread_id))
        if not await _rests_within(thread, 1):
            async with _worker_if_needed(client, thread, screen) as broken:
                if broken or wait:
                    await unless(broken, thread.wait())
                elif await _note_if_unserved(client, await thread._record(), screen):
                    await _rests_within(thread, STOP_SECONDS)
        await show(thread, await thread.status(), screen)
    return Exit.DONE


async def compensate(screen: Screen, thread_id: str, by: str | None, wait: bool) -> int:
    code = await act(screen, thread_id, lambda thread: thread.compensate(by=by), wait)
    async with await connect() as client:  # it is done if the thread is as it was, even if that is "failed"
        return code if (await client.thread(thread_id)._record()).lifecycle.compensating else Exit.DONE


async def usage(screen: Screen, thread_id: str, agent: str | None) -> int:
    async with await connect() as client:
        reports.usage(
            screen, [each for each in await client.thread(thread_id).usage() if agent in (None, each.agent)]
        )
    return Exit.DONE


async def status(screen: Screen, thread_id: str) -> int:
    async with await connect() as client:
        thread = client.thread(thread_id)
        await show(thread, await thread.status(), screen)
    return Exit.DONE


async def effects(screen: Screen, thread_id: str) -> int:
    async with await connect() as client:
        reports.effects(screen, thread_id, await client.thread(thread_id).effects())
    return Exit.DONE


async def audit(screen: Screen, thread_id: str) -> int:
    async with await connect() as client:
        reports.audit(screen, await client.thread(thread_id).audit())
    return Exit.DONE


async def sign(screen: Screen, thread_id: str, signal: dict[str, Any]) -> int:
    if project := Project.here():
        project.apply_env()
    if (key := load_settings().signing_key) is None:
        raise Refused("Set PERDURE_SIGNING_KEY to the key that the workers have.")
    screen.json(signing.sign(key, thread_id, signal))
    return Exit.DONE


async def list_threads(screen: Screen, state: str | None, graph: str | None, limit: int | None) -> int:
    shortened = limit is None and not screen.as_json
    async with await connect() as client:
        found = await client.list(state=state, graph=graph, limit=SHOWN_THREADS + 1 if shortened else limit)
    screen.statuses(found[:SHOWN_THREADS] if shortened else found)
    if shortened and len(found) > SHOWN_THREADS:
        screen.note(f"These are the newest {SHOWN_THREADS}. Use --limit for more.")
    return Exit.DONE


async def connect(*, apply_env: bool = True, **settings: Any) -> Client:
    """Every command takes the env of a langgraph.json here, so that all of them use the same database."""
    if apply_env and (project := Project.here()):
        project.apply_env()
    return Client(await Backend.open(load_settings(**settings), configured_target()), _typed=False)


@asynccontextmanager
async def _worker_if_needed(
    client: Client, thread: Thread, screen: Screen
) -> AsyncIterator["asyncio.Future[None] | None"]:
    backend, record = client._backend, await thread._record()
    if (
        not backend.server
        or not record.code.source
        or await backend.is_served(record.info.task_queue, record.run.graph)
    ):
        yield None
        return
    target = recalled(record.code.source)
    await backend.warm_up()
    graph = target.load()
    backend.settings = backend.settings.model_copy(update={"task_queue": record.info.task_queue})
    async with own_worker(backend, target, graph, thread.id, screen) as broken:
        yield broken


async def _rests_within(thread: Thread, seconds: float) -> bool:
    with suppress(TimeoutError):
        return bool(await asyncio.wait_for(thread.wait(), seconds))
    return False


async def _leave_to_workers(client: Client, thread: Thread, screen: Screen, wait: bool) -> int:
    await _note_if_unserved(client, await thread._record(), screen)
    if wait:
        return await follow(thread, screen)
    screen.status(await thread.status())
    return Exit.DONE


async def _note_if_unserved(client: Client, record: ThreadRecord, screen: Screen) -> bool:
    """Returns whether all is well."""
    if is_stranded := record.state is State.RUNNING and not await client._backend.is_served(
        record.info.task_queue, record.run.graph
    ):
        screen.note(
            f"No worker is up for graph {record.run.graph!r}. "
            "The thread goes on when `perdure worker` serves it."
        )
    return not is_stranded


async def _remembered(thread_id: str) -> Target | None:
    async with await connect() as client:
        record = await client._backend.database.read(lambda session: threads.find(session, thread_id))
    return recalled(record.code.source) if record and record.code.source else None


def recalled(source: str) -> Target:
    target = Target.model_validate_json(source)
    if target.project:
        Project.read(target.project).apply_env()
    if target.config is None:  # one may have been written since
        first_run_in = [folder / "perdure.toml" for folder in target.import_paths[:1]]
        found = find_config(load_settings().config, *first_run_in, target.file)
        return target.model_copy(update={"config": found})
    return target


def only(targets: Sequence[Target]) -> Target:
    if len(targets) > 1:
        raise Refused(f"Name the graph to run: {', '.join(target.name for target in targets)}.")
    return targets[0]
