"""Reading the plain JSON that stock Temporal clients send."""

import json
from typing import Any

from perdure._errors import Refused
from perdure._messages import PAUSE_PREFIX, RESUME_SIGNAL, Signal
from perdure._text import brief
from perdure.storage import answers
from perdure.storage.answers import Answer
from perdure.storage.database import Session
from perdure.storage.requests import Request

_START = '{"graph": "NAME", "input": {...}}'
_ANSWER = '{"interrupt_id": "ID", "value": ..., "by": "NAME"}'


def read_start(thread_id: str, body: str | None) -> Request:
    given = _object(body, "workflow's input", _START, {"graph", "input", "context", "config"})
    if "graph" not in given:
        raise Refused(f"The workflow's input names no graph. Send {_START}.")
    return Request(
        thread_id, given["graph"], given.get("input", {}), given.get("context"), given.get("config")
    )


def read_signal(session: Session, thread_id: str, signal: Signal) -> list[str]:
    """Record what the signal says, even if it is malformed. Returns the ids of its answers."""
    try:
        if (stored := _stored_answer(signal.body)) and answers.exists(session, thread_id, stored):
            return [stored]
        sent = _resumes(signal) if signal.name == RESUME_SIGNAL else [_answer(signal)]
    except Refused as refusal:
        answers.submit(session, thread_id, Answer(signal.id, "", signal.body, None), refusal.reason)
        return [signal.id]
    for answer in sent:
        answers.submit(session, thread_id, answer)
    return [answer.id for answer in sent]


def _stored_answer(body: str | None) -> str | None:
    """Perdure's own client stores the answer first, and signals only its id."""
    given = json.loads(body or "null")
    stored = given.get("answer_id") if isinstance(given, dict) else None
    return brief(stored) if isinstance(stored, str) else None


def _answer(signal: Signal) -> Answer:
    given = _object(signal.body, "answer signal", _ANSWER, {"interrupt_id", "value", "by"})
    if not isinstance(given.get("interrupt_id"), str) or "value" not in given:
        raise Refused(f"The answer signal needs an interrupt_id and a value. Send {_ANSWER}.")
    if given["interrupt_id"].startswith(PAUSE_PREFIX):
        raise Refused("A breakpoint takes no answer. Send the resume signal.")
    return Answer(signal.id, given["interrupt_id"], given["value"], _sender(given))


def _resumes(signal: Signal) -> list[Answer]:
    given = (
        {} if signal.body in ("", "null") else _object(signal.body, "resume signal", '{"by": "NAME"}', {"by"})
    )
    if not signal.pauses:
        raise Refused("The thread was not paused at a breakpoint when the resume signal arrived.")
    return [Answer(f"{signal.id}-{n}", pause, None, _sender(given)) for n, pause in enumerate(signal.pauses)]


def _sender(given: dict[str, Any]) -> str | None:
    sender = given.get("by")
    if sender is not None and not isinstance(sender, str):
        raise Refused('In a signal, "by" must be text.')
    return sender


def _object(body: str | None, what: str, example: str, keys: set[str]) -> dict[str, Any]:
    given = json.loads(body) if body else None
    if not isinstance(given, dict):
        raise Refused(f"The {what} must be one JSON object. Send {example}.")
    if unknown := sorted(given.keys() - keys):
        raise Refused(f"The {what} has the unknown key '{brief(unknown[0], 40)}'. Send {example}.")
    return given
