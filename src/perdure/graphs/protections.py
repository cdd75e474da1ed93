"""Reading `perdure.toml`, which protects nodes and tools by name, with no change to the graph."""

import difflib
import logging
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from perdure._approval import Approval, Authorizer
from perdure._errors import Refused
from perdure._text import brief, decode_text
from perdure.effects.declaration import DEADLINE_SECONDS, SETTLE_SECONDS, Declaration
from perdure.graphs.targets import load_reference

logger = logging.getLogger("perdure")


@dataclass(frozen=True)
class Protections:
    """For one graph, at any depth of it."""

    nodes: Mapping[str, Declaration] = field(default_factory=dict)
    tools: Mapping[str, Declaration] = field(default_factory=dict)
    authorizer: Authorizer | None = None
    file: Path | None = None
    own: frozenset[tuple[str, str]] = frozenset()
    """The kinds and names that are listed under this graph, and not for all graphs."""

    def check_names(self, graph: str, nodes: Collection[str], tools: Collection[str]) -> None:
        """A misspelt name would leave something unprotected. One may also be out of sight until it runs."""
        for kind, wanted, found in (("node", self.nodes, nodes), ("tool", self.tools, tools)):
            for name in sorted(wanted.keys() - found):
                told = f"{self.file} protects the {kind} {name!r}, which was not found in graph {graph!r}."
                near = difflib.get_close_matches(name, [each for each in found if each not in wanted], 1, 0.8)
                if near and (kind, name) in self.own:
                    raise Refused(f"{told} Did you mean {near[0]!r}?")
                logger.warning("%s", told)


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Policy(_Table):
    role: str | None = None
    not_requester: bool = False
    approvers: int = 1
    among: list[str] = []
    expires: float = Approval.expires


class _Protection(_Table):
    at_most_once: bool = False
    idempotent: bool = False
    lookup: str | None = None
    settle: float = SETTLE_SECONDS
    deadline: float = DEADLINE_SECONDS
    key: str | None = None
    approval: _Policy | None = None
    preview: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("approval"), bool):
            return {**given, "approval": {} if given["approval"] else None}
        return given

    @model_validator(mode="after")
    def _protects(self) -> Self:
        if self.at_most_once and self.idempotent:
            raise ValueError("at_most_once and idempotent contradict each other")
        if not (self.at_most_once or self.idempotent or self.lookup or self.approval or self.key):
            raise ValueError("set at_most_once, idempotent, lookup, key or approval")
        return self

    def declare(self, name: str, folder: Path) -> Declaration:
        return Declaration(
            name=name,
            lookup=_function(self.lookup, folder),
            approval=Approval(**self.approval.model_dump()) if self.approval else None,
            **self.model_dump(include={"idempotent", "settle", "deadline", "key", "preview"}),
        )


class _Graph(_Table):
    nodes: dict[str, _Protection] = {}
    tools: dict[str, _Protection] = {}


class _File(_Graph):
    authorizer: str | None = None
    graphs: dict[str, _Graph] = {}


def read_protections(file: Path | None, graph: str) -> Protections:
    if file is None:
        return Protections()
    try:
        content = _File.model_validate(tomllib.loads(decode_text(file.read_bytes(), str(file))))
    except OSError as error:
        raise Refused(f"Cannot read {file}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise Refused(f"{file} is not valid TOML: {error}.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        told = (
            "no such setting"
            if problem["type"] == "extra_forbidden"
            else problem["msg"].removeprefix("Value error, ")
        )
        raise Refused(
            f"{file} is not valid at {brief('.'.join(map(str, problem['loc'])))}: {told}."
        ) from None
    if content.graphs and graph not in content.graphs:
        logger.warning(
            "%s has no section for graph %r, only for %s.", file, graph, brief(", ".join(content.graphs))
        )
    own = content.graphs.get(graph, _Graph())
    return Protections(
        nodes={name: each.declare(name, file.parent) for name, each in (content.nodes | own.nodes).items()},
        tools={name: each.declare(name, file.parent) for name, each in (content.tools | own.tools).items()},
        authorizer=_function(content.authorizer, file.parent),
        file=file,
        own=frozenset([*(("node", name) for name in own.nodes), *(("tool", name) for name in own.tools)]),
    )


def _function(reference: str | None, folder: Path) -> Callable[[Any], Any] | None:
    found: Callable[[Any], Any] | None = None if reference is None else load_reference(reference, folder)
    if reference is not None and not callable(found):
        raise Refused(f"{reference} in perdure.toml is not a function.")
    return found
