"""Removing finished threads from both stores: the database, and Temporal."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from perdure.core.errors import Refused, Unavailable
from perdure.core.settings import Settings
from perdure.core.text import brief
from perdure.core.types.status import Pruned
from perdure.storage.artifacts import ArtifactStore
from perdure.storage.database import Database, Session
from perdure.storage.tables import threads
from perdure.threads import retention
from perdure.threads.retention import Policy

_LEFT_TO_TEMPORALS_RETENTION = (
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.UNIMPLEMENTED,
    RPCStatusCode.PERMISSION_DENIED,
)


@dataclass(frozen=True)
class Pruner:
    database: Database
    settings: Settings
    temporal: Client | None
    """None for a dry run."""
    beat: Callable[[], None] = lambda: None

    async def prune(self, policy: Policy, *, only_checkpoints: bool = False) -> Pruned:
        before, queue, remove = (
            time.time() - policy.threads,
            self.settings.task_queue,
            self.temporal is not None,
        )
        gone, kept, trimmed = [], {}, 0
        for id in await self.database.read(lambda session: retention.finished_before(session, queue, before)):
            self.beat()
            try:
                if only_checkpoints:
                    trimmed += await self.database.write(functools.partial(self._trim, id, before))
                else:
                    await self.delete(id, before)
                    gone.append(id)
            except Refused as refusal:
                kept[id] = refusal.reason
        keys = 0
        if not only_checkpoints:
            keys = await self.database.write(
                lambda session: retention.old_keys(session, policy.keys, remove=remove)
            )
        return Pruned(threads=gone, keys=keys, checkpoints=trimmed, kept=kept)

    async def delete(self, thread_id: str, before: float = float("inf")) -> None:
        """Temporal's part goes first, so that a delete that is cut short can be run again."""

        def remove(session: Session) -> None:
            if threads.find(session, thread_id, lock=True):
                _require_finished(session, thread_id, before)
                retention.delete(
                    session, thread_id, ArtifactStore(self.settings.artifacts, self.database.cipher)
                )

        await self.database.write(lambda session: _require_finished(session, thread_id, before))
        if self.temporal is not None:
            await _delete_histories(
                self.temporal,
                thread_id,
                await self.database.read(lambda s: threads.workflow_runs(s, thread_id)),
            )
            await self.database.write(remove)

    def _trim(self, thread_id: str, before: float, session: Session) -> int:
        _require_finished(session, thread_id, before)
        return retention.trim(session, thread_id, remove=self.temporal is not None)


def _require_finished(session: Session, thread_id: str, before: float) -> None:
    thread = threads.get(session, thread_id, lock=True)
    if why := retention.still_needed(session, thread):
        raise Refused(f"Thread {thread_id!r} must stay. {why}")
    if thread.updated_at >= before:
        raise Refused(f"Thread {thread_id!r} has just been used again.")


async def _delete_histories(client: Client, thread_id: str, run_ids: set[str]) -> None:
    """Closed runs only: the thread may just have been given another turn."""
    todo: list[str | None] = [None, *run_ids]
    for run_id in todo:
        try:
            seen = await client.get_workflow_handle(thread_id, run_id=run_id).describe()
            first = seen.raw_info.first_run_id  # a start from a stock client, which ran no task
            todo += [first] if first and first not in todo else []
            if seen.status is not WorkflowExecutionStatus.RUNNING:
                run = WorkflowExecution(workflow_id=thread_id, run_id=seen.run_id)
                request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=run)
                await client.workflow_service.delete_workflow_execution(
                    request, timeout=timedelta(seconds=10)
                )
        except RPCError as error:
            if error.status not in _LEFT_TO_TEMPORALS_RETENTION:
                raise Unavailable(
                    f"Temporal did not delete the history: {brief(error.message)}. Try again."
                ) from error
