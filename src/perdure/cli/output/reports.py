"""A thread's effects, audit and budget, on the screen."""

import shlex
from collections.abc import Sequence

from rich.text import Text

from perdure.cli.output.screen import Screen
from perdure.core.text import brief, plain, printable, readable
from perdure.core.types.status import AuditEntry, Effect, Usage

_EFFECT_COLOURS = {"done": "green", "unknown": "yellow", "conflict": "yellow", "sending": "cyan"}
_EVENT_COLOURS = {"granted": "green", "refused": "red", "rejected": "red", "voided": "yellow"}


def effects(screen: Screen, thread_id: str, effects: Sequence[Effect]) -> None:
    if screen.as_json:
        screen.json(effects)
        return
    if not effects:
        screen.note("This thread has called no declared effect.")
    for each in effects:
        state = each.state.replace("_", " "), _EFFECT_COLOURS.get(each.state, "")
        screen.print(Text.assemble((each.name, "bold"), f" in {each.node}: ", state, (f"  {each.id}", "dim")))
        facts = {
            "key": each.key if each.key != each.id else None,
            "arguments": brief(readable(each.arguments)),
            "attempts": str(each.attempts),
            "receipt": None if each.receipt is None else brief(readable(each.receipt)),
            "grant": each.grant,
            "note": each.note,
            "DUPLICATE": brief(readable(each.duplicates)) if each.duplicates else None,
        }
        for name, fact in facts.items():
            if fact:
                screen.print(
                    Text.assemble((f"  {name:10} ", "bold red" if name.isupper() else "dim"), printable(fact))
                )
    how_to_resolve(screen, thread_id, effects)


def how_to_resolve(screen: Screen, thread_id: str, effects: Sequence[Effect]) -> None:
    for each in effects:
        command = f"perdure resolve {shlex.quote(thread_id)} {each.id}"
        if each.state == "unknown":
            screen.hint("If it happened", f"{command} --done --receipt JSON")
            screen.hint("If not, to send it", f"{command} --not-done")
        elif each.state == "conflict":
            screen.hint("To let the earlier call stand for this one", f"{command} --done")
            screen.hint(
                "To refuse this one" if each.has_business_key else "To send this one too",
                f"{command} --not-done",
            )


def audit(screen: Screen, trail: Sequence[AuditEntry]) -> None:
    if screen.as_json:
        screen.json(trail)
        return
    rows: list[list[str | Text]] = [
        [
            f"{each.at.astimezone():%Y-%m-%d %H:%M:%S}",
            Text(each.event, _EVENT_COLOURS.get(each.event, "")),
            each.by or "",
            each.detail,
        ]
        for each in trail
    ]
    screen.table(["TIME", "EVENT", "BY", "DETAIL"], rows)


def usage(screen: Screen, lines: Sequence[Usage]) -> None:
    if screen.as_json:
        screen.json(lines)
        return
    rows: list[list[str | Text]] = [
        [
            each.agent or "(thread)",
            each.kind,
            Text(plain(each.spent), "yellow" if each.limit is not None and each.spent >= each.limit else ""),
            "" if each.limit is None else plain(each.limit),
        ]
        for each in lines
    ]
    screen.table(["AGENT", "KIND", "SPENT", "LIMIT"], rows)
