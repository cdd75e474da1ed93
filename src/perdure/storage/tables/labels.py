"""`perdure_labels`: digests of the metadata in a thread's config, by which threads can be found."""

import json
from collections.abc import Mapping
from typing import Any

from perdure.core.codec import views
from perdure.core.codec.digest import digest
from perdure.storage.database import Session


def label(name: str, value: Any) -> str:
    """Digest one entry. The number 7 and the text "7" match, as a filter in a URL cannot tell them apart."""
    return digest(name, value if isinstance(value, str) else json.dumps(value, sort_keys=True))


def metadata(options: bytes) -> dict[str, Any]:
    """Return the metadata in a thread's stored options, as JSON data."""
    shown = views.shown(options)
    return dict(shown[1].get("metadata") or {}) if isinstance(shown, list) else {}


def attach(session: Session, thread_id: str, entries: Mapping[str, Any]) -> None:
    for name, value in entries.items():
        session.put("perdure_labels", label=label(name, value), thread_id=thread_id)
