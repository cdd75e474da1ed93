"""Values to bytes, with their types intact.

The format is LangGraph's own msgpack, so its stock serializer reads what this writes. That serializer
turns tuples into lists, flattens what is nested in a model and replaces lone surrogates. It can afford
to, because plain LangGraph keeps state in memory between nodes. Here every node reads its state back.

An extension holds `[module, class, payload, *extras]`. The stock reader ignores the extras.
"""

import dataclasses
import hashlib
import json
import re
import sys
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import ormsgpack
from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr

from perdure.core.codec import classes, secrets
from perdure.core.errors import BadValue

ONE_ARGUMENT, ARGUMENTS, KEYWORDS, METHOD, MODEL_V1, MODEL, ARRAY = range(7)

FROM_TEXT: tuple[type, ...] = (
    *(AnyUrl, Decimal, Fraction, PurePath, UUID, complex),
    *(IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network),
)
"""Types that are made again from their `str()`."""

BUILTIN_BASES: tuple[type, ...] = (str, int, float, bytes, bytearray, tuple, frozenset, list, set, dict)

_ARGUMENTS: dict[type, Callable[[Any], list[Any]]] = {
    date: lambda v: [v.year, v.month, v.day],
    deque: lambda v: [list(v), v.maxlen],
    range: lambda v: [v.start, v.stop, v.step],
    timedelta: lambda v: [v.days, v.seconds, v.microseconds],
    timezone: lambda v: list(v.__getinitargs__()),
    ZoneInfo: lambda v: [v.key],
}
FROM_ARGUMENTS = tuple(_ARGUMENTS)

_SURROGATE = re.compile("[\ud800-\udfff]")


def encode(value: Any) -> bytes:
    """Turn a value into bytes. Raises `BadValue` for one that would not come back as it is."""
    encoded = _Encoder(sort=False).pack(value)
    if name := secrets.found_in(encoded):
        raise BadValue(f"it holds the credential {name!r}, which must stay on the worker")
    return encoded


def fingerprint(value: Any, *, normalise: bool = False) -> str:
    """Hash a value, ignoring the order of its keys and, with `normalise`, its text's Unicode form."""
    return hashlib.sha256(_Encoder(sort=True, normalise=normalise).pack(value)).hexdigest()


def encoded_item(encoded: bytes, key: str) -> bytes:
    """Return one item of an encoded dict, still encoded. It imports none of the classes that it names."""
    return ormsgpack.packb(ormsgpack.unpackb(encoded, ext_hook=ormsgpack.Ext)[key])


