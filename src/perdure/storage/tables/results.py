"""`perdure_values`: the result or the error of a thread's current run, apart from the row that steps read."""

import json
from typing import Any, Literal

from perdure.core.codec.encoding import encode
from perdure.core.codec.secrets import redact
from perdure.core.text import to_json
from perdure.storage.database import Private, Session

_Name = Literal["result", "error"]
_WHERE = "FROM perdure_values WHERE thread_id = ? AND name = ?"


def keep_result(session: Session, thread_id: str, result: Any) -> None:
    drop(session, thread_id, "result")  # a thread can be paused, and edited, on its last step
    _keep(session, thread_id, "result", encode(result), to_json(result))


def keep_error(session: Session, thread_id: str, error: str) -> None:
    """Store the error, unless another task of the same step has stored one."""
    _keep(session, thread_id, "error", None, to_json(redact(error)))


def drop(session: Session, thread_id: str, name: _Name) -> None:
    session.send(f"DELETE {_WHERE}", [thread_id, name])


def encoded_result(session: Session, thread_id: str) -> bytes | None:
    found: bytes | None = session.value(f"SELECT value {_WHERE}", [thread_id, "result"])
    return found


def read_json(session: Session, thread_id: str, name: _Name) -> Any:
    """Return the result or the error as JSON data, or None."""
    return json.loads(session.value(f"SELECT value_json {_WHERE}", [thread_id, name]) or "null")


def _keep(session: Session, thread_id: str, name: _Name, value: bytes | None, as_json: str) -> None:
    values = {"value": Private(value), "value_json": Private(as_json)}
    session.put("perdure_values", thread_id=thread_id, name=name, **values)
