"""What a replay of the checkpoints runs on: today's graph, the record, and scratch copies of all else."""

from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.store.base import BaseStore

from perdure.core.types.rules import Rules
from perdure.engine.pregel.inputs import Graph
from perdure.replay.record import Record
from perdure.replay.rehearsal import Rehearsal
from perdure.replay.scratch import ScratchCheckpoints
from perdure.storage.artifacts import ArtifactStore


@dataclass
class Stage:
    record: Record
    graph: Graph
    rules: Rules
    config: RunnableConfig
    context: Any
    saver: ScratchCheckpoints
    store: BaseStore
    shelf: ArtifactStore
    attempts: dict[int, Rehearsal] = field(default_factory=dict)

    def attempt(self, turn: int) -> Rehearsal:
        if turn not in self.attempts:
            self.attempts[turn] = Rehearsal(self.record, turn, self.rules, self.shelf)
        return self.attempts[turn]
