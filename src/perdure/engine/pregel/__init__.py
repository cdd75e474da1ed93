"""The one place that uses LangGraph's private names. `tests/test_internals.py` pins what it relies on.

Importing this package hooks the making of loops and scratchpads, and the running of tasks. Outside a
Perdure task the hooks hand straight over to LangGraph.
"""

from perdure.engine.pregel import hooks, streaming
from perdure.engine.pregel.edits import rewritten
from perdure.engine.pregel.helpers import (
    coerce_context,
    empty_channel,
    is_entry_task,
    is_interrupt_id,
    server_runtime,
    untracked_fields,
)
from perdure.engine.pregel.loop import Entry, Loop, open_loop
from perdure.engine.pregel.loop_classes import LAST_STEP, mark_edited, turn_of
from perdure.engine.pregel.rebuilder import Rebuilder
from perdure.engine.pregel.reports import Edit, TaskReport, Writes

__all__ = [
    "LAST_STEP",
    "Edit",
    "Entry",
    "Loop",
    "Rebuilder",
    "TaskReport",
    "Writes",
    "coerce_context",
    "empty_channel",
    "is_entry_task",
    "is_interrupt_id",
    "mark_edited",
    "open_loop",
    "rewritten",
    "server_runtime",
    "turn_of",
    "untracked_fields",
]

hooks.install()
streaming.install()
