"""The door: what a caller may send, checked and made ready to store."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from perdure.core.codec.encoding import encode, fingerprint
from perdure.core.durations import moment_or_seconds
from perdure.core.errors import BadValue, Invalid
from perdure.core.text import brief, printable
from perdure.core.types.limits import Budget, Timers, read_as

MAX_VALUE_BYTES = 64 * 2**20
MAX_NAME_BYTES = 200
"""Temporal clusters are often set to refuse names over 255 bytes."""

_CONFIG_TYPES: dict[str, type | tuple[type, ...]] = {
    "configurable": Mapping,
    "max_concurrency": int,
    "metadata": Mapping,
    "recursion_limit": int,
    "run_name": str,
    "tags": (list, tuple),
}
_RESERVED = ("checkpoint_id", "checkpoint_map", "checkpoint_ns")


@dataclass(frozen=True)
class Options:
    context: Any
    config: dict[str, Any]


class StartRequest:
    """A request to start a thread. Raises `Refused` if it could not be stored."""

    def __init__(
        self,
        thread: str,
        graph: str,
        input: Any,
        context: Any,
        config: Any,
        by: Any = None,
        budget: Any = None,
        deadline: Any = None,
        timers: Any = None,
    ) -> None:
        self.budget = None if budget is None else read_as(Budget, budget)
        self.deadline = None if deadline is None else moment_or_seconds("The deadline", deadline)
        self.timers = None if timers is None else checked_value("timers", vars(read_as(Timers, timers)))
        self.by = None if by is None else checked_name("requester's name", by)
        self.thread = checked_name("thread id", thread)
        self.graph = checked_name("graph name", graph)
        self.input = input
        self.options = Options(context, _checked_config(thread, {} if config is None else config))
        self.encoded_input = checked_input(input)
        self.encoded_options = checked_value("context or config", [context, self.options.config])
        self.fingerprint = fingerprint([graph, input, context, self.options.config])


def checked_name(what: str, name: Any) -> str:
    if not isinstance(name, str) or not name.strip():
        raise Invalid(f"The {what} must be text, and not empty.")
    if printable(name) != name or "\n" in name or "\t" in name:
        raise Invalid(f"The {what} '{brief(name, 80)}' holds a control character or a lone surrogate.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise Invalid(f"The {what} '{brief(name, 40)}' is too long. The limit is {MAX_NAME_BYTES} bytes.")
    return name


def checked_input(input: Any) -> bytes:
    if type(input).__module__ == "langgraph.types":
        raise Invalid(f"The input is a {type(input).__name__}. Give the graph's own input.")
    return checked_value("input", input)


def checked_value(what: str, value: Any) -> bytes:
    try:
        encoded = encode(value)
    except BadValue as error:
        where = f"The {what}"
        if isinstance(value, dict):
            for name, item in value.items():
                if not can_store(item):
                    where = f"The field {name!r} of the {what}"
        raise Invalid(
            f"{where} cannot be saved: {error}. Use plain data, a dataclass or a pydantic model."
        ) from None
    if len(encoded) > MAX_VALUE_BYTES:
        raise too_large(what)
    return encoded


def too_large(what: str) -> Invalid:
    return Invalid(
        f"The {what} is over the limit of {MAX_VALUE_BYTES // 2**20} MiB. Pass a path or a URL instead."
    )


def can_store(value: Any) -> bool:
    try:
        encode(value)
    except BadValue:
        return False
    return True


def _checked_config(thread: str, config: Any) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise Invalid('The config must be an object, such as {"configurable": {"tenant": "acme"}}.')
    checked: dict[str, Any] = {}
    loose: dict[str, Any] = {}
    for key, value in config.items():
        if value is None:
            continue
        if key in ("callbacks", "run_id"):
            raise Invalid(f"The config's {key!r} cannot travel to a worker. Set it with graph.with_config().")
        if key not in _CONFIG_TYPES:
            loose[key] = value  # LangGraph treats any other key as configurable
        elif not isinstance(value, _CONFIG_TYPES[key]) or (isinstance(value, int) and value < 1):
            raise Invalid(
                f"The config's {key!r} cannot be {brief(repr(value), 40)}. See LangChain's RunnableConfig."
            )
        else:
            checked[key] = value
    configurable = {**checked.pop("configurable", {}), **loose}
    if configurable.pop("thread_id", thread) != thread:
        raise Invalid("The config's thread_id differs from the thread's id. Give it as the id alone.")
    for key in configurable:
        if not isinstance(key, str) or key in _RESERVED or key.startswith("__pregel"):
            raise Invalid(f"The configurable key {key!r} belongs to LangGraph. Leave it out.")
    return {**checked, "configurable": configurable}
