"""Who may see an interrupt on a thread that is not theirs: the roles and people that its policy names."""

import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from perdure.core.codec.encoding import digest


def person(name: str) -> str:
    """Normalise a name, so that one person cannot count twice by typing it another way."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


def of_policy(policy: Mapping[str, Any]) -> str:
    """Make the `audience` column's value. Named people are enough, as the role only narrows them."""
    named = [digest("person", person(name)) for name in policy["among"]]
    return " ".join(named or ([digest("role", policy["role"])] if policy["role"] else []))


def including(name: str, roles: Collection[str]) -> tuple[str, list[str]]:
    """Return a condition on `perdure_questions`, as `q`, and its parameters."""
    marks = [digest("person", person(name)), *(digest("role", role) for role in roles)]
    conditions = ["q.audience LIKE ?"] * len(marks) + ["q.escalated_to = ?"] * len(roles)
    return f"({' OR '.join(conditions)})", [*(f"%{mark}%" for mark in marks), *roles]
