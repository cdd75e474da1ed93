"""Printing a thread's checkpoints, its two replays side by side, and what a fork would repeat."""

from collections.abc import Sequence
from typing import Any

from rich.text import Text

from perdure.cli.output.screen import Row, Screen
from perdure.core.text import brief, printable, readable
from perdure.core.types.replay import Change, Checkpoint, Replay, Step
from perdure.core.types.status import Effect
from perdure.replay import summaries

_SIGNS = {"+": "green", "-": "red", "~": "yellow"}
_WIDTH, _SHOWN = 60, 5


def history(screen: Screen, checkpoints: Sequence[Checkpoint]) -> None:
    if not checkpoints:
        screen.note("This thread has no checkpoint yet.")
    for each in checkpoints:
        indent = "    " * len(each.namespace.split("|")) if each.namespace else ""
        ran, label = summaries.names(each.ran) or "(input)", summaries.label(each.namespace, each.step)
        facts = f"  {each.id}"
        facts += f"  {each.created_at.astimezone():%Y-%m-%d %H:%M:%S}" if each.created_at else ""
        screen.print(Text.assemble(indent, (printable(f"{label}  {ran}"), "bold"), (facts, "dim")))
        notes = [Text(printable(f"edited: {', '.join(each.edited)}"), "yellow")] if each.edited else []
        for line in [*_changes(each.changes, 100, 20), *notes]:
            screen.print(Text(f"{indent}  ") + line)
    if last := next((each for each in reversed(checkpoints) if not each.namespace), None):
        screen.say(f"Next: {summaries.names(last.next) or 'nothing'}", "dim")


def effects_ahead(screen: Screen, effects: Sequence[Effect]) -> None:
    def row(each: Effect) -> Row:
        choice = "reused: it has a business key" if each.has_business_key else "as --effects says"
        return each.name, each.node, brief(readable(each.arguments), 80), choice

    if effects:
        screen.table(["EFFECT", "NODE", "ARGUMENTS", "IN THE FORK"], map(row, effects))
    else:
        screen.say("No effect would happen again.")


def replay(screen: Screen, report: Replay) -> None:
    with_run = any(event["run"] > 1 for step in report.steps for event in step.events)

    def row(step: Step) -> Row:
        mark = Text("✓", "green") if step.agree else Text("✗", "bold red")
        return mark, summaries.label(step.namespace, step.step), _temporal(step, with_run), _langgraph(step)

    screen.table(["", "STEP", "TEMPORAL", "LANGGRAPH"], map(row, report.steps))
    screen.say("")
    for name, did in (("Temporal", report.temporal), ("LangGraph", report.langgraph)):
        if did:
            read = f" read {summaries.size(did.bytes_read)} in {did.seconds:.2f} s."
            screen.print(Text.assemble((name, "bold"), read))
            screen.print(Text.assemble(("  Ran again: ", "dim"), did.ran_again))
            screen.print(Text.assemble(("  Reused:    ", "dim"), did.reused))
    for note in report.notes[report.executed :]:  # the first was shown before the nodes ran
        screen.print(Text(note, "yellow"))
    screen.say(f"\n{summaries.verdict(report)}", "bold green" if report.agree else "bold red")
    if found := report.divergence:
        screen.say(found.problem + (" Recorded → replayed:" if found.diff else ""))
        for line in _changes(found.diff, 300, 20):
            screen.print(Text("  ") + line)


def _temporal(step: Step, with_run: bool) -> Text:
    shown = (event for event in step.events if not summaries.is_bookkeeping(event))
    return Text("\n").join(_event(event, with_run) for event in shown)


def _event(event: dict[str, Any], with_run: bool) -> Text:
    line = Text.assemble((f"{summaries.event_ids(event, with_run)} ", "dim"))
    line.append(brief(summaries.event_name(event), _WIDTH), "bold" if event["kind"] == "activity" else "cyan")
    line.append(f" {brief(event['outcome'] or '', _WIDTH)}")
    line.append(f" attempt {event['attempts']}" if (event.get("attempts") or 0) > 1 else "", "yellow")
    return line.append(f" {brief(event['worker'], 40)}" if event.get("worker") else "", "dim")


def _langgraph(step: Step) -> Text:
    title, checkpoint = brief(summaries.title(step), 100), (step.checkpoint or "")[:13]
    lines = [Text.assemble((title, "bold"), (f" {checkpoint}", "dim"))]
    lines += [Text(printable(summaries.answer(each, _WIDTH)), "cyan") for each in step.answers]
    lines += [Text(printable(summaries.effect(each)), "magenta") for each in step.effects]
    lines += _changes(step.changes, _WIDTH, _SHOWN)
    lines += [Text(printable(step.note), "dim" if step.agree else "red")] if step.note else []
    return Text("\n").join(lines)


def _changes(changes: Sequence[Change], width: int, most: int) -> list[Text]:
    worded = (summaries.change(each, width) for each in changes[:most])
    lines = [Text.assemble((sign, _SIGNS[sign]), f" {text}") for sign, text in worded]
    return lines + ([Text(f"… {len(changes) - most} more: use --json", "dim")] if len(changes) > most else [])
