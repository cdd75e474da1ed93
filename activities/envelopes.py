"""Reading the plain JSON that stock Temporal clients send."""

import json
from typing import Any

from perdure._errors import Refused
from perdure._messages import PAUSE_PREFIX, RESUME_SIGNAL, Signal
from perdure._text import brief
from perdure.approvals import signing
from perdure.storage import answers
from perdure.storage.answers import Answer
from perdure.storage.database import Session
from perdure.storage.requests import Request

_START = '{"graph": "NAME", "input": {...}}'
_ANSWER = '{"interrupt_id": "ID", "value": ..., "by": "NAME"}'


def read_start(thread_id: str, body: str | None, signing_key: str | None) -> Request:
    given = _object(body, "workflow's input", _START, {"graph", "input", "context", "config", "by"})
    if "graph" not in given:
        raise Refused(f"The workflow's input names no graph. Send {_START}.")
    if signing_key and "by" in given:
        raise Refused(
            "With signed answers on, a start from Temporal cannot name its requester. Use `perdure start`."
        )
    options = given.get("context"), given.get("config")
    return Request(thread_id, given["graph"], given.get("input", {}), *options, by=given.get("by"))


def read_signal(session: Session, thread_id: str, signal: Signal, signing_key: str | None) -> list[str]:
    """Record what the signal says, even if it is malformed. Returns the ids of its answers."""
    try:
        if (stored := _stored_answer(signal.body)) and answers.exists(session, thread_id, stored):
            return [stored]
        sent = _resumes(signal) if signal.name == RESUME_SIGNAL else [_answer(signal)]
    except Refused as refusal:
        answers.submit(session, thread_id, Answer(signal.id, "", signal.body, None), refusal.reason)
        return [signal.id]
    unsigned = _unsigned(signing_key, thread_id, signal)
    for answer in sent:
        answers.submit(session, thread_id, answer, unsigned)
    return [answer.id for answer in sent]


def _unsigned(signing_key: str | None, thread_id: str, signal: Signal) -> str | None:
    try:
        if signing_key and signal.name == RESUME_SIGNAL:
            return "With signed answers on, a raw signal cannot resume a thread. Use `perdure resume`."
        if signing_key:
            signing.verify(signing_key, thread_id, json.loads(signal.body or "{}"))
    except Refused as refusal:
        return refusal.reason
    return None


def _stored_answer(body: str | None) -> str | None:
    """Perdure's own client stores the answer first, and signals only its id."""
    given = json.loads(body or "null")
    stored = given.get("answer_id") if isinstance(given, dict) else None
    return brief(stored) if isinstance(stored, str) else None


def _answer(signal: Signal) -> Answer:
    given = _object(
        signal.body,
        "answer signal",
        _ANSWER,
        {"interrupt_id", "value", "by", "roles", "expires", "signature"},
    )
    if not isinstance(given.get("interrupt_id"), str) or "value" not in given:
        raise Refused(f"The answer signal needs an interrupt_id and a value. Send {_ANSWER}.")
    if given["interrupt_id"].startswith(PAUSE_PREFIX):
        raise Refused("A breakpoint takes no answer. Send the resume signal.")
    return Answer(signal.id, given["interrupt_id"], given["value"], given.get("by"), given.get("roles", ()))


def _resumes(signal: Signal) -> list[Answer]:
    given = (
        {} if signal.body in ("", "null") else _object(signal.body, "resume signal", '{"by": "NAME"}', {"by"})
    )
    if not signal.pauses:
        raise Refused("The thread was not paused at a breakpoint when the resume signal arrived.")
    return [Answer(f"{signal.id}-{n}", pause, None, given.get("by")) for n, pause in enumerate(signal.pauses)]


def _object(body: str | None, what: str, example: str, keys: set[str]) -> dict[str, Any]:
    given = json.loads(body) if body else None
    if not isinstance(given, dict):
        raise Refused(f"The {what} must be one JSON object. Send {example}.")
    if unknown := sorted(given.keys() - keys):
        raise Refused(f"The {what} has the unknown key '{brief(unknown[0], 40)}'. Send {example}.")
    return given
