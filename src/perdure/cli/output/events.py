"""Printing a thread's event log, for `perdure watch`."""

from typing import Any

from rich.text import Text

from perdure.cli.output.screen import Screen
from perdure.core.text import brief, readable
from perdure.core.types.status import Event

_MARKS = {
    "done": ("✓", "green"),
    "waiting": ("?", "yellow"),
    "stopped": ("…", "yellow"),
    "failed": ("✗", "red"),
}
_AGAIN = {
    "lost": "after a crash",
    "failed": "after an error",
    "waiting": "after its wait",
    "stopped": "after a stop",
}


class EventLines:
    """Prints a line for each event, and streamed text as it comes."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._writing: str | None = None
        """The message or the tool call whose line is not finished."""

    def add(self, event: Event) -> None:
        data = event.data
        if event.type in ("token", "tool_call"):
            if self._writing != (writing := data.get("id") or data["message"]):
                self.end()
                self._screen.piece(f"{'':9}│ " + (f"{brief(data['name'])} " if "name" in data else ""))
            self._writing = writing
            self._screen.piece((data.get("text") or data.get("arguments", "")).replace("\n", f"\n{'':9}│ "))
        elif line := _line_for(event.type, data):
            self.end()
            mark, text = line
            clock = f"{event.at.astimezone():%H:%M:%S} "
            self._screen.print(Text.assemble((clock, "dim"), mark, f" {brief(text)}"))

    def end(self) -> None:
        if self._writing:
            self._screen.piece("\n")
        self._writing = None


def _line_for(type: str, data: dict[str, Any]) -> tuple[tuple[str, str], str] | None:
    """Return an event's mark and text, or None if it is not shown."""
    match type:
        case "step_started" if data["attempt"] > 1:
            why = _AGAIN.get(data["after"], "as its result was not saved")
            node = "/".join(data["path"])
            return ("↻", "yellow"), f"{node} is running again {why} (attempt {data['attempt']})"
        case "step_started":
            return ("▸", "cyan"), "/".join(data["path"])
        case "step_finished":
            return _MARKS[data["outcome"]], f"{'/'.join(data['path'])} {data.get('error', '')}".rstrip()
        case "message_dropped":
            return ("✗", "red"), "That reply broke off, and does not count."
        case "tool_result":
            content = data["content"]
            return ("←", "dim"), content if isinstance(content, str) else readable(content)
        case "custom":
            return ("·", "dim"), f"{data['name'] or data['node']} {readable(data['value'])}"
        case "retrying":
            return ("↻", "yellow"), f"{data['node']} {data['reason']}"
        case "question":
            return ("?", "yellow"), f"{data['node']} asks {readable(data['value'])}"
        case "answer":
            return ("!", "green"), f"{data['by'] or 'Someone'} answered {readable(data['value'])}"
        case "state" if data["changes"]:
            return ("Δ", "dim"), ", ".join(change["field"] for change in data["changes"])
        case "status":
            return ("●", "bold"), f"Turn {data['turn']} is {data['state']}. {data['reason'] or ''}".rstrip()
    return None
