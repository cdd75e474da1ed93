"""Computing a compiled graph's version: its shape and the hash of its code."""

import ast
import functools
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langgraph.channels import BaseChannel, LastValue
from langgraph.constants import END
from langgraph.graph import StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel

from perdure.core.types.graph_version import Field, GraphVersion, Node
from perdure.engine.pregel.inputs import Graph, kind_of_channel, required_fields

_FRAMEWORKS = ("langgraph", "langchain", "deepagents")
_PROVIDERS = ("anthropic", "langsmith", "openai")
_LIBRARIES = (*_PROVIDERS, "httpx", "perdure", "pydantic", "pydantic_core", "typing_extensions")
_MOST_OBJECTS = 5000


def version_of(graph: Graph, build: str = "", within: tuple[Graph, ...] = ()) -> GraphVersion:
    """Compute a graph's version. `within` has the graphs around it, since a graph may contain itself."""
    builder = graph.builder if isinstance(graph, CompiledStateGraph) else None
    code, nodes = hashlib.sha256(), {}
    for name, node in sorted(graph.nodes.items()):
        inner = next((each for each in node.subgraphs if isinstance(each, Pregel)), None)
        inner = None if any(inner is each for each in (*within, graph)) else inner
        routers = [branch.path for branch in builder.branches.get(name, {}).values()] if builder else []
        code_hash = CodeHash([None if node.bound is inner else node.bound, *routers])
        code.update(code_hash.digest.encode())
        nodes[name] = Node(
            triggers=sorted(node.triggers),
            next=_next(builder, name) if builder else None,
            questions=code_hash.questions,
            inner=None if inner is None else version_of(inner, "", (*within, graph)),
        )
    fields = _fields(builder) if builder else {}
    return GraphVersion(nodes=nodes, fields=fields, code=code.hexdigest(), build=build)


class CodeHash:
    """The hash of the user's code that one node leads to, and of the questions in its source.

    It follows what the node's function names or closes over, through the user's own modules, and hashes those
    files whole. A change that is read at run time, from a prompt file or a database, is out of its sight.
    """

    def __init__(self, node: Any) -> None:
        self._seen: dict[int, Any] = {}
        self._parts: set[bytes] = set()
        """Unordered, because frameworks fill some of their dicts from sets."""
        self.questions: list[str] = []
        """A hash of each `interrupt(...)` in the source, in order."""
        self.has_own_code = False
        self.names: set[str] = set()
        """All that the user's functions refer to."""
        self._follow(node, None, 0)
        self.digest = hashlib.sha256(repr(sorted(self._parts)).encode()).hexdigest()

    def _follow(self, found: Any, home: str | None, depth: int) -> None:
        """Hash `found` and what it leads to. `home` is the package of the user's function that led here."""
        if id(found) in self._seen or len(self._seen) > _MOST_OBJECTS or depth > 50:
            return
        self._seen[id(found)] = found
        cls, within = type(found), list[Any]()
        if cls is FunctionType:
            home, within = self._function(found, home)
        elif cls is MethodType:
            within = [found.__func__, found.__self__]
        elif cls is functools.partial:
            within = [found.func, *self._constants([*found.args, *found.keywords.values()])]
        elif cls in (list, tuple, dict):  # their plain contents may change as the program runs
            pairs = list(found.items() if cls is dict else enumerate(found))[:200]
            parts = {key: item for key, item in pairs if callable(item) or _is_a_frameworks(item)}
            self._constants(sorted(key for key in parts if isinstance(key, str)))
            within = list(parts.values())
        elif issubclass(cls, ModuleType | type):
            if self._note_file(found.__name__ if issubclass(cls, ModuleType) else found.__module__, home):
                members = vars(found).values() if issubclass(cls, type) else []
                within = [each for each in members if type(each) is FunctionType]
        elif _is_a_frameworks(found) or (callable(found) and _is_own(cls.__module__, home)):
            within = [cls, *getattr(found, "__dict__", {}).values()]
        for each in within:
            self._follow(each, home, depth + 1)

    def _function(self, function: FunctionType, home: str | None) -> tuple[str | None, list[Any]]:
        """Hash a function if it is the user's. Return the home package, and what to follow next."""
        closed = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
        module = function.__globals__.get("__name__", "")
        if not self._note_file(module, home):
            return home, closed
        codes = list(_nested(function.__code__))
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        for code in codes:
            self._parts.add(code.co_code)
            self._constants(code.co_consts)
        self._constants((function.__qualname__, *names))
        self.has_own_code = True
        self.names.update(names, function.__code__.co_freevars)
        if "interrupt" in names or "interrupt" in function.__code__.co_freevars:
            lines = {line for code in codes for _, _, line in code.co_lines()}
            in_file = _questions(function.__code__.co_filename)
            self.questions += [text for line, text in in_file if line in lines]
        named = [function.__globals__[name] for name in names if name in function.__globals__]
        if _is_installed(module):  # its file is hashed, and a library's globals may differ between processes
            named = [each for each in named if not _is_plain(each)]
        modules = [vars(each) for each in named if type(each) is ModuleType]
        members = [each[name] for each in modules for name in names if name in each]
        others = self._constants([*closed, *named, *(function.__defaults__ or ())])
        return _package(module), [*others, *members]

    def _constants(self, values: Any) -> list[Any]:
        """Hash the values that are plain, and return the others."""
        self._parts.add(ascii([each for each in values if _is_plain(each)]).encode())
        return [each for each in values if not _is_plain(each)]

    def _note_file(self, module: str, home: str | None) -> bool:
        if is_own := _is_own(module, home):
            self._parts.add(_read(getattr(sys.modules.get(module), "__file__", None))[0])
        return is_own


