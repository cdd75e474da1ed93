"""Naming a stored value's class, and finding it again in another process."""

import importlib
import sys
from functools import reduce
from weakref import WeakValueDictionary

from perdure.core.codec.released_names import STORED_AS
from perdure.core.errors import BadValue

# Classes with no importable name: made inside a function, or a generic model with its arguments.
_unimportable: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()

_SLOTTED_RECORDS = {
    ("langgraph.types", "Send"),
    ("langgraph.store.base", "Item"),
    ("langgraph.store.base", "SearchItem"),
}


def name_of(cls: type) -> tuple[str, str]:
    """Return the module and the name that a stored value of this class carries."""
    module, name = cls.__module__, cls.__qualname__
    if getattr(sys.modules.get(module), name, None) is not cls:
        _unimportable[module, name] = cls
    return (STORED_AS[module] if module in STORED_AS else module), name  # noqa: SIM401 (`get` is slower)


def find(module: str, name: str) -> type:
    """Return the class with this stored name. Raises `BadValue` if there is none."""
    if known := _unimportable.get((module, name)):
        return known
    try:
        found: object = reduce(
            getattr, name.split("."), sys.modules.get(module) or importlib.import_module(module)
        )
    except AttributeError:
        found = _search(module, name) if "<locals>" in name or "[" in name else None
    except Exception as error:
        raise BadValue(f"its class {module}.{name} cannot be imported ({error})") from error
    if not isinstance(found, type):
        raise BadValue(f"its class {module}.{name} no longer exists")
    return found


def is_slotted_record(cls: type) -> bool:
    """Whether this is one of LangGraph's records that are dataclasses in all but name."""
    return (cls.__module__, cls.__qualname__) in _SLOTTED_RECORDS


def is_v1_model(cls: type) -> bool:
    v1 = sys.modules.get("pydantic.v1")
    return v1 is not None and issubclass(cls, v1.BaseModel)


def _search(module: str, name: str) -> type | None:
    """Find the newest live class of that name, among all that this process has defined."""
    found, seen, queue = None, set(), [object]
    for parent in queue:
        for cls in type.__subclasses__(parent):
            if id(cls) not in seen:
                seen.add(id(cls))
                queue.append(cls)
                if cls.__qualname__ == name and cls.__module__ == module:
                    found = _unimportable[module, name] = cls
    return found
