"""A replay's steps in words, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from perdure.core.text import brief, counted, readable
from perdure.core.types.replay import Change, Replay, Step
from perdure.storage.langgraph.records import START
from perdure.threads.history import path_of


def verdict(replay: Replay) -> str:
    if replay.divergence:
        return f"The replay diverges at step {label(replay.divergence.namespace, replay.divergence.step)}."
    steps = counted(sum(bool(step.tasks) for step in replay.steps), "step")
    if replay.temporal:
        return f"The two replays agree on {steps}."
    return f"The checkpoints replay as recorded, over {steps}."


def label(namespace: str, step: int) -> str:
    return f"{path_of(namespace)} {step}" if namespace else str(step)


def names(nodes: Iterable[str]) -> str:
    return ", ".join(node if count == 1 else f"{node} x{count}" for node, count in Counter(nodes).items())


def title(step: Step) -> str:
    if step.tasks:
        return names(task["node"] for task in step.tasks) + ("" if step.checkpoint else " (not finished)")
    return "(input)" if step.checkpoint else "(end)"


def event_ids(event: dict[str, Any], with_run: bool) -> str:
    first, last = event["event_ids"][0], event["event_ids"][-1]
    return (f"{event['run']}:" if with_run else "") + (f"{first}-{last}" if last != first else str(first))


def event_name(event: dict[str, Any]) -> str:
    return f"{event['kind']} {event['name']}".removeprefix("activity ")


def is_bookkeeping(event: dict[str, Any]) -> bool:
    return bool(event["name"].startswith("perdure.") and event["name"] != "perdure.plan")


def change(each: Change, width: int) -> tuple[str, str]:
    """Describe a change as a sign and a text."""
    path = "input" + each.path.removeprefix(START) if each.path.startswith(START) else each.path
    before, after = (brief(readable(value), width) for value in (each.before, each.after))
    if each.kind == "changed":
        return "~", f"{brief(path, 80)}: {before} → {after}"
    sign, value = ("-", before) if each.kind == "removed" else ("+", after)
    return sign, f"{brief(path, 80)}: {value}"


def answer(each: dict[str, Any], width: int) -> str:
    return f"resume {brief(readable(each['value']), width)}" + (f" by {each['by']}" if each["by"] else "")


def effect(each: dict[str, Any]) -> str:
    sends = f", {each['attempts']} sends" if each["attempts"] > 1 else ""
    return f"effect {each['name']}: {each['state'].replace('_', ' ')}{sends}, key {each['key']}"


def size(count: int) -> str:
    if count < 1000:
        return f"{count} B"
    return f"{count / 1000:.1f} kB" if count < 10**6 else f"{count / 10**6:.1f} MB"
