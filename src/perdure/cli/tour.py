"""`perdure demo`: real processes, a real SIGKILL, and a count taken at the service."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from perdure.cli.output.follow import login_name, read_line, unless
from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit
from perdure.client import Client, Thread
from perdure.control.backend import Backend
from perdure.control.waits import polling
from perdure.core.errors import Unavailable
from perdure.core.settings import load_settings
from perdure.core.types.status import State
from perdure.demo.desk import help_desk

T = TypeVar("T")

LEASE_SECONDS = 2


async def tour(screen: Screen, ask: bool) -> int:
    """It uses a folder and a server of its own, whatever the environment selects."""
    with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder, help_desk() as (url, tickets):
        settings = load_settings(home=folder).model_copy(
            update={"database_url": None, "task_queue": "perdure"}
        )
        async with Client(await Backend.open(settings, None)) as client:
            environ = {
                name: value
                for name, value in os.environ.items()
                if not name.startswith(("PERDURE_", "TEMPORAL_"))
            }
            environ |= {
                "DEMO_DESK_URL": url,
                "PERDURE_HOME": folder,
                "PERDURE_LEASE_SECONDS": str(LEASE_SECONDS),
                "TEMPORAL_ADDRESS": (await client._backend.target())["target_host"],
                "TEMPORAL_CONFIG_FILE": str(Path(folder) / "no-profiles.toml"),
            }
            with ExitStack() as stack:
                screen.heading("1. A help desk is up. It does not deduplicate: every request files a ticket.")
                first = stack.enter_context(_Worker.started({**environ, "PERDURE_CRASH_AT": "after_call"}))
                screen.heading(
                    f"2. Worker A (pid {first.pid}) runs the ticket flow, which asks for approval."
                )
                thread = await client.start("ticket", {"title": "VPN down"}, id="demo")
                [question] = (await first.during(screen, thread.wait())).interrupts
                screen.question(question)
                if ask and not await _agrees(screen):
                    await thread.reject(question.id, by=login_name() or "you")
                    await first.during(screen, thread.wait())
                    screen.heading(f"Rejected. Tickets at the desk: {len(tickets)}.")
                    return Exit.DONE
                await thread.approve(question.id, by=login_name() or "you")

                await first.killed()
                screen.heading(
                    "3. Approved. Worker A filed the ticket, and was killed (SIGKILL) before it could say so."
                )
                screen.say(f"   Tickets at the desk: {len(tickets)}. {await _ledger(thread)}")
                screen.say(
                    "   The checkpoint says that the node has not run. Running it again would file a second."
                )

                second = stack.enter_context(_Worker.started(environ))
                screen.heading(
                    f"4. Worker B (pid {second.pid}) takes over, and asks the desk before it sends anything."
                )
                status = await second.during(screen, thread.wait())
                screen.say(f"   {await _ledger(thread)}")
                screen.heading(f"5. The thread is {status.state}, on one approval. Tickets: {len(tickets)}.")
                return Exit.DONE if status.state is State.COMPLETED and len(tickets) == 1 else Exit.FAILED


async def _agrees(screen: Screen) -> bool:
    screen.prompt("Approve? [Y/n] ")
    line = await read_line()
    return line is not None and line.lower() in ("", "y", "yes")


async def _ledger(thread: Thread) -> str:
    [effect] = await thread.effects()
    if effect.receipt is None:
        return f"The ledger has the intent to {effect.name}, and no receipt."
    return f"The ledger now has the receipt for {effect.receipt['number']}. {effect.note or ''}"


class _Worker:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self._process, self._log, self.pid = process, log, process.pid

    @classmethod
    @contextmanager
    def started(cls, environ: dict[str, str]) -> Iterator["_Worker"]:
        home = Path(environ["PERDURE_HOME"])
        command = [sys.executable, "-m", "perdure", "worker", "perdure.demo.ticket:graph"]
        with (
            (home / "workers.log").open("w") as log,
            subprocess.Popen(
                command, cwd=home, env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            ) as process,
        ):
            try:
                yield cls(process, home / "workers.log")
            finally:
                process.kill()

    async def during(self, screen: Screen, wanted: Awaitable[T]) -> T:
        watch = asyncio.ensure_future(self._ended(expected=None))
        try:
            with screen.working():
                return await unless(watch, wanted)
        finally:
            watch.cancel()

    async def killed(self) -> None:
        await self._ended(expected=-signal.SIGKILL)

    async def _ended(self, expected: int | None) -> None:
        async for _ in polling():
            if self._process.poll() is not None:
                break
        if self._process.returncode != expected:
            raise Unavailable(f"The demo's worker stopped: {self._log.read_text(errors='replace').strip()}")
