"""A thread's workflow, as a client deals with it: starting it, signalling it, noticing that it is gone."""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from perdure.control.backend import Backend
from perdure.core.errors import Refused, Unavailable
from perdure.core.messages import WORKFLOW, Start, graph_queue
from perdure.core.text import brief
from perdure.core.types.status import ENDED, State
from perdure.storage.database import Session
from perdure.storage.tables import threads
from perdure.storage.tables.threads import Stage, ThreadRecord
from perdure.temporal import visibility
from perdure.threads import requests

logger = logging.getLogger("perdure")

LAUNCH_SECONDS = 30
"""A thread that Temporal has not heard of after this long was left by a client that died."""
_TIMEOUT = timedelta(seconds=10)
_MEMO = "perdure_execution"
_ABSENT = "Temporal has no workflow for it."
_CANCELLING = "Temporal has been asked to cancel it."


class Executions:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._quiet_until = 0.0

    async def launch(self, thread: ThreadRecord, *, replace: bool) -> None:
        """Start the workflow, unless it runs already. `replace`: an ended execution may still be closing."""
        client = await self._backend.temporal()
        try:
            if not await self._start(client, thread, WorkflowIDConflictPolicy.FAIL):
                running = await client.get_workflow_handle(thread.id).describe(rpc_timeout=_TIMEOUT)
                if await running.memo_value(_MEMO, None) != thread.execution.number:
                    if not replace:
                        raise Refused(
                            f"Conflict: Temporal is already running a workflow with the id {thread.id!r}, "
                            "which this database does not know. Choose another id."
                        )
                    await self.closed(thread.id, running.run_id)
                    await self._start(client, thread, WorkflowIDConflictPolicy.TERMINATE_EXISTING)
        except RPCError as error:
            raise _unavailable("start the thread", error) from error
        await self._backend.database.write(lambda session: threads.mark_launched(session, thread.execution))

    async def signal(self, thread_id: str, name: str, body: dict[str, str]) -> bool:
        """False if the workflow is not open. A cancel goes as Temporal's own, to show as one there."""
        handle = (await self._backend.temporal()).get_workflow_handle(thread_id)
        try:
            if name != "cancel":
                await handle.signal(name, body, rpc_timeout=_TIMEOUT)
            elif (await handle.describe(rpc_timeout=_TIMEOUT)).close_time:
                return False
            else:
                await handle.cancel(rpc_timeout=_TIMEOUT)
        except RPCError as error:
            if error.status is RPCStatusCode.NOT_FOUND:
                return False
            raise _unavailable("take the signal", error) from error
        return True

    async def closed(self, thread_id: str, run_id: str | None = None) -> None:
        """Give an ended thread's workflow the moment it needs to close."""
        handle = (await self._backend.temporal()).get_workflow_handle(thread_id, run_id=run_id)
        with suppress(TimeoutError, WorkflowFailureError, RPCError):
            await asyncio.wait_for(handle.result(), 2)

    async def verified(self, thread: ThreadRecord, *, trust_absence: bool = False) -> ThreadRecord:
        """The thread, marked as failed if its workflow was terminated. Best effort.

        A workflow that Temporal does not know at all may mean only that this client is pointed at
        another cluster. That fails the thread only with `trust_absence`, or if it never began.
        """
        launching = thread.stage is Stage.REGISTERED and time.time() < thread.updated_at + LAUNCH_SECONDS
        if thread.state in ENDED or launching or time.monotonic() < self._quiet_until:
            return thread
        try:
            fate = await self._fate(thread)
            if fate is _ABSENT and not trust_absence and thread.stage is not Stage.REGISTERED:
                return thread
        except (Unavailable, RPCError) as error:
            self._quiet_until = time.monotonic() + 30
            logger.warning("%s This status is the database's alone.", error)
            return thread
        if fate is _CANCELLING:
            return await self._backend.database.write(lambda session: _note_cancellation(session, thread))
        return await self.write_off(thread, fate) if fate else thread

    async def write_off(self, thread: ThreadRecord, fate: str) -> ThreadRecord:
        database = self._backend.database
        await database.write(lambda session: threads.end(session, thread.execution, State.FAILED, fate))
        return await database.read(lambda session: threads.get(session, thread.id))

    async def _fate(self, thread: ThreadRecord) -> str | None:
        """What became of the workflow, if it is no longer open or is being cancelled."""
        client = await self._backend.temporal_if_up()
        if client is None:
            return None
        handle = client.get_workflow_handle(thread.id)
        try:
            seen = await handle.describe(rpc_timeout=timedelta(seconds=3))
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return _ABSENT
        status = seen.status
        if status in (None, WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
            is_news = seen.raw_description.workflow_extended_info.cancel_requested and not thread.is_ending
            return _CANCELLING if is_news else None
        try:
            await handle.result(follow_runs=False)
        except WorkflowFailureError as error:
            how = "was terminated" if status is WorkflowExecutionStatus.TERMINATED else "ended"
            return f"Its workflow {how} in Temporal: {brief(str(error.cause))}"
        return "Its workflow ended in Temporal without recording a result in this database."

    async def _start(self, client: Client, thread: ThreadRecord, policy: WorkflowIDConflictPolicy) -> bool:
        start = Start(
            graph=thread.graph, execution=thread.execution, lease_seconds=self._backend.settings.lease_seconds
        )
        queue, backend = graph_queue(thread.task_queue, thread.graph), self._backend
        is_indexed = await backend.visibility.look(client)
        try:
            await client.start_workflow(
                WORKFLOW,
                start,
                id=thread.id,
                task_queue=queue,
                id_conflict_policy=policy,
                task_timeout=start.task_timeout,
                search_attributes=visibility.of_a_start(thread.graph) if is_indexed else None,
                memo={_MEMO: thread.execution.number},
                rpc_timeout=_TIMEOUT,
                # An eager start would pass over the deployment's current version.
                request_eager_start=backend.serves(queue) and backend.settings.deployment is None,
            )
        except WorkflowAlreadyStartedError:
            return False
        except RPCError as error:
            if not is_indexed or "search attribute" not in error.message.lower():
                raise
            backend.visibility.is_on = False  # they have just been removed
            return await self._start(client, thread, policy)
        return True


def _note_cancellation(session: Session, thread: ThreadRecord) -> ThreadRecord:
    """The workflow would do this itself, but it needs a worker."""
    if threads.live(session, thread.execution, lock=True):
        requests.take_cancellation(session, thread.id, uuid.uuid4().hex)
    return threads.get(session, thread.id)


def _unavailable(action: str, error: RPCError) -> Unavailable:
    return Unavailable(
        f"Temporal did not {action}: {brief(error.message)}. Check the server, then try again."
    )
