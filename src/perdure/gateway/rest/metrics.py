"""Prometheus metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import PlainTextResponse

from perdure.control.metrics import registry
from perdure.gateway.auth.callers import MONITOR
from perdure.gateway.context import Anyone

router = APIRouter(tags=["health"])


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(visitor: Anyone) -> Response:
    """For the roles `monitor` and `operator`."""
    if MONITOR not in visitor.caller.roles:
        visitor.require_operator(f"read the metrics, beside the role {MONITOR!r}")
    database = visitor.client._database
    text = await database.offload(lambda: generate_latest(registry(database)))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
