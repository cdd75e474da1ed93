"""What `worker`, `serve` and `dev` do."""

import asyncio
import gc
import os
import secrets
import shlex
import socket
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from perdure.cli.flows import connect
from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit
from perdure.control.backend import Backend
from perdure.core.errors import Refused
from perdure.core.settings import Settings, load_settings
from perdure.engine.loader.project import Project
from perdure.engine.loader.targets import Target, resolve

if TYPE_CHECKING:
    from perdure.gateway.options import Options

PORT = 8420


async def work(
    screen: Screen, specs: Sequence[str], ignore: Sequence[str], settings: Mapping[str, Any]
) -> int:
    async with _Process(screen) as process:
        names = await process.start(resolve(specs, ignore), settings)
        screen.note(f"Worker ready: {', '.join(names)}", "bold green")
        return await process.until_stopped()


async def serve(screen: Screen, specs: Sequence[str], ignore: Sequence[str], host: str, port: int) -> int:
    from perdure.gateway import options, server

    targets = resolve(specs, ignore) if specs else []
    if not specs and (project := Project.here()):
        project.report_unhonoured(ignore)
        project.apply_env()
    chosen = options.read_options(load_settings(), targets[0].config if targets else None)
    chosen.require_credentials()
    async with _Process(screen) as process:
        listener = process.enter_context(server.listen(host, port, chosen))
        if names := await process.start(targets, {}):
            screen.note(f"Worker ready: {', '.join(names)}", "bold green")
        screen.note(f"Gateway ready: {await process.open_gateway(listener, chosen)}", "bold green")
        return await process.until_stopped()


async def dev(
    screen: Screen,
    specs: Sequence[str],
    ignore: Sequence[str],
    host: str,
    port: int | None,
    temporal_port: int,
) -> int:
    from perdure.gateway import options, server

    targets, settings = resolve(specs, ignore), load_settings()
    token = settings.token or _token_of_home(settings)
    chosen = options.read_options(settings.model_copy(update={"token": token}), targets[0].config)
    try:
        listener = server.listen(host, PORT if port is None else port, chosen)
    except Refused:
        listener = server.listen(host, port or 0, chosen)
    async with _Process(screen) as process:
        process.enter_context(listener)
        names = await process.start(targets, {}, temporal_port)
        address = await process.open_gateway(listener, chosen)
        screen.note(f"AG-UI       {address}/agui/{quote(names[0], safe='')}")
        # A token of the user's own may be in use elsewhere, so it stays out of the log.
        link = f"{address}/, with PERDURE_TOKEN" if settings.token else f"{address}/#token={token}"
        screen.note(f"Sign in     {link}", "bold")
        screen.note(f"Worker ready: {', '.join(names)}", "bold green")
        screen.note(f"In another terminal: perdure start {shlex.quote(names[0])} --input JSON --wait")
        return await process.until_stopped()


def _token_of_home(settings: Settings) -> str:
    """It is kept, so that a browser stays signed in across restarts."""
    with open(
        settings.made_home() / "token", "a+", opener=lambda path, flags: os.open(path, flags, 0o600)
    ) as file:
        file.seek(0)
        if not (token := file.read().strip()):
            file.write(token := secrets.token_urlsafe(32))
    return token


class _Process(AsyncExitStack):
    """The parts that one command keeps up."""

    _backend: Backend

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen
        self._breaks: list[asyncio.Future[None]] = []

    async def start(
        self, targets: Sequence[Target], settings: Mapping[str, Any], temporal_port: int | None = None
    ) -> list[str]:
        """Connect, and be a worker for `targets` if there are any. Returns their names."""
        loaded, screen = [(target, target.load()) for target in targets], self._screen
        client = await self.enter_async_context(await connect(apply_env=False, **settings))
        backend = self._backend = client._backend
        graphs = [target.served(graph, backend.settings.build_id) for target, graph in loaded]
        if (port := backend.settings.metrics_port) is not None:
            self._open_metrics(port)
        await backend.warm_up(ui=temporal_port is not None, port=temporal_port or 0)
        if graphs:
            from perdure import worker

            working = worker.serve(
                backend,
                graphs,
                observe=lambda each: screen.progress(each, with_thread=True),
                drain=backend.settings.drain_seconds,
            )
            self._breaks.append(await self.enter_async_context(working))
        await self._describe(wants_ui=temporal_port is not None)
        return [graph.name for graph in graphs]

    def _open_metrics(self, port: int) -> None:
        from perdure.control import metrics

        backend = self._backend

        def is_ready() -> bool:
            """It does not wait for the nodes' loop, which may be blocked in a worker that is well."""
            return bool(self._breaks) and all(asyncio.run(backend.health()).values())

        serving = metrics.serving(backend.database, backend.settings.metrics_host, port, is_ready)
        self._screen.note(f"Metrics     {self.enter_context(serving)}")

    async def open_gateway(self, listener: socket.socket, options: "Options") -> str:
        from perdure.gateway import server

        backend = self._backend
        target = None if backend.server else await backend.target()
        serving = server.serving(listener, backend.settings, target, options, backend.graphs)
        self._breaks.append(await self.enter_async_context(serving))
        return server.address_of(listener)

    async def until_stopped(self) -> int:
        # A workflow that leaves the cache is old garbage, which start-up's thresholds would let pile up.
        gc.freeze()
        gc.set_threshold(10_000, 2, 2)
        try:
            for broken in (await asyncio.wait(self._breaks, return_when=asyncio.FIRST_COMPLETED))[0]:
                broken.result()
        except asyncio.CancelledError:
            if self._backend.graphs:
                self._screen.note(
                    f"Draining: running tasks have up to {self._backend.settings.drain_seconds:g} s."
                )
            raise
        return Exit.DONE

    async def _describe(self, *, wants_ui: bool) -> None:
        backend, server, note = self._backend, self._backend.server, self._screen.note
        note(f"Temporal    {(await backend.target())['target_host']}{' (embedded)' if server else ''}")
        if server and (server.ui or wants_ui):
            note(f"Its UI      {server.ui or 'off: the server was already up. Start `dev` first'}")
        note(f"Database    {backend.database.name}")
        note(f"Task queue  {backend.settings.task_queue}")
        if backend.graphs and (name := backend.settings.deployment) and (build := backend.settings.build_id):
            note(f"Deployment  {name}, build {build}. It takes new threads after:")
            flags = f"--deployment-name {shlex.quote(name)} --build-id {shlex.quote(build)}"
            note(f"            temporal worker deployment set-current-version {flags}")
