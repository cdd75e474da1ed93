"""A conversation's open tool calls. Providers refuse a history in which one has no reply right after it."""

from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage


def open_calls(value: Any) -> list[Any]:
    """The unanswered calls at the end of `value`, if it is a list of messages."""
    answered = set()
    for message in reversed(value) if isinstance(value, list) else ():
        if not isinstance(message, ToolMessage):
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return [call for call in calls if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def closings(value: Any, recall: Callable[[str], Any]) -> list[ToolMessage]:
    """A reply to each open call. `recall` gives the tool's own, or else a sentence."""
    known = [(call, recall(call["id"] or "")) for call in open_calls(value)]
    return [
        reply
        if isinstance(reply, ToolMessage)
        else ToolMessage(
            reply, tool_call_id=call["id"], name=call["name"], status="error", id=f"stopped-{call['id']}"
        )
        for call, reply in known
    ]
