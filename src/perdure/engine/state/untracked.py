"""Giving UntrackedValue channels the life they have in plain LangGraph: one `invoke`.

LangGraph keeps them in memory only. Values that can be stored are carried from activity to activity,
beside the checkpoint, until the run stops. While one cannot be, such as a lock or a connection, the
activity that has it holds on and runs the following steps itself.
"""

from typing import Any

from perdure.core.codec.encoding import encode
from perdure.core.errors import BadValue
from perdure.core.validation import can_store
from perdure.engine.pregel.helpers import untracked_fields
from perdure.engine.pregel.loop import Entry, Loop
from perdure.engine.pregel.reports import Writes
from perdure.storage.database import Database
from perdure.storage.tables import untracked


class Carrier:
    def __init__(self, database: Database, entry: Entry, loop: Loop, thread_id: str) -> None:
        self._database, self._entry, self._loop, self._thread_id = database, entry, loop, thread_id
        self._fields = untracked_fields(entry.graph)
        self.is_needed = bool(self._fields)
        """If so, parallel tasks share an activity: any of them may make a value that cannot leave it."""
        self.is_holding = False
        if self.is_needed:
            loop.watch_untracked_writes(self._carry_writes)

    async def pick_up(self) -> None:
        if self.is_needed and not self._entry.afresh:
            checkpoint = self._loop.checkpoint
            carried = await self._database.read(
                lambda s: untracked.carried_to(s, self._thread_id, checkpoint)
            )
            self._loop.restore_untracked(carried.pop(untracked.AT_CHECKPOINT, {}), carried)

    def hand_on(self) -> None:
        """Call as a step closes, so that the values are committed with its checkpoint."""
        if self.is_needed:
            state = self._loop.untracked_state()
            portable = {name: value for name, value in state.items() if can_store(value)}
            self.is_holding = len(portable) < len(state)
            self._carry(untracked.AT_CHECKPOINT, encode(portable))

    def storable(self, output: Any) -> Any:
        """The graph's output, less the untracked values that cannot leave this process."""
        if not self.is_holding or not isinstance(output, dict):
            return output
        return {name: value for name, value in output.items() if name not in self._fields or can_store(value)}

    def _carry_writes(self, task_id: str, writes: Writes) -> None:
        try:
            self._carry(task_id, encode(writes))
        except BadValue:
            self.is_holding = True

    def _carry(self, task_id: str, value: bytes) -> None:
        thread_id, checkpoint = self._thread_id, self._loop.checkpoint
        also = self._entry.checkpoints.with_next_write
        also(lambda session: untracked.carry(session, thread_id, checkpoint, task_id, value))
        if task_id == untracked.AT_CHECKPOINT and self._entry.saved is not None:
            entered_at = self._entry.saved.checkpoint["id"]
            also(lambda session: untracked.drop(session, thread_id, before=entered_at))
