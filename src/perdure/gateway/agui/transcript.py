"""Keeping a client's messages equal to the state's, plus what is being streamed and is not yet in it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ag_ui import core as ui

from perdure.gateway.agui import messages
from perdure.gateway.agui.messages import Message

Events = Iterator[ui.BaseEvent]


class Transcript:
    """Tracks the messages that a client has, and yields the events that bring them up to date."""

    def __init__(self, coming: Sequence[Message]) -> None:
        self._saved: list[Message] | None = None
        """The state's. None if it has no list of messages, and then finished drafts stay."""
        self._coming = list(coming)
        """The client's own, until the state has them."""
        self._drafts: dict[str, tuple[str, Message]] = {}
        """By id, each with its step."""
        self._held: list[Message] = []
        """What the client has."""
        self._open: dict[str, dict[str | None, None]] = {}
        """By message: its open tool calls, and None while its text is open."""

    @property
    def whole(self) -> list[Message]:
        saved = self._saved or []
        ids = {each["id"] for each in saved} if self._coming or self._drafts else ()
        drafts = [draft for _, draft in self._drafts.values()]
        unsaved = {each["id"]: each for each in self._coming + drafts}
        return [*saved, *(each for id, each in unsaved.items() if id not in ids)]

    def save(self, items: Any, keep: int = 0) -> None:
        """Note that the state's messages are now `items`, of which the first `keep` are as they were."""
        if isinstance(items, list):
            kept = (self._saved or [])[:keep]
            new = enumerate(items[len(kept) :], len(kept))
            self._saved = kept + [messages.from_state(item, at) for at, item in new]
            ids = {each["id"] for each in self._saved} if self._coming else ()
            self._coming = [each for each in self._coming if each["id"] not in ids]

    def add_text(self, step: str, id: str, text: str) -> Events:
        message = self._draft(step, id)
        if None not in self._open[id]:
            self._open[id][None] = None
            yield ui.TextMessageStartEvent(message_id=id, role="assistant")
        message["content"] += text
        yield ui.TextMessageContentEvent(message_id=id, delta=text)

    def add_call(self, step: str, id: str, call_id: str, name: str, arguments: str) -> Events:
        calls = self._draft(step, id).setdefault("toolCalls", [])
        if call_id not in self._open[id]:
            self._open[id][call_id] = None
            calls.append(messages.tool_call(call_id, name, ""))
            yield ui.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=name, parent_message_id=id)
        if arguments:
            call = next(each for each in reversed(calls) if each["id"] == call_id)
            call["function"]["arguments"] += arguments
            yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)

    def add_result(self, step: str, message: Message) -> Events:
        self._drafts[message["id"]] = step, message
        yield from self._emit_whole(message)

    def close(self, id: str) -> Events:
        for call_id in self._open.pop(id, ()):
            if call_id is None:
                yield ui.TextMessageEndEvent(message_id=id)
            else:
                yield ui.ToolCallEndEvent(tool_call_id=call_id)

    def drop(self, which: Callable[[str, str], bool]) -> Events:
        """Take back the drafts that `which` picks by their step and id."""
        if dropped := [id for id, (step, _) in self._drafts.items() if which(step, id)]:
            for id in dropped:
                yield from self.close(id)
                del self._drafts[id]
            yield from self.snapshot()

    def close_step(self, *, is_news: bool) -> Events:
        """Drop the drafts, as the state has all that will stay. With `is_news`, stream its new messages."""
        for id in list(self._open):
            yield from self.close(id)
        if self._saved is not None:
            self._drafts.clear()
        whole = self.whole
        if is_news and whole != self._held:
            held, wanted = {each["id"] for each in self._held}, {each["id"] for each in whole}
            renamed = [messages.gist(each) for each in self._held if each["id"] not in wanted]
            for each in whole:
                if each["id"] not in held and messages.gist(each) not in renamed:
                    yield from self._emit_whole(each)
        if len(whole) != len(self._held) or not all(map(_is_same, whole, self._held)):
            yield from self.snapshot()
        self._held = whole

    def finish(self) -> Events:
        for id in list(self._open):
            yield from self.close(id)
            self._drafts.pop(id, None)
        yield from self.snapshot()

    def snapshot(self, *, is_out_of_order: bool = False) -> Events:
        whole = self.whole
        if is_out_of_order or not messages.keeps_order(self._held, whole):
            yield ui.MessagesSnapshotEvent(messages=[])  # a snapshot alone moves nothing
        self._held = whole
        yield ui.MessagesSnapshotEvent.model_validate({"messages": whole})

    def begin(self, *, is_out_of_order: bool) -> Events:
        """Bring in a client that has seen nothing of the drafts. The open ones are streamed anew."""
        begun = {id: self._drafts.pop(id) for id in self._open}
        self._open, self._held = {}, []
        self._coming = [each for each in self._coming if each["id"] not in begun]
        yield from self.snapshot(is_out_of_order=is_out_of_order)
        for step, message in begun.values():
            yield from self._stream(step, message)

    def _draft(self, step: str, id: str) -> Message:
        if id not in self._open:
            self._open[id], self._drafts[id] = {}, (step, {"id": id, "role": "assistant", "content": ""})
            self._held = [*self._held, self._drafts[id][1]]
        return self._drafts[id][1]

    def _stream(self, step: str, message: Message) -> Events:
        if message["content"]:
            yield from self.add_text(step, message["id"], message["content"])
        for call in message.get("toolCalls", ()):
            yield from self.add_call(step, message["id"], call["id"], **call["function"])

    def _emit_whole(self, message: Message) -> Events:
        """Emit a whole message, as if it had been streamed."""
        if message["role"] == "tool":
            self._held = [*self._held, message]
            id, call_id, content = message["id"], message["toolCallId"], message["content"]
            yield ui.ToolCallResultEvent(message_id=id, tool_call_id=call_id, content=content, role="tool")
        elif message["role"] == "assistant":
            yield from self._stream("", message)
            yield from self.close(message["id"])
            self._drafts.pop(message["id"], None)


def _is_same(one: Message, other: Message) -> bool:
    return one is other or (one["id"] == other["id"] and messages.gist(one) == messages.gist(other))
