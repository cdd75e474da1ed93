"""Routes that span threads. Each list has only what its caller may see."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response

from perdure.core.errors import Invalid
from perdure.core.types.status import Pruned, State
from perdure.core.types.thread import ThreadRecord
from perdure.core.validation import checked_name
from perdure.gateway.auth import callers
from perdure.gateway.auth.callers import Caller
from perdure.gateway.context import Anyone, Operator
from perdure.gateway.replies import reply
from perdure.gateway.rest import bodies
from perdure.gateway.rest.bodies import CountedPage, Cursor, Limit, Page, Summary, as_cursor, from_cursor
from perdure.storage.database import Session
from perdure.storage.tables import catalogue, inbox, threads
from perdure.threads.status import moment

router = APIRouter(tags=["lists"])


@router.get("/me", response_model=Caller)
async def who_am_i(visitor: Anyone) -> Response:
    return reply(visitor.caller)


@router.get("/graphs", response_model=list[bodies.Graph])
async def list_graphs(visitor: Anyone) -> Response:
    """Those that workers on the task queue have served."""
    backend = visitor.client._backend
    queue = backend.settings.task_queue
    found = await backend.database.read(lambda session: catalogue.every(session, queue))
    served = await asyncio.gather(*(backend.is_served(queue, each.name) for each in found))
    return reply(
        [
            bodies.Graph(
                each.name, dict(each.shape.fields or {}) or None, list(each.shape.required), is_served
            )
            for each, is_served in zip(found, served, strict=True)
        ]
    )


@router.get("/threads", response_model=Page[Summary])
async def list_threads(
    visitor: Anyone,
    state: State | None = None,
    graph: str | None = None,
    owner: str | None = None,
    metadata: Annotated[
        list[str] | None, Query(max_length=20, description="NAME=VALUE. All must match.")
    ] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Response:
    """Newest first."""
    if not all("=" in entry for entry in metadata or ()):
        raise Invalid("Write each metadata filter as NAME=VALUE.")
    entries, before = dict(entry.split("=", 1) for entry in metadata or ()), from_cursor(cursor, float, str)
    graph = checked_name("graph name", graph) if graph else None
    owner = checked_name("owner's name", owner) if owner else None
    if reader := callers.as_reader(visitor.caller):
        if owner not in (None, reader.name):
            return reply(Page([], None))
        owner = reader.name

    def read(session: Session) -> Page[Summary]:
        found = threads.newest(session, state, graph, limit + 1, owner=owner, metadata=entries, before=before)
        last = found[limit - 1] if len(found) > limit else None
        following = as_cursor((last.info.created_at, last.id)) if last else None
        return Page([_summary(session, each) for each in found[:limit]], following)

    return reply(await visitor.client._database.read(read))


@router.get("/inbox", response_model=CountedPage[inbox.Item])
async def list_inbox(
    visitor: Anyone, thread: str | None = None, limit: Limit = 50, cursor: Cursor = None
) -> Response:
    """Open questions, approvals, blocked effects and spent budgets, oldest first."""
    reader, after = callers.as_reader(visitor.caller), from_cursor(cursor, float, str, str)
    thread = checked_name("thread id", thread) if thread else None
    items, total, last = await visitor.client._database.read(
        lambda s: inbox.page(s, reader, thread, after, limit)
    )
    return reply(CountedPage(items, as_cursor(last), total))


@router.put("/retention", status_code=204)
async def set_retention(visitor: Operator, body: bodies.Retention) -> None:
    await visitor.client.set_retention(body.threads, keys=body.keys)


@router.post("/prune", response_model=Pruned)
async def prune(visitor: Operator, body: bodies.Prune) -> Response:
    return reply(await visitor.client.prune(**dict(body)))


def _summary(session: Session, thread: ThreadRecord) -> Summary:
    return Summary(
        **{name: getattr(thread, name) for name in ("id", "graph", "state", "reason", "owner", "turn")},
        metadata=threads.read_metadata(session, thread.id),
        created_at=moment(thread.info.created_at),
        updated_at=moment(thread.updated_at),
    )
