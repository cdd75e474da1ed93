"""Noticing that an open thread's workflow is gone or cancelled, and recording that in the database."""

import logging
import time
import uuid
from datetime import timedelta

from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from perdure.control import launch
from perdure.control.backend import Backend
from perdure.core.errors import PerdureError, Unavailable
from perdure.core.lifecycle import Stage, Trigger
from perdure.core.text import brief
from perdure.core.types.status import ENDED
from perdure.core.types.thread import ThreadRecord
from perdure.storage.database import Session
from perdure.storage.tables import threads
from perdure.threads import requests, transitions

logger = logging.getLogger("perdure")

LAUNCH_SECONDS = 30
"""A thread that Temporal has not heard of after this long was left by a client that died."""
_ABSENT = "Temporal has no workflow for it."
_CANCELLING = "Temporal has been asked to cancel it."


async def reconcile(backend: Backend, thread: ThreadRecord, *, trust_absence: bool = False) -> ThreadRecord:
    """Return the thread, failed if its workflow was terminated. If Temporal is away, it is left as it is.

    A workflow that Temporal does not know at all may mean only that this client is pointed at another
    cluster. That fails the thread only with `trust_absence`, or if it was never launched.
    """
    is_unlaunched = thread.lifecycle.stage is Stage.REGISTERED
    is_launching = is_unlaunched and time.time() < thread.updated_at + LAUNCH_SECONDS
    if thread.state in ENDED or is_launching or time.monotonic() < backend.reconciles_after:
        return thread
    try:
        gap = await _gap(backend, thread)
    except (Unavailable, RPCError) as error:
        backend.reconciles_after = time.monotonic() + 30
        logger.warning("%s This status is the database's alone.", error)
        return thread
    if gap is None or (gap is _ABSENT and not trust_absence and not is_unlaunched):
        return thread
    return await backend.database.write(_repair, thread, gap)


async def launch_or_fail(backend: Backend, thread: ThreadRecord, *, replace: bool = True) -> None:
    """Launch the execution. If Temporal does not take it, fail the thread, so that it can be retried."""
    try:
        await launch.start(backend, thread, replace=replace)
    except PerdureError as error:
        gap = f"It did not start. {error}"
        await backend.database.write(_repair, thread, gap)
        raise


async def _gap(backend: Backend, thread: ThreadRecord) -> str | None:
    """Return what became of the workflow, if it is no longer open or is being cancelled."""
    client = await backend.temporal_if_up()
    if client is None:
        return None
    handle = client.get_workflow_handle(thread.id)
    try:
        seen = await handle.describe(rpc_timeout=timedelta(seconds=3))
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        return _ABSENT
    if seen.status in (None, WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
        is_cancelled = seen.raw_description.workflow_extended_info.cancel_requested
        return _CANCELLING if is_cancelled and not thread.lifecycle.is_ending else None
    try:
        await handle.result(follow_runs=False)
    except WorkflowFailureError as error:
        how = "was terminated" if seen.status is WorkflowExecutionStatus.TERMINATED else "ended"
        return f"Its workflow {how} in Temporal: {brief(str(error.cause))}"
    return "Its workflow ended in Temporal without recording a result in this database."


def _repair(session: Session, thread: ThreadRecord, gap: str) -> ThreadRecord:
    if gap is not _CANCELLING:
        transitions.apply(session, thread.execution, Trigger.WORKFLOW_LOST, gap)
    elif threads.live(session, thread.execution, lock=True):  # the workflow would do this, but needs a worker
        requests.take_cancellation(session, thread.id, uuid.uuid4().hex)
    return threads.get(session, thread.id)
