"""`perdure demo`: real processes, a real SIGKILL, and a count taken at the service."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from perdure.cli.app import command, option
from perdure.cli.arguments import login_name
from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit, unless_broken
from perdure.core.errors import Unavailable
from perdure.core.settings import load_settings
from perdure.core.types.status import Effect, State

if TYPE_CHECKING:
    from perdure.cli.invocation import Invocation

T = TypeVar("T")

LEASE_SECONDS = 2


@command(screen=lambda flags: Screen(), json_flag=False)
async def demo(
    cli: "Invocation", yes: Annotated[bool, option("--yes -y", "Approve without being asked.")] = False
) -> Exit:
    """Kill a worker mid-effect, and see one ticket."""
    from perdure.cli.prompts import confirm
    from perdure.client import Client
    from perdure.control.backend import Backend
    from perdure.demo.desk import help_desk

    # It uses a folder and a server of its own, whatever the environment selects.
    screen, folder = cli.screen, cli.enter_context(tempfile.TemporaryDirectory(prefix="perdure-demo-"))
    url, tickets = cli.enter_context(help_desk())
    settings = load_settings(home=folder).model_copy(update={"database_url": None, "task_queue": "perdure"})
    client = await cli.enter_async_context(Client(backend := await Backend.open(settings, None)))
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("PERDURE_", "TEMPORAL_"))} | {
        "DEMO_DESK_URL": url,
        "PERDURE_HOME": folder,
        "PERDURE_LEASE_SECONDS": str(LEASE_SECONDS),
        "TEMPORAL_ADDRESS": (await backend.target())["target_host"],
        "TEMPORAL_CONFIG_FILE": str(Path(folder) / "no-profiles.toml"),
    }

    screen.heading("1. A help desk is up. It does not deduplicate: every request files a ticket.")
    first = _Worker(cli, {**environ, "PERDURE_CRASH_AT": "after_call"})
    screen.heading(f"2. Worker A (pid {first.pid}) runs the ticket flow, which asks for approval.")
    thread = await client.start("ticket", {"title": "VPN down"}, id="demo")
    [approval] = (await first.during(thread.wait())).interrupts
    screen.interrupt(approval)
    if screen.is_interactive and not yes and not await confirm(screen, "Approve?"):
        await thread.reject(approval.id, by=login_name() or "you")
        await first.during(thread.wait())
        screen.heading(f"Rejected. Tickets at the desk: {len(tickets)}.")
        return Exit.DONE
    await thread.approve(approval.id, by=login_name() or "you")

    await first.ended(expected=-signal.SIGKILL)
    screen.heading("3. Approved. Worker A filed the ticket, and was killed (SIGKILL) before it could say so.")
    screen.say(f"   Tickets at the desk: {len(tickets)}. {_ledger(*await thread.effects())}")
    screen.say("   The checkpoint says that the node has not run. Running it again would file a second.")

    second = _Worker(cli, environ)
    screen.heading(f"4. Worker B (pid {second.pid}) takes over, and asks the desk before it sends anything.")
    status = await second.during(thread.wait())
    screen.say(f"   {_ledger(*await thread.effects())}")
    screen.heading(f"5. The thread is {status.state}, on one approval. Tickets: {len(tickets)}.")
    return Exit.DONE if status.state is State.COMPLETED and len(tickets) == 1 else Exit.FAILED


def _ledger(effect: Effect) -> str:
    if effect.receipt is None:
        return f"The ledger has the intent to {effect.name}, and no receipt."
    return f"The ledger now has the receipt for {effect.receipt['number']}. {effect.note or ''}"


class _Worker:
    """A `perdure worker` process for the demo's graph. It is killed when the command ends."""

    def __init__(self, cli: "Invocation", environ: dict[str, str]) -> None:
        home = Path(environ["PERDURE_HOME"])
        self._screen, self._log = cli.screen, home / "workers.log"
        log = cli.enter_context(self._log.open("w"))
        argv = [sys.executable, "-m", "perdure", "worker", "perdure.demo.ticket:graph"]
        self._process = cli.enter_context(
            subprocess.Popen(argv, cwd=home, env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        )
        cli.callback(self._process.kill)
        self.pid = self._process.pid

    async def during(self, wanted: Awaitable[T]) -> T:
        """Await `wanted` under a spinner, and fail if the worker stops first."""
        watch = asyncio.ensure_future(self.ended(expected=None))
        try:
            with self._screen.working():
                return await unless_broken(watch, wanted)
        finally:
            watch.cancel()

    async def ended(self, expected: int | None) -> None:
        """Wait for the process to end. Raises `Unavailable`, with its log, on any other exit code."""
        while self._process.poll() is None:
            await asyncio.sleep(0.05)
        if self._process.returncode != expected:
            raise Unavailable(f"The demo's worker stopped: {self._log.read_text(errors='replace').strip()}")
