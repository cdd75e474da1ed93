"""Routes that answer a thread's questions. Who decides is the caller, and no body can say otherwise."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from perdure.client import Thread
from perdure.core.interrupts import InterruptKind
from perdure.core.text import brief
from perdure.core.types.status import Status
from perdure.gateway.auth import callers
from perdure.gateway.context import Anyone, Operable, ThreadId, Visitor, in_path
from perdure.gateway.replies import reply
from perdure.gateway.rest import bodies
from perdure.gateway.rest.reads import status_of
from perdure.storage.tables import inbox, interrupts

router = APIRouter(prefix="/threads/{id}", tags=["answers"])


async def _asked(request: Request, visitor: Anyone, id: ThreadId) -> Thread:
    """Someone whom a question names may answer it, and sees nothing else of the thread."""
    record, reader = await visitor.find(id := in_path(id)), callers.as_reader(visitor.caller)
    body = await request.json() if await request.body() else None
    question_id = brief(str(body.get("interrupt_id"))) if isinstance(body, dict) else ""
    database = visitor.client._database
    if reader is None or not await database.read(lambda s: inbox.names(s, reader, id, question_id)):
        visitor.reach(id, record)
    if not InterruptKind.of(question_id).is_listed:
        visitor.require_operator("rule on an effect")
    return visitor.client.thread(id)


Asked = Annotated[Thread, Depends(_asked)]


@router.post("/answer", response_model=bodies.Decided)
async def answer(visitor: Anyone, thread: Asked, body: bodies.Answer) -> Response:
    await thread.answer(body.interrupt_id, body.value, **_as(visitor))
    return await _decided(thread, body.interrupt_id)


@router.post("/approve", response_model=bodies.Decided)
async def approve(visitor: Anyone, thread: Asked, body: bodies.Approval) -> Response:
    await thread.approve(body.interrupt_id, arguments=body.arguments, **_as(visitor))
    return await _decided(thread, body.interrupt_id)


@router.post("/reject", response_model=bodies.Decided)
async def reject(visitor: Anyone, thread: Asked, body: bodies.Rejection) -> Response:
    await thread.reject(body.interrupt_id, reason=body.reason, **_as(visitor))
    return await _decided(thread, body.interrupt_id)


@router.post("/resolve", response_model=Status)
async def resolve(at: Operable, body: bodies.Resolution) -> Response:
    """Record whether an unknown or conflicting effect happened."""
    receipt = {"receipt": body.receipt} if "receipt" in body.model_fields_set else {}
    await at.thread.resolve(body.effect, done=body.done, by=at.caller.name, **receipt)
    return reply(await status_of(at.thread, at.caller))


def _as(visitor: Visitor) -> dict[str, Any]:
    return {"by": visitor.caller.name, "roles": visitor.caller.roles}


async def _decided(thread: Thread, question_id: str) -> Response:
    question = await thread._database.read(lambda session: interrupts.find(session, thread.id, question_id))
    return reply(bodies.Decided(is_open=bool(question and question.is_open)))
