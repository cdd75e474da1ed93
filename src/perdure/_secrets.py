"""The credentials that this process lends to nodes, so that they can be kept out of all that it stores."""

MIN_LENGTH = 8
"""A shorter value would turn up in other text by chance, so it is lent but not watched for."""

_names: dict[str, str] = {}


def watch(name: str, value: str) -> None:
    global _names  # replaced whole, because other threads are reading it
    if len(value) >= MIN_LENGTH:
        _names = {**_names, value: name}


def found_in(data: bytes) -> str | None:
    """The name of a credential whose value is in `data`."""
    return next((name for value, name in _names.items() if value.encode(errors="replace") in data), None)


def redact(text: str) -> str:
    for value, name in _names.items():
        text = text.replace(value, f"[{name}]")
    return text
