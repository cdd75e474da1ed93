"""What routes are given: the client, the caller, and a thread that the caller may reach."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, HTTPException, Path, Request

from perdure.client import Client, Thread
from perdure.control.backend import Backend
from perdure.core.errors import Unknown
from perdure.core.settings import Settings
from perdure.core.types.thread import ThreadRecord
from perdure.core.validation import StartRequest as Start
from perdure.core.validation import checked_name
from perdure.gateway.auth import callers
from perdure.gateway.auth.callers import Caller
from perdure.storage.tables import threads
from perdure.temporal.connection import configured_target

IDENTITY = "langgraph_auth_user_id"
"""The configurable key in which nodes find the thread's owner, as they do on LangGraph's own server."""


class Connection:
    """The client that was given, or else one made at the first request, as a mounted app has no lifespan."""

    def __init__(self, settings: Settings, given: Client | None) -> None:
        self._settings, self._is_own, self._opening = settings, given is None, asyncio.Lock()
        self._client = given and Client(given._backend, _typed=False)

    async def client(self) -> Client:
        async with self._opening:
            if self._client is None:
                self._client = Client(await Backend.open(self._settings, configured_target()), _typed=False)
        return self._client

    async def close(self) -> None:
        if self._is_own and self._client:
            await self._client.close()
            self._client = None


@dataclass(frozen=True)
class Visitor:
    client: Client
    caller: Caller

    async def find(self, thread_id: str) -> ThreadRecord | None:
        checked_name("thread id", thread_id)
        return await self.client._database.read(lambda session: threads.find(session, thread_id))

    def require_operator(self, to_do: str = "do that") -> None:
        if not callers.is_operator(self.caller):
            raise HTTPException(403, f"Only the role {callers.OPERATOR!r} may {to_do}.")

    def reach(self, thread_id: str, record: ThreadRecord | None) -> "Reached":
        if record is None or not callers.may_read(self.caller, record):
            raise Unknown(f"There is no thread {thread_id!r}, or it is not yours.")
        return Reached(self.client, self.caller, record, self.client.thread(thread_id))

    def config_for(self, thread_id: str, given: dict[str, Any] | None) -> dict[str, Any]:
        """With the caller's name in place of any identity that `given` claims."""
        config = Start(thread_id, "graph", {}, None, given).options.config
        kept = {k: v for k, v in config["configurable"].items() if not k.startswith("langgraph_auth")}
        return {**config, "configurable": {**kept, IDENTITY: self.caller.name}}


@dataclass(frozen=True)
class Reached(Visitor):
    record: ThreadRecord
    thread: Thread

    def require_steering(self) -> None:
        if not callers.may_steer(self.caller, self.record):
            raise HTTPException(403, "Only the thread's owner or an operator may do that.")


def in_path(segment: str) -> str:
    return unquote(segment)


async def _visitor(request: Request) -> Visitor:
    return Visitor(await request.app.state.connection.client(), request.user)


Anyone = Annotated[Visitor, Depends(_visitor)]
ThreadId = Annotated[str, Path(description="The thread's id, percent-encoded.")]


async def _operator(visitor: Anyone) -> Visitor:
    visitor.require_operator()
    return visitor


async def _readable(visitor: Anyone, id: ThreadId) -> Reached:
    return visitor.reach(in_path(id), await visitor.find(in_path(id)))


Readable = Annotated[Reached, Depends(_readable)]


async def _steerable(reached: Readable) -> Reached:
    reached.require_steering()
    return reached


async def _operable(reached: Readable) -> Reached:
    reached.require_operator()
    return reached


Operator = Annotated[Visitor, Depends(_operator)]
Steerable = Annotated[Reached, Depends(_steerable)]
Operable = Annotated[Reached, Depends(_operable)]
