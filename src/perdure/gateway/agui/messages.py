"""Messages as a graph's state has them, and as AG-UI does. Both are JSON data here."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from perdure.core.errors import Invalid
from perdure.core.text import readable

Message = dict[str, Any]
FIELD = "messages"

_ROLES = {"human": "user", "ai": "assistant", "aimessagechunk": "assistant", "humanmessagechunk": "user"}
_MEDIA = {"image": "image", "audio": "audio", "video": "video", "document": "file"}
_SOURCES = {"data": "base64", "url": "url", "file": "file_id"}


def from_state(item: Any, place: int) -> Message:
    """Convert a LangChain message, or anything that one can be made of, to AG-UI's form."""
    if not isinstance(item, dict):
        is_pair = isinstance(item, list) and len(item) == 2
        item = {"role": item[0], "content": item[1]} if is_pair else {"role": "user", "content": item}
    role = str(item.get("role") or item.get("type")).lower()
    role, text = _ROLES.get(role, role), text_of(item.get("content"))
    message = {"id": str(item.get("id") or f"message-{place}"), "role": role, "content": text}
    if role == "tool":
        message["toolCallId"] = str(item.get("tool_call_id"))
        return message | ({"error": text} if item.get("status") == "error" else {})
    if role == "user":
        return message | {"content": _parts(item.get("content")) or text}
    if role not in ("system", "developer"):
        given = item.get("tool_calls")
        calls = [_call(each) for each in (given if isinstance(given, list) else ()) if isinstance(each, dict)]
        return message | {"role": "assistant"} | ({"toolCalls": calls} if calls else {})
    return message


def to_state(message: Message) -> dict[str, Any]:
    """Convert a message to the form that LangChain's `convert_to_messages` and providers take."""
    content = message.get("content") or ""
    made = {"id": message["id"], "role": message["role"], "content": content}
    if isinstance(content, list):
        made["content"] = [_block(part) for part in content]
    if message["role"] == "tool":
        made["tool_call_id"] = message["toolCallId"]
        made["content"] = made["content"] or message.get("error") or ""
        made |= {"status": "error"} if message.get("error") else {}
    if calls := message.get("toolCalls"):
        made["tool_calls"] = [
            tool_call(each["id"], each["function"]["name"], each["function"]["arguments"] or "{}")
            for each in calls
        ]
    return made


def text_of(content: Any) -> str:
    if isinstance(content, list):
        parts = (c.get("text") if isinstance(c, dict) and c.get("type") == "text" else c for c in content)
        return "".join(each for each in parts if isinstance(each, str))
    return content if isinstance(content, str) else "" if content is None else readable(content)


def tool_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def gist(message: Message) -> tuple[Any, ...]:
    """Reduce a message to what it says. Arguments are data, because a model spaces its JSON as it likes."""
    calls = [(c["id"], c["function"]["name"], arguments_of(c)) for c in message.get("toolCalls", ())]
    return message["role"], text_of(message.get("content")), calls, message.get("toolCallId")


def arguments_of(call: Mapping[str, Any]) -> Any:
    with suppress(ValueError):
        return json.loads(call["function"]["arguments"] or "{}")
    return call["function"]["arguments"]


def open_calls(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return the last assistant message's calls that have no reply after it."""
    answered = set()
    for message in reversed(messages):
        if message["role"] != "tool":
            return [call for call in message.get("toolCalls", ()) if call["id"] not in answered]
        answered.add(message["toolCallId"])
    return []


def keeps_order(held: Sequence[Message], snapshot: Sequence[Message]) -> bool:
    """Return whether a client that has `held` ends up in the snapshot's order. It only adds at the end."""
    ids = [message["id"] for message in snapshot]
    wanted = set(ids)
    kept = [message["id"] for message in held if message["id"] in wanted]
    return kept == ids[: len(kept)]


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(function := call.get("function"), dict):
        return tool_call(str(call.get("id")), str(function.get("name")), text_of(function.get("arguments")))
    return tool_call(str(call.get("id")), str(call.get("name")), readable(call.get("args") or {}))


def _block(part: Mapping[str, Any]) -> dict[str, Any]:
    """Convert an AG-UI content part to a LangChain content block."""
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] not in _MEDIA:
        raise Invalid(f"A message's parts may be text, {', '.join(_MEDIA)}, but not {part['type']}.")
    source = part["source"]
    block = {"type": _MEDIA[part["type"]], _SOURCES[source["type"]]: source["value"]}
    return block | ({"mime_type": source["mimeType"]} if source.get("mimeType") else {})


def _parts(content: Any) -> list[dict[str, Any]] | None:
    """Convert LangChain content blocks to AG-UI parts. None if there is only text."""
    parts: list[dict[str, Any]] = []
    for block in content if isinstance(content, list) else ():
        given = block.get("type") if isinstance(block, dict) else None
        kind = next((ours for ours, theirs in _MEDIA.items() if theirs == given), None)
        if kind is None:
            parts += [{"type": "text", "text": text}] if (text := text_of([block])) else []
            continue
        for source, where in _SOURCES.items():
            if isinstance(block.get(where), str):
                about = {"mimeType": str(block.get("mime_type") or "application/octet-stream")}
                about = about if source == "data" or block.get("mime_type") else {}
                parts.append({"type": kind, "source": {"type": source, "value": block[where], **about}})
    return parts if any(part["type"] != "text" for part in parts) else None
