"""Emitting what chat models write, as they write it, and nodes' own custom events."""

import functools
import json
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_NOSTREAM

from perdure.core.codec import secrets
from perdure.core.text import jsonable
from perdure.tasks.context import Scope, here


@dataclass
class _Reply:
    """One model call's message, as it streams in."""

    scope: Scope
    id: str
    has_begun: bool = False
    calls: dict[Any, tuple[str, str]] = field(default_factory=dict)
    """The ids and names of its tool calls, by their index."""
    held: dict[tuple[str, str] | None, str] = field(default_factory=dict)
    """By tool call, or None for the text: an end that may turn out to be the start of a credential."""

    def add(self, message: BaseMessage, calls: list[Any]) -> None:
        text = str(message.text)
        if not self.has_begun:
            self.id, self.has_begun = message.id or self.id, bool(text or calls)
        if text:
            self._piece(None, text)
        for piece in calls:
            index = piece.get("index")
            if piece.get("id") and self.calls.get(index, ("",))[0] != piece["id"]:
                self.calls[index] = piece["id"], piece.get("name") or ""
            if index in self.calls:
                self._piece(self.calls[index], piece.get("args") or "")

    def finish(self, message: BaseMessage) -> None:
        if not self.has_begun:
            whole = getattr(message, "tool_calls", ())
            self.add(message, [{**call, "args": json.dumps(jsonable(call["args"]))} for call in whole])
        for call, text in self.held.items():
            if text:
                self._emit(call, text)
        self.end("message_finished", id=message.id or self.id)

    def end(self, how: str, **data: Any) -> None:
        if self.has_begun:
            self.scope.emit(how, message=self.id, **data)

    def _piece(self, call: tuple[str, str] | None, text: str) -> None:
        """Emit a piece, redacted, keeping back an end that may be the start of a credential."""
        text = secrets.redact(self.held.get(call, "") + text)
        cut = len(text) - secrets.unfinished(text)
        self.held[call] = text[cut:]
        if cut or call:
            self._emit(call, text[:cut])

    def _emit(self, call: tuple[str, str] | None, text: str) -> None:
        if call is None:
            self.scope.emit("token", message=self.id, text=text)
        else:
            self.scope.emit("tool_call", message=self.id, id=call[0], name=call[1], arguments=text)


class TokenHandler(BaseCallbackHandler):
    """Emits models' tokens. Each task has its own, so that a call that was cut short leaves nothing."""

    run_inline = True
    ignore_agent = ignore_chain = ignore_retriever = ignore_retry = True

    def __init__(self) -> None:
        self._replies: dict[UUID, _Reply] = {}

    def on_chat_model_start(self, *arguments: Any, run_id: UUID, tags: Any = None, **_: Any) -> None:
        if (scope := here().scope) and TAG_NOSTREAM not in (tags or ()):
            self._replies[run_id] = _Reply(scope, f"lc_run--{run_id}")

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        if (reply := self._replies.get(run_id)) and (message := getattr(chunk, "message", None)):
            reply.add(message, getattr(message, "tool_call_chunks", []))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if (reply := self._replies.pop(run_id, None)) and any(response.generations[:1]):
            reply.finish(response.generations[0][0].message)  # type: ignore[union-attr]

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if reply := self._replies.pop(run_id, None):
            reply.end("message_dropped")

    def on_custom_event(self, name: str, data: Any, **_: Any) -> None:
        if scope := here().scope:
            scope.emit("custom", node=scope.node, name=name, value=data)


handler: ContextVar[TokenHandler | None] = ContextVar("perdure_token_handler", default=None)


def should_stream(stock: Any) -> Any:
    """Patch `BaseChatModel._should_stream`, so that models stream inside a task."""

    def decide(self: BaseChatModel, *, run_manager: Any = None, **options: Any) -> Any:
        scope, is_hidden = here().scope, run_manager is None or TAG_NOSTREAM in run_manager.tags
        if scope and scope.attempt.rules.stream and not is_hidden and _streams_faithfully(type(self)):
            options = {"stream": True, **options}  # the model's own `disable_streaming` still holds
        return stock(self, run_manager=run_manager, **options)

    return decide


@functools.cache
def _streams_faithfully(model: type) -> bool:
    """Whether streaming neither bypasses a subclass's `_generate` nor drops the stock fake's tool calls."""
    for cls in model.__mro__:
        if not vars(cls).keys().isdisjoint(("_stream", "_astream")):
            return cls is not GenericFakeChatModel
        if not vars(cls).keys().isdisjoint(("_generate", "_agenerate")):
            return False
    return False
