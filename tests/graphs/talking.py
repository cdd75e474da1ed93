"""Graphs that stream, for the event log, the gateway and the console."""

import json
import os
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import MessagesState

import perdure
from tests.support.graphs import in_turn, until


class Writer(BaseChatModel):
    """Streams `words`. A function among them is awaited, and a dict is a piece of a tool call."""

    words: list[Any]

    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, *arguments, **options):
        raise AssertionError("it was not asked to stream")

    async def _astream(self, messages, stop=None, run_manager=None, **options):
        for word in self.words:
            if callable(word):
                await word()
            else:
                text, calls = ("", [word]) if isinstance(word, dict) else (word, [])
                yield ChatGenerationChunk(message=AIMessageChunk(text, tool_call_chunks=calls))


def call(name, id, **arguments):
    text = json.dumps(arguments)
    return [
        {"index": id, "id": f"call-{id}", "name": name, "args": text[:3]},
        {"index": id, "args": text[3:]},
    ]


def talker(*words, **options):
    async def reply(state):
        return {"messages": [await Writer(words=list(words)).ainvoke(state["messages"])]}

    return in_turn(reply, schema=MessagesState, **options)


async def _hang_unless_told():
    Path(f"speaking-{os.getpid()}").touch()
    await until(Path("go-on").exists)


stalling = talker("One ", "two ", _hang_unless_told, "three.")


def paying(paid, **policy):
    """Pays the order in `value`, once it is approved."""

    @perdure.effect(approval=perdure.Approval(**policy), name="pay", preview="Pay {cents} for {order}")
    def pay(order: str, cents: int):
        paid.append((order, cents))
        return {"paid": cents}

    def checkout(state):
        try:
            return {"log": [pay(state["value"], 500)]}
        except perdure.Rejected as rejection:
            return {"log": [str(rejection)]}

    return in_turn(checkout)
