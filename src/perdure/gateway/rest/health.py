"""Health checks and metrics. The checks need no token, so they say no more than yes or no."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import PlainTextResponse

from perdure.client import backend_of
from perdure.control import lists
from perdure.core.errors import PerdureError
from perdure.gateway.auth.callers import MONITOR
from perdure.gateway.context import Anyone, Connection
from perdure.gateway.replies import reply

router = APIRouter(tags=["health"])
closed_router = APIRouter(tags=["health"])


@router.get("/healthz", response_model=dict[str, bool])
async def is_alive() -> Response:
    return reply({"alive": True})


@router.get("/readyz", response_model=dict[str, bool], responses={503: {"model": dict[str, bool]}})
async def is_ready(request: Request) -> Response:
    """Report whether the database and Temporal answer."""
    connection: Connection = request.app.state.connection
    try:
        found = await backend_of(await connection.client()).health()
    except PerdureError:
        found = {"database": False, "temporal": False}
    return reply(found, 200 if all(found.values()) else 503)


@closed_router.get("/metrics", response_class=PlainTextResponse)
async def metrics(access: Anyone) -> Response:
    """Return Prometheus metrics, to the roles `monitor` and `operator`."""
    if MONITOR not in access.caller.roles:
        access.require_operator(f"read the metrics, beside the role {MONITOR!r}")
    return Response(await lists.metrics(access.backend), media_type=CONTENT_TYPE_PLAIN_0_0_4)
