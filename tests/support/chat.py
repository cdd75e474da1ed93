"""A scripted chat model that reports its usage, can be held mid-call, and checks history as providers do."""

import asyncio
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class Gate:
    """Holds whoever passes until it is opened. It works from any thread."""

    def __init__(self):
        self.arrivals, self.is_open = 0, False

    async def __call__(self):
        self.arrivals += 1
        while not self.is_open:
            await asyncio.sleep(0.01)


class Chat(BaseChatModel):
    """A user's "use a b" calls the tools a and b. Anything else is answered with all that users have said."""

    gate: Any = None
    calls: int = 0

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.calls += 1
        owed = []
        for message in messages:
            if isinstance(message, ToolMessage):
                owed.remove(message.tool_call_id)
            else:
                assert not owed, f"the tool calls {owed} have no reply"
                owed = [call["id"] for call in getattr(message, "tool_calls", ())]
        assert not owed, f"the tool calls {owed} have no reply"
        first, *tools = str(messages[-1].content).split()
        tools = tools if first == "use" and isinstance(messages[-1], HumanMessage) else []
        reply = AIMessage(
            "" if tools else "heard " + ", ".join(m.content for m in messages if isinstance(m, HumanMessage)),
            tool_calls=[{"name": name, "args": {}, "id": f"{name}-{len(messages)}"} for name in tools],
            usage_metadata={"input_tokens": 70, "output_tokens": 30, "total_tokens": 100},
            response_metadata={"model_name": "scripted-1"},
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        if self.gate:
            await self.gate()
        return self._generate(messages)


def says(text):
    return {"messages": [{"role": "user", "content": text}]}


def texts(result):
    return [message.content for message in result["messages"]]
