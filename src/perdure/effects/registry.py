"""Finding an effect's declaration from its record, when no node is there to call it."""

import importlib
from contextlib import suppress

from perdure.core.types.declaration import Declaration
from perdure.storage.tables.ledger import EffectRecord
from perdure.tasks.context import AttemptInfo

_declared: dict[tuple[str, str | None], Declaration] = {}


def register(declared: Declaration) -> None:
    _declared[declared.name, declared.origin] = declared


def find(attempt: AttemptInfo, record: EffectRecord) -> Declaration | None:
    """Return a record's declaration: from perdure.toml, from its module, or else its only namesake."""
    if record.origin is None:
        node = record.name
        for step in attempt.thread.code.renames:
            node = step.get(node, node)
        return attempt.rules.nodes.get(node) or attempt.rules.tools.get(record.name)
    if (record.name, record.origin) not in _declared:
        with suppress(Exception):  # a node may import it only when it runs, or it may have moved
            importlib.import_module(record.origin.partition(":")[0])
    namesakes = [each for (name, _), each in list(_declared.items()) if name == record.name]
    return _declared.get((record.name, record.origin)) or (namesakes[0] if len(namesakes) == 1 else None)


def names() -> set[str]:
    return {name for name, _ in list(_declared)}
