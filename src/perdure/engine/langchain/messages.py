"""A conversation's open tool calls. Providers refuse a history in which one has no reply right after it."""

from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage


def open_calls(value: Any) -> list[Any]:
    """Return the unanswered calls at the end of `value`, if it is a list of messages."""
    answered = set()
    for message in reversed(value) if isinstance(value, list) else ():
        if not isinstance(message, ToolMessage):
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return [call for call in calls if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def closings(value: Any, tool_reply: Callable[[str], Any], incoming: Any) -> list[ToolMessage]:
    """Make a reply to each call that `incoming` leaves open. `tool_reply` gives the tool's, or a text."""
    answered = [
        each.get("tool_call_id") if isinstance(each, dict) else getattr(each, "tool_call_id", None)
        for each in (incoming if isinstance(incoming, list) else [incoming])
    ]
    replies = []
    for call in open_calls(value):
        if (id := call["id"]) not in answered:
            if not isinstance(reply := tool_reply(id or ""), ToolMessage):
                reply = ToolMessage(
                    reply, tool_call_id=id, name=call["name"], status="error", id=f"stopped-{id}"
                )
            replies.append(reply)
    return replies
