"""All that a caller can read of a thread, as JSON data. A release runs this too: public API only."""

import dataclasses
import json
from datetime import datetime


def _plain(value):
    return value.isoformat() if isinstance(value, datetime) else dataclasses.asdict(value)


async def read(thread):
    """Of a thread that is not running."""
    found = {
        "status": await thread.status(),
        "values": await thread.values(),
        "history": await thread.history(),
        "events": [event async for event in thread.stream()],
        "effects": await thread.effects(),
        "audit": await thread.audit(),
        "usage": await thread.usage(),
    }
    return json.loads(json.dumps(found, default=_plain))
