"""Converting interrupts to AG-UI's form, and its resume entries to answers."""

from collections.abc import Sequence
from typing import Any

from ag_ui import core as ui

from perdure.core.text import brief, readable
from perdure.core.types.status import Event, Interrupt
from perdure.gateway.agui.messages import Message, arguments_of, open_calls

PAUSED = "paused:"
"""Starts the id of a pause. The number of its status event follows."""

_VERDICT = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}
_DECISIONS = {
    "type": "object",
    "properties": {
        "decisions": {
            "type": "array",
            "items": {"type": "object", "properties": {"type": {"type": "string"}}, "required": ["type"]},
        },
        **_VERDICT["properties"],  # type: ignore[dict-item]
    },
    "anyOf": [{"required": ["decisions"]}, {"required": ["approved"]}],
}


def pause_id(status: Event) -> str:
    return f"{PAUSED}{status.number}"


def as_interrupt(interrupt: Interrupt, transcript: Sequence[Message]) -> ui.Interrupt:
    """Describe an interrupt in AG-UI's form, with the tool call that it is about, if any."""
    value, schema, expires_at = interrupt.value, interrupt.response_schema, interrupt.expires_at
    about, actions = value if isinstance(value, dict) else {}, _actions(value)
    call = _text(about, "toolCallId", "tool_call_id", "tool_call")
    message = (
        value if isinstance(value, str) else _text(about, "message", "question", "preview", "description")
    )
    if interrupt.is_approval:
        schema = _VERDICT
    elif actions:
        message = "\n\n".join(_text(each, "description", "name") or "" for each in actions)
        schema, asked = schema or _DECISIONS, (actions[0].get("name"), actions[0].get("args"))
        calls = (c for c in open_calls(transcript) if (c["function"]["name"], arguments_of(c)) == asked)
        call = next((each["id"] for each in calls), None)
    hint = about.get("responseSchema") or about.get("response_schema")
    reason = "tool_call" if call else "confirmation" if interrupt.is_approval or actions else "input_required"
    return ui.Interrupt(
        id=interrupt.id,
        reason=_text(about, "reason") or reason,
        message=message or brief(readable(value), 1000),
        tool_call_id=call,
        response_schema=schema if isinstance(schema, dict) else hint if isinstance(hint, dict) else None,
        expires_at=expires_at.isoformat(timespec="milliseconds") if expires_at else None,
        metadata={"langgraph": {"raw": value}, "perdure": {"node": interrupt.node}},
    )


def as_answer(interrupt: Interrupt, payload: Any) -> Any:
    """Convert AG-UI's `{approved, editedArgs, reason}` to an approval's answer. The rest goes as it is."""
    value = interrupt.value
    verdict = {"approved": payload} if isinstance(payload, bool) else payload
    is_verdict = isinstance(verdict, dict) and isinstance(verdict.get("approved"), bool)
    if not is_verdict or not is_verdict_on(interrupt):
        return payload
    if not verdict.keys().isdisjoint(("decision", "decisions", "type")):
        return payload
    approved, edits, reason = verdict["approved"], verdict.get("editedArgs"), verdict.get("reason")
    if interrupt.is_approval:
        if approved and isinstance(edits, dict) and (left_out := value["arguments"].keys() - edits.keys()):
            lacking = brief(", ".join(sorted(left_out)))
            raise ValueError(f"editedArgs replaces all the arguments, and lacks {lacking}.")
        if approved and edits is not None:
            return {"decision": "edit", "arguments": edits}
        return {"decision": "approve"} if approved else {"decision": "reject", "reason": reason}

    def decision(action: dict[str, Any]) -> dict[str, Any]:
        if approved and edits is not None:
            return {"type": "edit", "edited_action": {"name": action.get("name"), "args": edits}}
        because = {"message": reason} if reason else {}
        return {"type": "approve"} if approved else {"type": "reject", **because}

    actions = _actions(value)
    if len(actions) > 1 and edits is not None:
        raise ValueError("This interrupt is about several tool calls. To edit one, answer with `decisions`.")
    return {"decisions": [decision(each) for each in actions]} if actions else decision(value)


def is_verdict_on(interrupt: Interrupt) -> bool:
    """Return whether it asks yes or no about an action: a guarded effect, or LangChain's middleware's."""
    value = interrupt.value
    is_tool_approval = isinstance(value, dict) and value.get("type") == "tool_approval"
    return interrupt.is_approval or bool(_actions(value)) or is_tool_approval


def _actions(value: Any) -> list[dict[str, Any]]:
    listed = value.get("action_requests") if isinstance(value, dict) else None
    return listed if isinstance(listed, list) and all(isinstance(each, dict) for each in listed) else []


def _text(about: dict[str, Any], *names: str) -> str | None:
    return next((about[name] for name in names if isinstance(about.get(name), str) and about[name]), None)
