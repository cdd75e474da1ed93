"""Translating the event log to AG-UI. It reads nothing else, so one log always gives the same stream."""

import itertools
from typing import Any

from ag_ui import core as ui

from perdure.core import state_changes
from perdure.core.types.agui import AguiRun
from perdure.core.types.status import ENDED, Event
from perdure.gateway.agui import messages
from perdure.gateway.agui.messages import FIELD
from perdure.gateway.agui.transcript import Events, Transcript


class Translator:
    """Translates one run's events, starting from the `state` at its origin."""

    def __init__(self, run: AguiRun, state: dict[str, Any]) -> None:
        self._run, self._state = run, state
        self._steps: dict[str, str] = {}
        """The names of those that are open. A client refuses two of one name."""
        self.transcript = Transcript(run.messages)
        self.transcript.save(state.get(FIELD))

    @property
    def state(self) -> dict[str, Any]:
        return {name: value for name, value in self._state.items() if name != FIELD}

    @property
    def has_messages(self) -> bool:
        return isinstance(self._state.get(FIELD), list)

    def begin(self) -> Events:
        """Yield the run's opening events. Call it once it has been fed the events before the run."""
        for warning in self._run.warnings:
            yield ui.CustomEvent(name="perdure.warning", value=warning)
        if self._state:
            yield ui.StateSnapshotEvent(snapshot=self.state)
        yield from self.transcript.begin(is_out_of_order=self._run.is_out_of_order)
        for name in self._steps.values():
            yield ui.StepStartedEvent(step_name=name)

    def feed(self, event: Event) -> Events:
        data, transcript = event.data, self.transcript
        match event.type:
            case "token":
                yield from transcript.add_text(data["step"], data["message"], data["text"])
            case "tool_call":
                call = data["id"], data["name"], data["arguments"]
                yield from transcript.add_call(data["step"], data["message"], *call)
            case "tool_result":
                reply = {**data, "role": "tool", "id": data["message"], "tool_call_id": data["id"]}
                yield from transcript.add_result(data["step"], messages.from_state(reply, 0))
            case "message_finished":
                yield from transcript.close(data["message"])
            case "message_dropped":
                yield from transcript.drop(lambda _, id: id == data["message"])
            case "step_started":
                yield from self._end_step(data["step"], is_done=False)
                yield self._start_step(data)
            case "step_finished":
                yield from self._end_step(data["step"], is_done=data["outcome"] == "done")
            case "state":
                yield from self._change(data["changes"], closes_step=data["checkpoint"] is not None)
            case "custom":
                yield ui.CustomEvent(name=data["name"] or "custom", value=data["value"])
            case "retrying":
                yield ui.CustomEvent(name="perdure.retrying", value=data)
            case "status":
                if data["state"] in ENDED:
                    yield from transcript.close_step(is_news=False)
                    yield from self._end_steps()
                yield ui.CustomEvent(name="perdure.status", value=data)

    def finish(self) -> Events:
        """Yield the run's closing events, all but the last."""
        yield from self.transcript.finish()
        yield from self._end_steps()
        yield ui.StateSnapshotEvent(snapshot=self.state)

    def _start_step(self, data: dict[str, Any]) -> ui.BaseEvent:
        name, taken = "/".join(data["path"]), set(self._steps.values())
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(len(taken) + 1)))
        self._steps[data["step"]] = next(each for each in names if each not in taken)
        about = {"node": data["node"], "attempt": data["attempt"]}
        return ui.StepStartedEvent(step_name=self._steps[data["step"]], metadata={"perdure": about})

    def _end_step(self, step: str, *, is_done: bool) -> Events:
        if not is_done:
            yield from self.transcript.drop(lambda of, _: of == step)
        if name := self._steps.pop(step, None):
            yield ui.StepFinishedEvent(step_name=name)

    def _end_steps(self) -> Events:
        while self._steps:
            yield ui.StepFinishedEvent(step_name=self._steps.popitem()[1])

    def _change(self, changes: list[dict[str, Any]], *, closes_step: bool) -> Events:
        before, self._state = self._state, state_changes.changed(self._state, changes)
        for change in changes:
            if change["field"] == FIELD:
                self.transcript.save(self._state.get(FIELD), change.get("keep", 0))
        if closes_step:
            yield from self.transcript.close_step(is_news=bool(before))
            yield from self._end_steps()
        elif any(change["field"] == FIELD for change in changes):
            yield from self.transcript.snapshot()
        if not before:
            yield ui.StateSnapshotEvent(snapshot=self.state)
        elif patch := [op for c in changes if c["field"] != FIELD for op in _patch(c, before, self._state)]:
            yield ui.StateDeltaEvent.model_validate({"delta": patch})


def _patch(change: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> list[dict[str, Any]]:
    """Express one field's change as JSON Patch operations."""
    name = change["field"]
    path = "/" + name.replace("~", "~0").replace("/", "~1")
    if name not in after:
        return [{"op": "remove", "path": path}] if name in before else []
    if isinstance(before.get(name), list) and change.get("keep") == len(before[name]):
        return [{"op": "add", "path": f"{path}/-", "value": item} for item in change["items"]]
    return [{"op": "add", "path": path, "value": after[name]}]