def _is_own(module: str, home: str | None) -> bool:
    """Whether a module is the user's. An installed package is if a node is in it, not if one calls it."""
    package = _package(module)
    if package.startswith(_FRAMEWORKS) or package in _LIBRARIES or package in sys.stdlib_module_names:
        return False
    return home in (None, package) or not _is_installed(module)


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _is_a_frameworks(value: Any) -> bool:
    return _package(type(value).__module__).startswith(_FRAMEWORKS)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in (str, bool, int)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


@functools.cache
def _read(file: str | None) -> tuple[bytes, bytes]:
    """Return a file's hash and content, as they were when first needed: a deploy may overwrite it."""
    try:
        content = Path(file).read_bytes() if file and file.endswith(".py") else b""
    except OSError:
        content = b""
    return hashlib.sha256(content).digest(), content


@functools.cache
def _questions(file: str) -> list[tuple[int, str]]:
    """Return the line and the hash of each `interrupt(...)` in a file."""
    try:
        calls = [each for each in ast.walk(ast.parse(_read(file)[1])) if isinstance(each, ast.Call)]
    except (SyntaxError, ValueError):
        return []
    return [
        (call.lineno, hashlib.sha256(ast.unparse(call).encode(errors="replace")).hexdigest()[:12])
        for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset))
        if ast.unparse(call.func).rpartition(".")[2] == "interrupt"
    ]


def _next(builder: StateGraph, name: str) -> list[str] | None:  # type: ignore[type-arg]
    """Return the nodes that may follow `name`, or None if a router does not say."""
    branches = builder.branches.get(name, {}).values()
    if any(branch.ends is None for branch in branches):
        return None
    found = {end for start, end in builder.edges if start == name}
    found.update(end for starts, end in builder.waiting_edges if name in starts)
    found.update(end for branch in branches for end in (branch.ends or {}).values())
    found.update(builder.nodes[name].ends or () if name in builder.nodes else ())
    return sorted(found - {END})


def _fields(builder: StateGraph) -> dict[str, Field]:  # type: ignore[type-arg]
    required = required_fields(builder.state_schema)
    return {
        name: Field(
            channel=type(channel).__name__,
            kind=kind_of_channel(channel, plain_only=False),
            is_required=name in required and isinstance(channel, LastValue),
        )
        for name, channel in sorted(builder.channels.items())
        if isinstance(channel, BaseChannel)
    }
