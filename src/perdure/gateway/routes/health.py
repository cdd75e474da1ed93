"""Health checks. They need no token, so they tell no more than yes or no."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response

from perdure._errors import PerdureError
from perdure.gateway.context import Connection
from perdure.gateway.replies import reply

router = APIRouter(tags=["health"])

PATIENCE_SECONDS = 3


@router.get("/healthz", response_model=dict[str, bool])
async def is_alive() -> Response:
    return reply({"alive": True})


@router.get("/readyz", response_model=dict[str, bool], responses={503: {"model": dict[str, bool]}})
async def is_ready(request: Request) -> Response:
    """Whether the database and Temporal answer."""
    connection: Connection = request.app.state.connection

    async def database() -> bool:
        return bool(await (await connection.client())._database.read(lambda session: session.row("SELECT 1")))

    async def temporal() -> bool:
        return await (await connection.client())._backend.is_temporal_healthy()

    found = await asyncio.gather(_passes(database), _passes(temporal))
    return reply({"database": found[0], "temporal": found[1]}, 200 if all(found) else 503)


async def _passes(check: Callable[[], Awaitable[bool]]) -> bool:
    try:
        return await asyncio.wait_for(check(), PATIENCE_SECONDS)
    except (PerdureError, TimeoutError):
        return False
