"""Watching the model calls that nodes make through LangChain, to count their tokens and their cost."""

from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import LLMResult

from perdure.core.task_exits import Blocked
from perdure.tasks.context import Scope, here
from perdure.tasks.meter import RUNNING_COSTS


class UsageHandler(BaseCallbackHandler):
    """Charges for model calls. Each task has its own, so that a call that was cut short leaves nothing."""

    raise_error = run_inline = True
    ignore_agent = ignore_chain = ignore_custom_event = ignore_retriever = ignore_retry = True

    def __init__(self) -> None:
        self._models: dict[UUID, str | None] = {}
        self._prompts: dict[UUID, Any] = {}
        self._streamed: set[UUID] = set()

    def on_llm_start(self, *arguments: Any, run_id: UUID, metadata: Any = None, **_: Any) -> None:
        if (scope := here().scope) is None:
            return
        if exit := scope.attempt.results.ended:  # a sync node's thread outlives a pause
            raise scope.exit_with(exit)
        if here().key is None:  # an exit inside an effect would put its outcome in doubt
            scope.spend(RUNNING_COSTS)
        self._models[run_id] = (metadata or {}).get("ls_model_name")
        self._prompts[run_id] = arguments[1][0]

    on_chat_model_start = on_llm_start

    def on_llm_new_token(self, *arguments: Any, run_id: UUID, **_: Any) -> None:
        self._streamed.add(run_id)
        if (scope := here().scope) and scope.attempt.results.ended and here().key is None:
            raise scope.exit_with(scope.attempt.results.ended)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._prompts.pop(run_id, None)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        asked_for, (read, written, answered_by) = self._models.pop(run_id, None), _usage(response)
        prompt = self._prompts.pop(run_id, None)
        if not read + written and run_id in self._streamed and isinstance(prompt, list):
            # Some providers report usage only when they do not stream, and a budget must still hold.
            replies = [getattr(each, "message", each.text) for each in response.generations[0]]
            read, written = count_tokens_approximately(prompt), count_tokens_approximately(replies)
        if (scope := here().scope) is None or not read + written:
            return
        price = _price(scope, answered_by) or _price(scope, asked_for)
        cost = (read * price[0] + written * price[1]) / 1e6 if price else 0
        scope.spend((), tokens=read + written, cost=cost)
        is_unpriced = price is None and scope.attempt.results.meter.is_limited(scope.payers, ["cost"])
        if is_unpriced and here().key is None:
            model = answered_by or asked_for or ""
            raise scope.exit_with(
                Blocked(f"The budget limits cost, so add the model {model!r} to [prices] in perdure.toml.")
            )


def _usage(response: LLMResult) -> tuple[int, int, str | None]:
    """Return the tokens in, the tokens out, and the model's name."""
    output = response.llm_output or {}
    message = getattr(response.generations[0][0], "message", None) if any(response.generations[:1]) else None
    about = getattr(message, "response_metadata", None) or output
    usage = getattr(message, "usage_metadata", None) or output.get("token_usage") or output.get("usage") or {}
    usage = dict(usage)
    return (
        usage.get("input_tokens") or usage.get("prompt_tokens") or 0,
        usage.get("output_tokens") or usage.get("completion_tokens") or 0,
        about.get("model_name") or about.get("model"),
    )


def _price(scope: Scope, model: str | None) -> tuple[float, float] | None:
    prices = scope.attempt.rules.prices
    fitting = [start for start in prices if (model or "").startswith(start)]
    return prices[max(fitting, key=len)] if fitting else None


handler: ContextVar[UsageHandler | None] = ContextVar("perdure_usage_handler", default=None)
