"""`POST /agui/GRAPH`."""

from contextlib import suppress
from typing import Annotated, Any

from ag_ui.core import RunAgentInput, RunErrorEvent
from fastapi import APIRouter, Header, Request, Response

from perdure.core.errors import PerdureError
from perdure.core.types.status import State
from perdure.gateway import replies
from perdure.gateway.agui.acting import Actor, Declined
from perdure.gateway.agui.planning import forwarded
from perdure.gateway.agui.streaming import Numbering, Stream, started
from perdure.gateway.auth import callers
from perdure.gateway.context import Anyone, in_path
from perdure.gateway.rest.reads import EVENT_STREAM

router = APIRouter(tags=["AG-UI"])


@router.post("/agui/{graph}", response_class=Response, responses=EVENT_STREAM)
async def run_agent(
    request: Request,
    visitor: Anyone,
    graph: str,
    body: RunAgentInput,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """Start, answer or watch a thread. The same runId again attaches, and Last-Event-ID rejoins."""
    seen = replies.last_event_id(last_event_id)
    try:
        at, run = await Actor(visitor, in_path(graph), body).run(is_rejoining=bool(seen))
    except Declined as declined:
        told = [
            started(body.thread_id, body.run_id),
            RunErrorEvent(message=declined.reason, code=declined.code),
        ]
        return Response(Numbering().frames(told), media_type="text/event-stream")
    stream = Stream(at, body.run_id, run, seen or 0)

    async def cancel(_: Any) -> None:
        with suppress(PerdureError):
            now = await at.thread.status()
            if not stream.has_ended and not now.interrupts and now.state in (State.RUNNING, State.WAITING):
                await at.thread.cancel(by=at.caller.name, reason="Its viewer left")

    has_acted = bool(run.turn or body.resume) and callers.may_steer(at.caller, at.record)
    wanted = forwarded(body).get("cancelOnDisconnect", request.app.state.options.cancel_on_disconnect)
    return replies.stream(request, stream.chunks(), cancel if wanted is True and has_acted else None)
