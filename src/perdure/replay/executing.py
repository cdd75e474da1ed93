"""`--execute`: running a recorded step's nodes again, from its recorded state, on the scratch copy."""

from typing import Any

from perdure.core.task_exits import Blocked
from perdure.core.text import brief, readable
from perdure.engine.pregel.helpers import is_entry_task, untracked_fields
from perdure.engine.pregel.inputs import describe
from perdure.engine.pregel.loop import Entry, open_loop
from perdure.engine.pregel.loop_classes import LAST_STEP
from perdure.engine.pregel.reports import TaskReport
from perdure.engine.pregel.saved_answers import Referee
from perdure.replay.rehearsal import questions_at
from perdure.replay.scratch import restored
from perdure.replay.stage import Stage
from perdure.storage.langgraph.records import TURN, StoredCheckpoint


class Executor:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._untracked: dict[str, Any] = {}
        self.nodes_run = 0

    async def run(self, parent: StoredCheckpoint, child: StoredCheckpoint) -> dict[str, str]:
        """What went wrong, by task id. The outputs are left in the scratch copy."""
        stage, asked = self._stage, questions_at(self._stage.record, parent.id)
        stage.saver.rewind(parent.id)
        saved = restored(stage.record.thread, parent, with_writes=False)
        saved.metadata.update({k: v for k, v in child.metadata.items() if k == LAST_STEP})  # type: ignore[typeddict-item]
        attempt = stage.attempt(parent.metadata.get(TURN, 1))
        attempt.answers = asked.answers
        entry = Entry(
            graph=stage.graph.copy({"cache": None}),
            attempt=attempt,
            checkpoints=stage.saver,
            store=stage.store,
            config=stage.config,
            context=stage.context,
            saved=saved,
            input=None,
            answers=asked.answers,
            referee=Referee(asked, "replay"),
            edits=(),
            is_resuming=False,
            afresh=False,
            write_custom=lambda value: None,
        )
        async with open_loop(entry) as loop:
            loop.restore_untracked({} if asked.answers else self._untracked, {})
            troubles = {task.id: _trouble(await loop.run(task)) for task in loop.due}
            self.nodes_run += sum(not is_entry_task(task) for task in loop.due)
            if untracked_fields(stage.graph) and not any(troubles.values()):
                loop.close_step()
                self._untracked = loop.untracked_state()
        return {id: trouble for id, trouble in troubles.items() if trouble}


def _trouble(report: TaskReport) -> str | None:
    for halt in report.effects.halts:
        return halt.problem if isinstance(halt, Blocked) else "It waits for something that the record lacks."
    if report.error:
        return f"It raises {describe(report.error)}"
    if report.interrupts:
        return f"It asks {brief(readable(report.interrupts[0].value))}, which the record has no answer to."
    return "It stops at a breakpoint that the record does not have." if report.pauses else None
