"""Routes that start a thread, or change its course. Each replies with its status."""

import uuid

from fastapi import APIRouter, Response

from perdure.core.errors import Refused
from perdure.core.types.limits import Budget, read_as
from perdure.core.types.status import Status
from perdure.gateway.auth import callers
from perdure.gateway.context import Anyone, Operable, Reached, Steerable
from perdure.gateway.replies import reply
from perdure.gateway.rest import bodies
from perdure.gateway.rest.reads import status_of

router = APIRouter(prefix="/threads", tags=["steering"])

_FOR_OPERATORS = ("context", "config", "budget", "deadline", "timers")
"""A graph may take identity from the first two. The rest would override perdure.toml's limits and roles."""


@router.post("", response_model=Status, status_code=201)
async def start(visitor: Anyone, body: bodies.NewThread) -> Response:
    """The caller owns the thread. The same request again attaches to it."""
    given = {name: value for name in _FOR_OPERATORS if (value := getattr(body, name)) is not None}
    if given:
        visitor.require_operator(f"set {', '.join(given)}")
    id = uuid.uuid4().hex if body.id is None else body.id
    if (taken := await visitor.find(id)) and not callers.may_steer(visitor.caller, taken):
        raise Refused(f"The id {id!r} is taken. Choose another.")
    config = given["config"] = visitor.config_for(id, body.config)
    if body.metadata:
        config["metadata"] = {**config.get("metadata", {}), **body.metadata}
    thread = await visitor.client.start(body.graph, body.input, id=id, by=visitor.caller.name, **given)
    return reply(await status_of(thread, visitor.caller), 201)


@router.post("/{id}/send", response_model=Status)
async def send(at: Steerable, body: bodies.Turn) -> Response:
    """Give it a new turn. The header `Perdure-Turn` has the turn's number."""
    turn = await at.thread.send(**dict(body), by=at.caller.name)
    return reply(await status_of(at.thread, at.caller), headers={"Perdure-Turn": str(turn)})


@router.post("/{id}/pause", response_model=Status)
async def pause(at: Steerable, body: bodies.Reason | None = None) -> Response:
    await at.thread.pause(by=at.caller.name, reason=body.reason if body else None)
    return await _status(at)


@router.post("/{id}/resume", response_model=Status)
async def resume(at: Steerable) -> Response:
    await at.thread.resume(by=at.caller.name)
    return await _status(at)


@router.post("/{id}/cancel", response_model=Status)
async def cancel(at: Steerable, body: bodies.Reason | None = None) -> Response:
    await at.thread.cancel(by=at.caller.name, reason=body.reason if body else None)
    return await _status(at)


@router.post("/{id}/retry", response_model=Status)
async def retry(at: Operable) -> Response:
    """For operators, because it would undo an operator's cancel, or a deadline."""
    await at.thread.retry()
    return await _status(at)


@router.post("/{id}/update", response_model=Status)
async def update(at: Operable, body: bodies.Update) -> Response:
    await at.thread.update(body.values, message=body.message, by=at.caller.name)
    return await _status(at)


@router.post("/{id}/compensate", response_model=Status)
async def compensate(at: Operable) -> Response:
    await at.thread.compensate(by=at.caller.name)
    return await _status(at)


@router.post("/{id}/callback", response_model=Status)
async def callback(at: Operable, body: bodies.Callback) -> Response:
    await at.thread.callback(body.name, body.value, by=at.caller.name)
    return await _status(at)


@router.post("/{id}/budget", response_model=Status)
async def set_budget(at: Operable, body: bodies.NewBudget) -> Response:
    await at.thread.set_budget(read_as(Budget, body.budget), agent=body.agent, by=at.caller.name)
    return await _status(at)


@router.post("/{id}/deadline", response_model=Status)
async def set_deadline(at: Operable, body: bodies.Deadline) -> Response:
    await at.thread.set_deadline(body.deadline, by=at.caller.name)
    return await _status(at)


@router.post("/{id}/fork", response_model=Status, status_code=201)
async def fork(at: Operable, body: bodies.Fork) -> Response:
    return reply(await status_of(await at.thread.fork(**dict(body), by=at.caller.name), at.caller), 201)


@router.delete("/{id}", status_code=204)
async def delete(at: Operable) -> None:
    await at.thread.delete()


async def _status(at: Reached) -> Response:
    return reply(await status_of(at.thread, at.caller))
