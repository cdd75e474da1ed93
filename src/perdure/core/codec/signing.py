"""Signed answers: proof that a raw signal came from someone who holds the signing key."""

import hmac
import json
import time
from typing import Any

from perdure.core.errors import Refused

VALID_SECONDS = 24 * 3600


def sign(key: str, thread_id: str, signal: dict[str, Any]) -> dict[str, Any]:
    """Return the signal's body with an expiry, and a signature over all of it and the thread's id."""
    body = {**signal, "expires": int(time.time()) + VALID_SECONDS}
    return {**body, "signature": _signature(key, thread_id, body)}


def verify(key: str, thread_id: str, signal: dict[str, Any]) -> None:
    body = {name: value for name, value in signal.items() if name != "signature"}
    given = ascii(signal.get("signature")).encode()
    if not hmac.compare_digest(given, ascii(_signature(key, thread_id, body)).encode()):
        raise Refused("Answers must be signed, and this one has no valid signature. See `perdure sign`.")
    if not isinstance(body.get("expires"), int) or body["expires"] < time.time():
        raise Refused("The answer's signature has expired. Sign it again.")


def _signature(key: str, thread_id: str, body: dict[str, Any]) -> str:
    message = json.dumps([thread_id, body], sort_keys=True, separators=(",", ":"))
    return hmac.new(key.encode(), message.encode(), "sha256").hexdigest()
