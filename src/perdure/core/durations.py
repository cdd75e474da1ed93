"""Lengths of time, as users write and read them."""

import re
from datetime import UTC, datetime, timedelta

from perdure.core.errors import Refused
from perdure.core.text import brief

Duration = float | str | timedelta
"""Seconds, a timedelta, or text such as "90s", "15m", "1h30m", "3d" or "2w"."""

LONGEST = 100 * 365 * 86400

_UNITS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"\s*([0-9]+(?:\.[0-9]+)?)\s*([wdhms])\s*"


def seconds(what: str, given: object) -> float:
    found: float = -1
    if isinstance(given, timedelta):
        found = given.total_seconds()
    elif isinstance(given, int | float) and not isinstance(given, bool):
        found = given
    elif isinstance(given, str) and len(given) < 100:
        text = given + "s" if given[-1:].isdigit() and not re.search("[a-z]", given) else given
        if re.fullmatch(f"(?:{_PART})+", text):
            found = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    if not 0 <= found <= LONGEST:
        raise Refused(
            f'{what} cannot be {brief(repr(given), 40)}. Give seconds, or a time such as "90s", "15m", '
            '"1h30m" or "3d", up to 100 years.'
        )
    return float(found)


def moment_or_seconds(what: str, given: object) -> datetime | float:
    """Read a duration, or a moment from a datetime or ISO 8601 text. With no zone it is this machine's."""
    if isinstance(given, str) and re.match(r"[0-9]{4}-", given):
        try:
            given = datetime.fromisoformat(given)
        except ValueError:
            raise Refused(
                f"{what} '{brief(str(given), 40)}' is no date. Write it as 2030-01-31T09:00Z."
            ) from None
    if not isinstance(given, datetime):
        return seconds(what, given)
    if not 1971 <= given.year <= 2200:
        raise Refused(f"{what} must be between the years 1971 and 2200.")
    return given.astimezone(UTC)


def in_words(length: float) -> str:
    unit = next((unit for unit in "dhm" if length >= 2 * _UNITS[unit]), "s")
    return f"{round(length / _UNITS[unit], 1):g}{unit}"


def on_the_clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
