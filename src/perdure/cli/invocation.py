"""What a command works with: its screen, its connection, and a worker of its own where none is up."""

import asyncio
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from perdure.cli import prompts, targets
from perdure.cli.output import reports
from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit, unless_broken
from perdure.client import Client, Thread, untyped_client
from perdure.control import reads
from perdure.control.backend import Backend
from perdure.core.settings import load_settings
from perdure.core.types.status import State, Status
from perdure.core.types.thread import ThreadRecord
from perdure.engine.loader.targets import Target
from perdure.engine.progress import Progress
from perdure.temporal.connection import configured_target

SHORT_SLEEP_SECONDS = 60
"""A command stays with a thread that will wake within this."""
STOP_SECONDS = 5
"""Without --wait, how long `pause` and `cancel` stay to see the thread stop."""


class Invocation(AsyncExitStack):
    """One use of a command. What it opens is closed when the command ends."""

    backend: Backend
    """Set by `connect`."""

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self.screen = screen
        self._worker: asyncio.Future[None] | None = None
        """While the command has a worker of its own, a future that fails if the worker does."""

    async def connect(self, *, apply_env: bool = True, **settings: Any) -> Client:
        """Open the database. Pass `apply_env=False` if resolving a target has applied a project's env."""
        if apply_env:
            targets.apply_project_env()
        self.backend = await Backend.open(load_settings(**settings), configured_target())
        return await self.enter_async_context(untyped_client(self.backend))

    async def thread(self, thread_id: str) -> Thread:
        """Connect, and return a handle on the thread."""
        return (await self.connect()).thread(thread_id)

    async def peek(self, thread_id: str) -> ThreadRecord | None:
        """Find a thread over a connection of its own, because what is found may change the settings."""
        async with Invocation(self.screen) as brief:
            await brief.connect()
            found = await reads.find(brief.backend, thread_id)
        return found

    async def act(self, thread_id: str, action: Callable[[Thread], Awaitable[object]], wait: bool) -> Exit:
        """Do something that lets a thread go on. On the embedded server with no worker up, also run it."""
        async with self.worker_if_needed(thread := await self.thread(thread_id)):
            await action(thread)
            return await self.carry_on(thread, wait)

    async def carry_on(self, thread: Thread, wait: bool) -> Exit:
        """Follow the thread if this command runs it, or with `wait`. Otherwise leave it to the workers."""
        if not self._worker:
            await self._note_if_unserved(thread)
        if self._worker or wait:
            return await self._follow(thread)
        self.screen.status(await thread.status())
        return Exit.DONE

    async def await_stop(self, thread: Thread, wait: bool) -> None:
        """See a pause or a cancel through. It is sent first, as loading a graph takes longer than a stop."""
        if not await _stops_within(thread, 1):
            async with self.worker_if_needed(thread):
                if self._worker or wait:
                    await unless_broken(self._worker, thread.wait())
                elif not await self._note_if_unserved(thread):
                    await _stops_within(thread, STOP_SECONDS)
        await self.show(thread)

    async def show(self, thread: Thread, status: Status | None = None) -> None:
        """Print a status, and how to unblock the thread. The command's own worker gets to finish first."""
        if status is None:
            status = await (unless_broken(self._worker, thread.wait()) if self._worker else thread.status())
        self.screen.status(status)
        if status.state is State.BLOCKED and not self.screen.as_json:
            reports.how_to_resolve(self.screen, thread.id, await thread.effects())
            reports.how_to_raise(self.screen, thread.id, await reads.open_interrupts(self.backend, thread.id))

    @asynccontextmanager
    async def worker(self, target: Target, graph: object, thread_id: str) -> AsyncIterator[None]:
        """Be a worker for `graph` within the block, and show the progress of one thread."""
        from perdure.worker import serve

        def observe(progress: Progress) -> None:
            if progress.thread == thread_id:
                self.screen.progress(progress)

        served = targets.served(target, graph, self.backend.settings.build_id)
        async with serve(self.backend, [served], observe=observe, long_lived=False) as self._worker:
            yield
        self._worker = None

    @asynccontextmanager
    async def worker_if_needed(self, thread: Thread) -> AsyncIterator[None]:
        """Be the thread's worker if Temporal is the embedded server, and no other worker is up."""
        backend, record = self.backend, await self.backend.thread(thread.id)
        queue = record.info.task_queue
        if not backend.server or not record.code.source or await backend.is_served(queue, record.run.graph):
            yield
            return
        target = targets.stored(record.code.source)
        await backend.warm_up()
        graph = target.load()
        backend.settings = backend.settings.model_copy(update={"task_queue": queue})
        async with self.worker(target, graph, thread.id):
            yield

    async def _follow(self, thread: Thread) -> Exit:
        """Stay until the thread ends or needs a person. On a terminal, ask that person and go on."""
        try:
            while True:
                with self.screen.working():
                    status = await unless_broken(self._worker, self._wait_through_short_sleeps(thread))
                if not (self.screen.is_interactive and await prompts.ask(thread, status, self.screen)):
                    break
        except asyncio.CancelledError:
            again = f"perdure run --id {shlex.quote(thread.id)}"
            self.screen.note(f"\nStopped. Nothing is lost: `{again}` carries the thread on.")
            raise
        await self.show(thread, status)
        return Exit.of(status.state)

    async def _wait_through_short_sleeps(self, thread: Thread) -> Status:
        def has_changed(now: Status) -> bool:
            return not _wakes_soon(now) or now.reason != status.reason

        status = await thread.wait()
        while _wakes_soon(status):
            if not self.screen.as_json:
                self.screen.note(status.reason or "")
            status = await reads.wait(self.backend, thread.id, typed=False, until=has_changed)
        return status

    async def _note_if_unserved(self, thread: Thread) -> bool:
        """Say so, and return True, if the thread is running and no worker serves its graph."""
        record = await self.backend.thread(thread.id)
        queue, graph = record.info.task_queue, record.run.graph
        if is_unserved := record.state is State.RUNNING and not await self.backend.is_served(queue, graph):
            self.screen.note(
                f"No worker is up for graph {graph!r}. The thread goes on when `perdure worker` serves it."
            )
        return is_unserved


def _wakes_soon(status: Status) -> bool:
    if status.state is not State.WAITING or status.interrupts or status.callbacks:
        return False
    return status.wakes_at is not None and status.wakes_at.timestamp() < time.time() + SHORT_SLEEP_SECONDS


async def _stops_within(thread: Thread, seconds: float) -> bool:
    with suppress(TimeoutError):
        return bool(await asyncio.wait_for(thread.wait(), seconds))
    return False
