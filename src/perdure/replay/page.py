"""A replay as one HTML page, with no script. All text goes through `_tag`, which escapes it."""

import html
from importlib.resources import files
from typing import Any

from perdure.core.text import printable
from perdure.core.types.replay import Change, Divergence, Mechanism, Replay, Step
from perdure.replay import summaries
from perdure.threads.history import path_of

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_FINDERS = {
    "temporal": "Temporal's replay",
    "langgraph": "LangGraph's replay",
    "both": "comparing the two records",
}
_WIDTH = 2000
_SHOWN = 6
"""Changes of a step that are shown before the rest fold away."""


class _Markup(str):
    """Text that is already HTML."""


def render(replay: Replay) -> str:
    style = _Markup(files("perdure.replay").joinpath("page.css").read_text(encoding="utf-8"))
    with_run = any(event["run"] > 1 for step in replay.steps for event in step.events)
    first = next((step for step in replay.steps if not step.agree), None)
    head = [
        _Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        _Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        _tag("title", "", f"Replay of {replay.thread}"),
        _tag("style", "", style),
    ]
    temporal = _mechanism("Temporal", "Replays decisions, and reuses results", replay.temporal)
    langgraph = _mechanism("LangGraph", "Restores state, and takes each step again", replay.langgraph)
    body = [
        _tag("p", "eyebrow", "Perdure replay of thread ", _tag("b", "", replay.thread), f" ({replay.graph})"),
        _tag("h1", "agree" if replay.agree else "differ", summaries.verdict(replay)),
        *(_tag("p", "note", note) for note in replay.notes),
        *([_divergence(replay.divergence)] if replay.divergence else []),
        _tag("div", "row heads", temporal, _tag("div", "spine"), langgraph),
        *(_step(step, with_run, step is first) for step in replay.steps),
    ]
    inside = _tag("head", "", *head) + _tag("body", "", _tag("main", "", *body))
    return f'<!doctype html>\n<html lang="en">{inside}</html>\n'


def _divergence(found: Divergence) -> _Markup:
    diff = [_tag("p", "dim", "Recorded → replayed"), *map(_change, found.diff)] if found.diff else []
    link = _Markup('<a href="#first">Go to the step</a>')
    heading = _tag("h2", "", f"Found by {_FINDERS[found.found_by]}")
    return _tag("section", "card problem", heading, _tag("p", "", found.problem), *diff, link)


def _mechanism(name: str, what: str, did: Mechanism | None) -> _Markup:
    facts = {"History": "aged out"}
    if did:
        facts = {
            "Ran again": did.ran_again,
            "Reused": did.reused,
            "Read": summaries.size(did.bytes_read),
            "Took": f"{did.seconds:.2f} s",
        }
    pairs = (part for term, fact in facts.items() for part in (_tag("dt", "", term), _tag("dd", "", fact)))
    heading = _tag("h2", "", name), _tag("p", "dim", what)
    return _tag("section", f"card {name.lower()}", *heading, _tag("dl", "", *pairs))


def _step(step: Step, with_run: bool, is_first_to_differ: bool) -> _Markup:
    changes = [_change(each) for each in step.changes]
    if len(changes) > _SHOWN:
        summary = _tag("summary", "", f"{len(changes) - _SHOWN} more")
        changes[_SHOWN:] = [_tag("details", "", summary, *changes[_SHOWN:])]
    within = f"in {path_of(step.namespace)}: " if step.namespace else ""
    title = _tag("span", "dim", within), _tag("b", "", summaries.title(step))
    right = [
        _tag("p", "title", *title, _tag("code", "dim", step.checkpoint or "")),
        *(_tag("p", "mark", summaries.answer(each, _WIDTH)) for each in step.answers),
        *(_tag("p", "mark", summaries.effect(each)) for each in step.effects),
        *changes,
        *([_tag("p", "dim" if step.agree else "differ", step.note)] if step.note else []),
    ]
    left = _tag("div", "card temporal" if step.events else "", *(_event(e, with_run) for e in step.events))
    dot = _tag("span", "dot", str(step.step) if step.agree else f"✗ {step.step}")
    kind = "row" + (" nested" if step.namespace else "") + ("" if step.agree else " bad")
    anchor = _Markup('<span id="first"></span>' if is_first_to_differ else "")
    return _tag("div", kind, left, _tag("div", "spine", anchor, dot), _tag("div", "card langgraph", *right))


def _event(event: dict[str, Any], with_run: bool) -> _Markup:
    attempts, is_dim = event.get("attempts") or 0, summaries.is_bookkeeping(event)
    return _tag(
        "p",
        "event dim" if is_dim else "event",
        _tag("code", "ids dim", summaries.event_ids(event, with_run)),
        _tag("b" if event["kind"] == "activity" else "mark", "", summaries.event_name(event)),
        _tag("span", "", event["outcome"] or ""),
        *([_tag("mark", "", f"attempt {attempts}")] if attempts > 1 else []),
        *([_tag("span", "dim", event["worker"])] if event.get("worker") and not is_dim else []),
    )


def _change(each: Change) -> _Markup:
    sign, text = summaries.change(each, _WIDTH)
    return _tag("pre", {"+": "added", "-": "removed", "~": "changed"}[sign], f"{sign} {text}")


def _tag(name: str, classes: str, *content: str) -> _Markup:
    inside = "".join(each if isinstance(each, _Markup) else html.escape(printable(each)) for each in content)
    attribute = f' class="{classes}"' if classes else ""
    return _Markup(f"<{name}{attribute}>{inside}</{name}>")
