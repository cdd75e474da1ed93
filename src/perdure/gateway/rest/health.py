"""Health checks. They need no token, so they tell no more than yes or no."""

from fastapi import APIRouter, Request, Response

from perdure.core.errors import PerdureError
from perdure.gateway.context import Connection
from perdure.gateway.replies import reply

router = APIRouter(tags=["health"])


@router.get("/healthz", response_model=dict[str, bool])
async def is_alive() -> Response:
    return reply({"alive": True})


@router.get("/readyz", response_model=dict[str, bool], responses={503: {"model": dict[str, bool]}})
async def is_ready(request: Request) -> Response:
    """Whether the database and Temporal answer."""
    connection: Connection = request.app.state.connection
    try:
        found = await (await connection.client())._backend.health()
    except PerdureError:
        found = {"database": False, "temporal": False}
    return reply(found, 200 if all(found.values()) else 503)
