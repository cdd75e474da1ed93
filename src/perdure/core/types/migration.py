"""How to bring threads from an old version of a graph to a new one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.core.errors import Refused


@dataclass(frozen=True, kw_only=True)
class Migration:
    """How `Client.migrate` changes each thread, so that it fits a new version of its graph."""

    name: str
    """A thread gets each name's migration once."""
    rename_nodes: Mapping[str, str] = field(default_factory=dict)
    """Old name to new, at any depth."""
    transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    """Takes the top graph's state, and returns the whole new state. No reducer runs."""
    answers: Literal["compare", "keep", "ask_again"] = "compare"
    """What becomes of a saved answer if its node now asks something else: the thread blocks, the answer
    is used all the same, or the new question is asked."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise Refused("A migration needs a name.")
        renames = self.rename_nodes
        if not isinstance(renames, Mapping) or not all(
            isinstance(name, str) for pair in renames.items() for name in pair
        ):
            raise Refused('rename_nodes maps old names to new, as in {"approve": "review"}.')
        if len(set(renames.values())) < len(renames):
            raise Refused("rename_nodes gives two nodes the same name.")
        if self.transform is not None and not callable(self.transform):
            raise Refused("A migration's transform is a function that takes the state and returns it.")
        if self.answers not in ("compare", "keep", "ask_again"):
            raise Refused('A migration\'s answers is "compare", "keep" or "ask_again".')


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What `check` or `migrate` has to say of one thread."""

    thread: str
    verdict: str
    """From `check`: fits, breaks or skips. From `migrate`: migrated, unchanged or refused."""
    detail: str
