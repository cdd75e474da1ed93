"""Running one command: its event loop, its signals and its exit code."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout, suppress
from enum import IntEnum
from typing import Any, NoReturn, TypeVar

from perdure.cli.output.screen import Screen
from perdure.core import tracing
from perdure.core.errors import PerdureError
from perdure.core.types.status import State

T = TypeVar("T")

SYNC_NODE_THREADS = 256
"""asyncio's own default would run only a handful of sync nodes at a time."""


class Exit(IntEnum):
    """The exit codes. STOPPED is for a thread that has stopped for a person."""

    DONE = 0
    FAILED = 1
    REFUSED = 2
    STOPPED = 3

    @classmethod
    def of(cls, state: State) -> "Exit":
        if state in (State.FAILED, State.CANCELLED):
            return cls.FAILED
        return cls.DONE if state in (State.COMPLETED, State.RUNNING) else cls.STOPPED


def execute(screen: Screen, command: Coroutine[Any, Any, Exit], *, is_server: bool) -> NoReturn:
    """Run a command and exit. A first SIGINT or SIGTERM cancels it, and a second ends the process."""
    screen.show_logs(of_temporal=is_server)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.set_default_executor(ThreadPoolExecutor(SYNC_NODE_THREADS, "perdure-node"))
    task = loop.create_task(command)
    signals: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        if signals:
            os._exit(128 + number)
        signals.append(number)
        loop.call_soon_threadsafe(task.cancel)

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    # What a user's module or node prints must not spoil the JSON.
    with redirect_stdout(sys.stderr) if screen.as_json else nullcontext():
        while not task.done():
            # asyncio lets a node's sys.exit() stop the loop. It should fail only that node.
            with suppress(SystemExit):
                loop.run_until_complete(asyncio.wait([task]))
    if task.cancelled():
        sys.stdout.flush()
        tracing.flush()
        # A cancelled sync node's thread cannot be stopped, and must not run on beside its successor.
        os._exit(0 if is_server else 128 + signals[0])
    try:
        sys.exit(task.result())
    except PerdureError as error:
        screen.error(str(error))
        sys.exit(Exit.REFUSED)


async def unless_broken(worker: asyncio.Future[None] | None, wanted: Awaitable[T]) -> T:
    """Await `wanted`, but raise the worker's error if that future fails first."""
    task = asyncio.ensure_future(wanted)
    try:
        watched: list[asyncio.Future[Any]] = [task, worker] if worker else [task]
        await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        if worker and worker.done():
            worker.result()
        return await task
    finally:
        task.cancel()
