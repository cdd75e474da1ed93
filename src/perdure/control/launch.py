"""A thread's workflow, as a client deals with it: launching it, signalling it, awaiting its close."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio.client import WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from perdure.control.backend import Backend
from perdure.core.errors import Refused, Unavailable
from perdure.core.lifecycle import Trigger
from perdure.core.messages import WORKFLOW, Start, graph_queue
from perdure.core.text import brief
from perdure.core.types.thread import ThreadRecord
from perdure.temporal import visibility
from perdure.threads import transitions

_TIMEOUT = timedelta(seconds=10)
_MEMO = "perdure_execution"


async def start(backend: Backend, thread: ThreadRecord, *, replace: bool) -> None:
    """Launch the thread's execution, unless it runs already. `replace` ends an earlier one's workflow."""
    client = await backend.temporal()
    try:
        if not await _start(backend, thread, WorkflowIDConflictPolicy.FAIL):
            running = await client.get_workflow_handle(thread.id).describe(rpc_timeout=_TIMEOUT)
            if await running.memo_value(_MEMO, None) != thread.execution.number:
                if not replace:
                    raise Refused(
                        f"Conflict: Temporal is already running a workflow with the id {thread.id!r}, "
                        "which this database does not know. Choose another id."
                    )
                await await_close(backend, thread.id, running.run_id)
                await _start(backend, thread, WorkflowIDConflictPolicy.TERMINATE_EXISTING)
    except RPCError as error:
        raise _unavailable("start the thread", error) from error
    await backend.database.write(transitions.apply, thread.execution, Trigger.LAUNCHED)


async def signal(backend: Backend, thread_id: str, name: str, body: dict[str, str]) -> bool:
    """Signal the workflow. False if it is not open. A cancel goes as Temporal's own, to show as one there."""
    handle = (await backend.temporal()).get_workflow_handle(thread_id)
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


async def await_close(backend: Backend, thread_id: str, run_id: str | None = None) -> None:
    """Give an ended thread's workflow the moment it needs to close."""
    handle = (await backend.temporal()).get_workflow_handle(thread_id, run_id=run_id)
    with suppress(TimeoutError, WorkflowFailureError, RPCError):
        await asyncio.wait_for(handle.result(), 2)


async def _start(backend: Backend, thread: ThreadRecord, policy: WorkflowIDConflictPolicy) -> bool:
    """False if a workflow with the thread's id is open."""
    client, graph = await backend.temporal(), thread.run.graph
    start = Start(graph=graph, execution=thread.execution, lease_seconds=backend.settings.lease_seconds)
    queue, is_indexed = graph_queue(thread.info.task_queue, graph), await backend.visibility.look(client)
    try:
        await client.start_workflow(
            WORKFLOW,
            start,
            id=thread.id,
            task_queue=queue,
            id_conflict_policy=policy,
            task_timeout=start.task_timeout,
            search_attributes=visibility.of_a_start(graph) if is_indexed else None,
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
        return await _start(backend, thread, policy)
    return True


def _unavailable(action: str, error: RPCError) -> Unavailable:
    cause = brief(error.message)
    return Unavailable(f"Temporal did not {action}: {cause}. Check the server, then try again.")
