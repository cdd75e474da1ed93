"""Lending the worker's credentials to nodes, in `configurable` and the context. They are never stored."""

import copy
import inspect
import typing
from collections.abc import Mapping
from typing import Any

from perdure.core.validation import Options


def in_config(options: Options, credentials: Mapping[str, str]) -> Options:
    configurable = {**options.config.get("configurable", {}), **credentials}
    return Options(options.context, {**options.config, "configurable": configurable})


def in_context(context: Any, schema: Any, credentials: Mapping[str, str]) -> Any:
    """Return the context with those credentials that the graph's context schema has a field for."""
    classes = getattr(typing.get_origin(schema) or schema, "__mro__", ())
    fields = {name for cls in classes for name in inspect.get_annotations(cls)}
    lent = {name: value for name, value in credentials.items() if name in fields}
    if not lent:
        return context
    if context is None or isinstance(context, Mapping):
        return {**(context or {}), **lent}
    context = copy.copy(context)
    for name, value in lent.items():
        object.__setattr__(context, name, value)
    return context
