"""Payloads leave out defaults, so a changed default or field would rewrite the histories of open threads."""

import json

import pytest
from pydantic import TypeAdapter

from perdure.core.messages import (
    Advance,
    Agenda,
    Decide,
    Decided,
    Ended,
    Execution,
    Finish,
    OpenInterrupt,
    Outcome,
    Register,
    Registered,
    Rejoin,
    Signal,
    Start,
    Suspend,
    Suspended,
    Work,
)
from tests.compat.pinned import fields_of, losses, pinned
from tests.compat.serverless import PAYLOADS, payload

MESSAGES = {
    "advance": Advance,
    "agenda": Agenda,
    "decide": Decide,
    "decided": Decided,
    "ended": Ended,
    "execution": Execution,
    "finish": Finish,
    "open question": OpenInterrupt,
    "outcome": Outcome,
    "park": Suspend,
    "parked": Suspended,
    "register": Register,
    "registered": Registered,
    "rejoin": Rejoin,
    "signal": Signal,
    "start": Start,
    "work": Work,
}
RELEASED = pinned("messages")


@pytest.mark.parametrize("label", MESSAGES)
def test_a_message_keeps_its_fields_defaults_and_choices(label):
    assert losses(RELEASED[label], fields_of(TypeAdapter(MESSAGES[label]))) == []


def test_a_payload_is_plain_json_without_its_defaults():
    work = {"node": "n", "checkpoint": "c"}
    given = {"kind": "next", "next": [work | {"of": 1}], "delay": 0, "is_fault": True, "moved": True}
    written = PAYLOADS.to_payload(PAYLOADS.from_payload(payload(given), Outcome))
    assert dict(written.metadata) == {"encoding": b"json/plain"}
    assert json.loads(written.data) == {"kind": "next", "next": [work], "moved": True}
