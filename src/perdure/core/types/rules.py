"""What `perdure.toml` lays down for one graph, at any depth of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.core.types.approval import Authorizer
from perdure.core.types.declaration import Declaration
from perdure.core.types.limits import Budget, Timers
from perdure.core.types.status import Notice

EVERY_QUESTION = "*"


@dataclass(frozen=True)
class Agent:
    """A node or a subgraph, with all that runs in it. A list that is None allows everything."""

    budget: Budget | None = None
    effects: Collection[str] | None = None
    store: Sequence[tuple[str, ...]] | None = None


@dataclass(frozen=True)
class Rules:
    nodes: Mapping[str, Declaration] = field(default_factory=dict)
    tools: Mapping[str, Declaration] = field(default_factory=dict)
    agents: Mapping[str, Agent] = field(default_factory=dict)
    timers: Mapping[str, Timers] = field(default_factory=dict)
    budget: Budget | None = None
    deadline: float | None = None
    prices: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """By the start of a model's name: the price of a million tokens in, and out."""
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)
    authorizer: Authorizer | None = None
    notify: Callable[[Notice], Any] | None = None
    stream: bool = True
    """Whether chat models are asked to stream."""
    mode: str | None = None
    """None leaves it to PERDURE_MODE."""
    file: Path | None = None
    own: frozenset[tuple[str, str]] = frozenset()
    """The kinds and names that are listed under this graph, and not for all graphs."""
