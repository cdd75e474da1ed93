"""Having chat models stream inside a Perdure task, as they do under LangGraph's stream mode "messages"."""

import functools
from typing import Any

from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langgraph.constants import TAG_NOSTREAM

from perdure.tasks.context import here


def install() -> None:
    stock = BaseChatModel._should_stream

    def should_stream(self: BaseChatModel, *, run_manager: Any = None, **options: Any) -> bool:
        scope, is_hidden = here().scope, run_manager is None or TAG_NOSTREAM in run_manager.tags
        if scope and scope.attempt.rules.stream and not is_hidden and _streams_faithfully(type(self)):
            options = {"stream": True, **options}  # the model's own `disable_streaming` still holds
        return stock(self, run_manager=run_manager, **options)

    BaseChatModel._should_stream = should_stream  # type: ignore[method-assign]


@functools.cache
def _streams_faithfully(model: type) -> bool:
    """Not if streaming would go around a subclass's own `_generate`, or drop the stock fake's tool calls."""
    for cls in model.__mro__:
        if not vars(cls).keys().isdisjoint(("_stream", "_astream")):
            return cls is not GenericFakeChatModel
        if not vars(cls).keys().isdisjoint(("_generate", "_agenerate")):
            return False
    return False
