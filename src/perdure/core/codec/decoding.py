"""Bytes back to values: the reverse of `encoding`.

Stored data can name only the kinds of class that `encoding` writes, never a function to call.
Models and dataclasses are restored without their validators and `__post_init__`, which have already
run once and need not be idempotent.
"""

import builtins
import dataclasses
import importlib
import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, time
from enum import Enum
from typing import Any

import ormsgpack
from pydantic import BaseModel, SecretBytes, SecretStr
from pydantic_core import PydanticUndefined

from perdure.core.codec import classes
from perdure.core.codec.encoding import ARGUMENTS, ARRAY, BUILTIN_BASES, FROM_ARGUMENTS, FROM_TEXT
from perdure.core.errors import BadValue


@dataclass(frozen=True, eq=False)
class Lost:
    """Stands where an object could not be restored, until the caller can say in which field."""

    reason: str


def decode(data: bytes) -> Any:
    """Turn stored bytes back into a value. Raises `BadValue` if any part cannot be restored."""
    decoder = Decoder()
    value = decoder.unpack(data)
    if decoder.lost:
        raise BadValue(decoder.lost[0].reason)
    return value


def find_lost(value: Any) -> Lost | None:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(find_lost, items)), None)
    return value if isinstance(value, Lost) else None


class Decoder:
    """Decodes without raising: what cannot be restored becomes a `Lost`, and is listed in `lost`."""

    def __init__(self) -> None:
        self.lost: list[Lost] = []

    def unpack(self, data: bytes) -> Any:
        return ormsgpack.unpackb(data, ext_hook=self._extension)

    def _extension(self, code: int, data: bytes) -> Any:
        before = len(self.lost)
        parts = self.unpack(data)
        if len(self.lost) > before:
            return self.lost[before]
        try:
            return _array(*parts) if code == ARRAY else _restore(code, *parts)
        except BadValue as error:
            self.lost.append(Lost(str(error)))
        except Exception as error:
            self.lost.append(Lost(f"its {parts[0]}.{parts[1]} no longer fits that class ({error})"))
        return self.lost[-1]


def _restore(code: int, module: str, name: str, payload: Any, *extras: Any) -> Any:
    if (module, name) == ("re", "compile"):
        return re.compile(*payload)
    cls: Any = classes.find(module, name)
    if issubclass(cls, BaseModel):
        return _model(cls, payload, *extras[1:])
    if not issubclass(cls, Enum) and hasattr(cls, "__dataclass_fields__"):
        return _dataclass(cls, payload)
    if classes.is_slotted_record(cls):
        return _fill(object.__new__(cls), payload)
    if issubclass(cls, tuple) and hasattr(cls, "_asdict"):
        return cls(**payload)
    if cls is datetime or cls is time:
        moment = cls.fromisoformat(payload)
        _, zone, fold = extras
        return moment.replace(tzinfo=zone or moment.tzinfo, fold=fold)
    if code == ARGUMENTS and cls in (str, int, *FROM_ARGUMENTS):
        return cls(*payload)
    if issubclass(cls, (Enum, SecretStr, SecretBytes, *FROM_TEXT)):
        return cls(payload)
    if issubclass(cls, BaseException):
        return _exception(cls, payload, *extras)
    if issubclass(cls, defaultdict):
        return _defaultdict(cls, payload[1], *extras)
    if issubclass(cls, BUILTIN_BASES):
        return _fill(_builtin(cls, payload), *extras)
    if classes.is_v1_model(cls):
        return cls.construct(**payload)
    raise BadValue(f"its class {module}.{name} is no longer a kind that can be stored")


def _model(
    cls: type[BaseModel], held: dict[str, Any], given: list[str], private: dict[str, Any] | None
) -> Any:
    fields: dict[str, Any] = {}
    for name, field in cls.__pydantic_fields__.items():
        if name in held:
            fields[name] = held.pop(name)
        elif field.is_required():
            raise BadValue(f"its class {cls.__name__} now requires the field {name!r}")
        else:
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    for name, attribute in cls.__private_attributes__.items():
        private = private or {}
        if name not in private and attribute.default is not PydanticUndefined:
            private[name] = attribute.get_default()
    model = cls.__new__(cls)
    state = {"__dict__": fields, "__pydantic_fields_set__": set(given)}
    if not cls.__pydantic_root_model__:
        extra = held if cls.model_config.get("extra") == "allow" else None
        state |= {"__pydantic_extra__": extra, "__pydantic_private__": private}  # type: ignore[dict-item]
    return _fill(model, state)


def _dataclass(cls: Any, held: dict[str, Any]) -> Any:
    for field in dataclasses.fields(cls):
        if field.name in held or not field.init:
            continue
        if field.default_factory is not dataclasses.MISSING:
            held[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            held[field.name] = field.default
        else:
            raise BadValue(f"its class {cls.__name__} now requires the field {field.name!r}")
    return _fill(cls.__new__(cls), held)


def _exception(cls: type[BaseException], args: list[Any], attributes: dict[str, Any]) -> Any:
    # A subclass may take other arguments than it passes on, so only the built-in part is initialised.
    base = next(parent for parent in cls.__mro__ if parent.__module__ == "builtins")
    error = base.__new__(cls, *args)
    base.__init__(error, *args)  # type: ignore[misc]
    return _fill(error, attributes)


def _defaultdict(cls: Any, items: dict[Any, Any], factory: str | None) -> Any:
    value = _builtin(cls, items)
    value.default_factory = factory and next(b for b in BUILTIN_BASES if b is getattr(builtins, factory))
    return value


def _builtin(cls: Any, contents: Any) -> Any:
    """Make a built-in value, or one of a subclass, without calling a constructor that may take anything."""
    base: Any = next(base for base in BUILTIN_BASES if issubclass(cls, base))
    if base is dict:
        value = cls.__new__(cls)
        for key, item in dict(contents).items():
            value[key] = item
    elif base in (list, set, bytearray):
        value = base.__new__(cls)
        base.__init__(value, contents)
    else:
        value = base.__new__(cls, contents)
    return value


def _array(dtype: str, shape: list[int], order: str, data: bytes, scalar: bool) -> Any:
    array = importlib.import_module("numpy").frombuffer(data, dtype=dtype).reshape(shape, order=order).copy()
    return array[()] if scalar else array


def _fill(value: Any, attributes: dict[str, Any] | None = None) -> Any:
    for name, item in (attributes or {}).items():
        object.__setattr__(value, name, item)
    return value
