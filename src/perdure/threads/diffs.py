"""The differences between two pieces of JSON data."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from perdure.core.types.replay import Change

MAX_CHANGES = 200
"""For one step. The rest are summed up in one more."""


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    found = _walk("", dict(before), dict(after))
    changes = list(islice(found, MAX_CHANGES))
    if more := sum(1 for _ in found):
        changes.append(Change(path="…", kind="added", after=f"{more} more changes"))
    return changes


def _walk(path: str, before: Any, after: Any) -> Iterator[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _member(
                f"{path}.{key}" if path else key, before, after, key, key in before, key in after
            )
    elif isinstance(before, list) and isinstance(after, list):
        for at in range(max(len(before), len(after))):
            yield from _member(f"{path}[{at}]", before, after, at, at < len(before), at < len(after))
    elif before != after or type(before) is not type(after):
        yield Change(path=path, kind="changed", before=before, after=after)


def _member(
    path: str, before: Any, after: Any, key: Any, was_there: bool, is_there: bool
) -> Iterator[Change]:
    if not was_there:
        yield Change(path=path, kind="added", after=after[key])
    elif not is_there:
        yield Change(path=path, kind="removed", before=before[key])
    else:
        yield from _walk(path, before[key], after[key])
