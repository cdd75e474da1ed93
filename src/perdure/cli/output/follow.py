"""Staying with a thread until it ends or needs a person, and asking its questions on a terminal."""

import asyncio
import getpass
import json
import os
import shlex
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from perdure.cli.output import reports
from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit
from perdure.client import Thread
from perdure.control.backend import Backend
from perdure.control.waits import polling
from perdure.core.errors import Refused
from perdure.core.interrupts import InterruptKind
from perdure.core.text import parse_json
from perdure.core.types.status import Interrupt, State, Status
from perdure.engine.loader.targets import Target
from perdure.engine.progress import Progress

T = TypeVar("T")

SHORT_SLEEP_SECONDS = 60
"""A command stays with a thread that will wake within this."""


def login_name() -> str | None:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


@asynccontextmanager
async def own_worker(
    backend: Backend, target: Target, graph: object, thread_id: str, screen: Screen
) -> AsyncIterator["asyncio.Future[None]"]:
    """A worker for the length of one command. It shows the progress of that command's thread."""
    from perdure.worker import serve

    def observe(progress: Progress) -> None:
        if progress.thread == thread_id:
            screen.progress(progress)

    async with serve(
        backend, [target.served(graph, backend.settings.build_id)], observe=observe, long_lived=False
    ) as broken:
        yield broken


async def follow(thread: Thread, screen: Screen, broken: "asyncio.Future[None] | None" = None) -> Exit:
    """`broken` is from `own_worker`."""
    try:
        while True:
            with screen.working():
                status = await unless(broken, _through_short_sleeps(thread, screen))
            if not (screen.is_interactive and await _ask(thread, status, screen)):
                break
    except asyncio.CancelledError:
        screen.note(
            f"\nStopped. Nothing is lost: `perdure run --id {shlex.quote(thread.id)}` carries the thread on."
        )
        raise
    await show(thread, status, screen)
    return Exit.of(status.state)


async def show(thread: Thread, status: Status, screen: Screen) -> None:
    screen.status(status)
    if status.state is State.BLOCKED and not screen.as_json:
        reports.how_to_resolve(screen, thread.id, await thread.effects())
        for held in {
            q.value_json: json.loads(q.value_json)
            for q in await thread._unanswered()
            if q.kind is InterruptKind.BUDGET
        }.values():
            agent = f" --agent {shlex.quote(held['agent'])}" if held["agent"] else ""
            screen.hint(
                "Set a new total with", f"perdure budget {shlex.quote(thread.id)}{agent} --{held['kind']} N"
            )


async def _through_short_sleeps(thread: Thread, screen: Screen) -> Status:
    told = None
    async for _ in polling():
        status = await thread.wait()
        is_asleep = status.state is State.WAITING and not status.interrupts and not status.callbacks
        if not (
            is_asleep and status.wakes_at and status.wakes_at.timestamp() < time.time() + SHORT_SLEEP_SECONDS
        ):
            break
        if told != status.reason and not screen.as_json:
            screen.note(told := status.reason or "")
    return status


async def unless(broken: "asyncio.Future[None] | None", wanted: Awaitable[T]) -> T:
    task = asyncio.ensure_future(wanted)
    try:
        watched: list[asyncio.Future[Any]] = [task, broken] if broken else [task]
        await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        if broken and broken.done():
            broken.result()
        return await task
    finally:
        task.cancel()


async def _ask(thread: Thread, status: Status, screen: Screen) -> bool:
    """False if there is nothing to ask, or the person leaves it for later."""
    try:
        if status.state is State.PAUSED:
            screen.prompt(f"\n{status.reason} Go on? [Y/n] ")
            line = await read_line()
            if line is None or line.lower() not in ("", "y", "yes"):
                return False
            await thread.resume(by=login_name())
        elif not status.interrupts:
            return False
        elif status.state is State.WAITING and status.interrupts[0].is_approval:
            return await _ask_approval(thread, status.interrupts[0], screen)
        elif status.state is State.WAITING:
            screen.question(status.interrupts[0])
            screen.prompt("Answer (text or JSON; leave empty to answer later): ")
            if not (line := await read_line()):
                return False
            await thread.answer(status.interrupts[0].id, _typed(line), by=login_name())
        else:
            return False
    except Refused as refusal:
        screen.error(refusal.reason)
    return True


async def _ask_approval(thread: Thread, question: Interrupt, screen: Screen) -> bool:
    policy = question.value["policy"]
    if policy["role"] or policy["not_requester"] or policy["approvers"] > 1:
        return False  # the person at this terminal is not enough
    screen.question(question)
    screen.prompt("Approve? (y, n, or JSON with the arguments to change; leave empty to decide later): ")
    if not (line := await read_line()):
        return False
    by = login_name() or ""
    if line.lower() in ("y", "yes"):
        await thread.approve(question.id, by=by)
    elif line.lower() in ("n", "no"):
        screen.prompt("Reason: ")
        await thread.reject(question.id, by=by, reason=await read_line() or None)
    elif isinstance(edits := _typed(line), dict) and edits:
        await thread.approve(question.id, by=by, arguments=edits)
    return True


def _typed(line: str) -> object:
    try:
        return parse_json(line, "The answer")
    except Refused:
        if line.startswith(("{", "[")):
            raise  # meant as JSON, so passing it on as text would be a wrong answer
        return line


async def read_line() -> str | None:
    """From the terminal, without blocking the loop that nodes run on. None at the end of input."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sys.stdin)
    data = os.read(sys.stdin.fileno(), 2**16)
    if not data:
        print()
    return data.decode(errors="replace").strip() if data else None
