"""The names that a thread's nodes had before its migrations, and the channels that are named for nodes."""

from collections.abc import Collection, Iterator, Mapping, Sequence

BRANCH, JOIN = "branch:to:", "join:"

Renames = Sequence[Mapping[str, str]]
"""Old names to new, for each migration, oldest first."""


def since_each(history: Renames, nodes: Collection[str]) -> Iterator[dict[str, str]]:
    """Yield, for each migration from the latest back, a map of the names before it to those in `nodes`."""
    composed: dict[str, str] = {}
    for step in reversed(history):
        later = {old: new for old, new in composed.items() if old not in step.values()}
        composed = later | {old: composed.get(new, new) for old, new in step.items()}
        if fitting := {old: new for old, new in composed.items() if old not in nodes and new in nodes}:
            yield fitting


def to_now(history: Renames, nodes: Collection[str]) -> dict[str, str]:
    return {old: new for names in since_each(history, nodes) for old, new in names.items()}


def original(history: Renames, name: str) -> str:
    """Return a node's name before any migration. Effects' keys are made from it."""
    for step in reversed(history):
        name = next((old for old, new in step.items() if new == name), name)
    return name


def channel(name: str, names: Mapping[str, str]) -> str:
    if name.startswith(BRANCH):
        return BRANCH + names.get(node := name.removeprefix(BRANCH), node)
    if name.startswith(JOIN):
        starts, _, end = name.removeprefix(JOIN).rpartition(":")
        return f"{JOIN}{'+'.join(names.get(each, each) for each in starts.split('+'))}:{names.get(end, end)}"
    return name
