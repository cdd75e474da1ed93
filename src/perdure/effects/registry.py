"""Finding an effect's declaration from its ledger entry, when no node is there to call it."""

import importlib
from contextlib import suppress

from perdure.core.types.declaration import Declaration
from perdure.storage.tables.ledger import EffectRecord
from perdure.tasks.context import Attempt

_declared: dict[tuple[str, str | None], Declaration] = {}


def register(declared: Declaration) -> None:
    _declared[declared.name, declared.origin] = declared


def find(attempt: Attempt, entry: EffectRecord) -> Declaration | None:
    if entry.origin is None:
        node = entry.name
        for step in attempt.thread.code.renames:
            node = step.get(node, node)
        return attempt.rules.nodes.get(node) or attempt.rules.tools.get(entry.name)
    if (entry.name, entry.origin) not in _declared:
        with suppress(Exception):  # a node may import it only when it runs, or it may have moved
            importlib.import_module(entry.origin.partition(":")[0])
    namesakes = [each for (name, _), each in list(_declared.items()) if name == entry.name]
    return _declared.get((entry.name, entry.origin)) or (namesakes[0] if len(namesakes) == 1 else None)


def names() -> set[str]:
    return {name for name, _ in list(_declared)}