class _Encoder:
    def __init__(self, *, sort: bool, normalise: bool = False) -> None:
        self._sort, self._normalise = sort, normalise

    def pack(self, value: Any) -> bytes:
        try:
            return ormsgpack.packb(self._lower(value))
        except (RecursionError, ormsgpack.MsgpackEncodeError):
            raise BadValue("it contains itself or is nested too deeply") from None

    def _lower(self, value: Any) -> Any:
        """Return `value` as what msgpack holds natively, with extensions for the rest."""
        cls = type(value)
        if cls is str:
            value = unicodedata.normalize("NFC", value) if self._normalise else value
            if _is_utf8(value):
                return value
            raw = value.encode("utf-8", "surrogatepass")
            return self._extension(ARGUMENTS, str, [raw, "utf-8", "surrogatepass"])
        if value is None or cls is bool or cls is float or cls is bytes:
            return value
        if cls is int:
            return value if -(2**63) <= value < 2**64 else self._extension(ARGUMENTS, int, [hex(value), 16])
        if cls is list:
            return [self._lower(item) for item in value]
        if cls is dict:
            items = (
                sorted(value.items(), key=lambda item: self.pack(item[0])) if self._sort else value.items()
            )
            if not self._normalise and all(type(key) is str and _is_utf8(key) for key in value):
                return {key: self._lower(item) for key, item in items}
            return self._extension(ONE_ARGUMENT, dict, [list(item) for item in items])
        return self._object(value, cls)

    def _object(self, value: Any, cls: type) -> ormsgpack.Ext:
        if isinstance(value, BaseModel):
            return self._model(value)
        if isinstance(value, Enum):
            return self._extension(ONE_ARGUMENT, cls, value.value)
        if dataclasses.is_dataclass(cls) or classes.is_slotted_record(cls):
            return self._extension(KEYWORDS, cls, _attributes(value))
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._extension(KEYWORDS, cls, value._asdict())
        if cls is datetime or cls is time:
            zone = value.tzinfo if isinstance(value.tzinfo, ZoneInfo) else None
            return self._extension(METHOD, cls, value.isoformat(), "fromisoformat", zone, value.fold)
        if cls in _ARGUMENTS:
            return self._extension(ARGUMENTS, cls, _ARGUMENTS[cls](value))
        if isinstance(value, SecretStr | SecretBytes):
            return self._extension(ONE_ARGUMENT, cls, value.get_secret_value())
        if isinstance(value, re.Pattern):
            return self._named(ARGUMENTS, "re", "compile", [value.pattern, value.flags])
        if isinstance(value, BaseException):
            return self._extension(ARGUMENTS, cls, list(value.args), _attributes(value))
        if cls.__module__ == "numpy":
            return self._numpy(value)
        if isinstance(value, FROM_TEXT):
            return self._extension(ONE_ARGUMENT, cls, str(value))
        if isinstance(value, defaultdict):
            return self._defaultdict(value)
        if isinstance(value, BUILTIN_BASES):
            return self._extension(ONE_ARGUMENT, cls, self._contents(value), _attributes(value))
        if classes.is_v1_model(cls):
            return self._extension(MODEL_V1, cls, dict(vars(value)))
        raise _unsupported(cls)

    def _model(self, model: BaseModel) -> ormsgpack.Ext:
        cls, held = type(model), vars(model)
        fields = {name: held[name] for name in cls.__pydantic_fields__ if name in held}
        fields.update(model.__pydantic_extra__ or {})
        given = [] if self._sort else sorted(model.model_fields_set)
        return self._extension(MODEL, cls, fields, "model_validate_json", given, model.__pydantic_private__)

    def _contents(self, value: Any) -> Any:
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, set | frozenset) and self._sort:
            return sorted(value, key=self.pack)
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        if isinstance(value, bytearray):
            return bytes(value)
        return next(base for base in BUILTIN_BASES if isinstance(value, base))(value)

    def _defaultdict(self, value: defaultdict[Any, Any]) -> ormsgpack.Ext:
        factory = value.default_factory
        if factory is not None and factory not in BUILTIN_BASES:
            raise BadValue("it holds a defaultdict whose factory is not a built-in type such as list or int")
        name = factory and factory.__name__
        return self._extension(ARGUMENTS, type(value), [None, dict(value)], name)

    def _numpy(self, value: Any) -> ormsgpack.Ext:
        numpy = sys.modules["numpy"]
        if not isinstance(value, numpy.ndarray | numpy.generic) or value.dtype.kind in "OV":
            raise _unsupported(type(value))
        layout = [value.dtype.str, list(value.shape), "C", value.tobytes(), isinstance(value, numpy.generic)]
        return ormsgpack.Ext(ARRAY, ormsgpack.packb(layout))

    def _extension(self, code: int, cls: type, *parts: Any) -> ormsgpack.Ext:
        return self._named(code, *classes.name_of(cls), *parts)

    def _named(self, code: int, module: str, name: str, *parts: Any) -> ormsgpack.Ext:
        return ormsgpack.Ext(code, ormsgpack.packb([module, name, *map(self._lower, parts)]))


def digest(*parts: object) -> str:
    """Hash JSON values into an effect's key or an interrupt's id. A change would send effects again."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _is_utf8(text: str) -> bool:
    return text.isascii() or _SURROGATE.search(text) is None


def _attributes(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)
    loose, slots = state if isinstance(state, tuple) else (state, None)
    return {
        name: item for name, item in {**(loose or {}), **(slots or {})}.items() if name != "__orig_class__"
    }


def _unsupported(cls: type) -> BadValue:
    return BadValue(f"it holds a {cls.__module__}.{cls.__qualname__}, which cannot be stored")
