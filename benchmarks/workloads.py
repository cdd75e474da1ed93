"""The graphs that the benchmarks run. The official plugin needs its nodes in an importable module."""

import asyncio
import operator
import random
from typing import Annotated

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import Send, interrupt
from typing_extensions import TypedDict

STEPS = 40
TOOL_ROUNDS, MODEL_SECONDS, TOOL_SECONDS = 5, 0.45, 0.1


class Count(TypedDict):
    n: int


async def bump(state: Count):
    return {"n": state["n"] + 1}


async def until_done(state: Count):
    return END if state["n"] >= STEPS else "bump"


def loop(**options):
    builder = StateGraph(Count).add_node(bump, **options).add_edge(START, "bump")
    return builder.add_conditional_edges("bump", until_done)


class Talk(TypedDict):
    steps: int
    messages: Annotated[list, add_messages]


def text(number):
    """2 KB that differ from message to message, so that a database cannot compress them away."""
    return random.Random(number).randbytes(1024).hex()


async def say(state: Talk):
    number = len(state["messages"])
    return {"messages": [AIMessage(text(number), id=str(number))]}


async def until_said(state: Talk):
    return END if len(state["messages"]) >= state["steps"] else "say"


def growing(**options):
    builder = StateGraph(Talk).add_node(say, **options).add_edge(START, "say")
    return builder.add_conditional_edges("say", until_said)


class Fan(TypedDict):
    width: int
    total: Annotated[int, operator.add]


async def leaf(job: dict):
    return {"total": job["n"]}


def fan_out():
    def spread(state):
        return [Send("leaf", {"n": n}) for n in range(state["width"])]

    return StateGraph(Fan).add_node(leaf).add_conditional_edges(START, spread, ["leaf"])


@tool
async def square(n: int) -> int:
    """Square a number."""
    await asyncio.sleep(TOOL_SECONDS)
    return n * n


class Model(BaseChatModel):
    """Calls the tool five times, then adds up what it returned."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, *arguments, **options):
        raise NotImplementedError("The benchmarks are asynchronous.")

    async def _agenerate(self, messages, *arguments, **options):
        await asyncio.sleep(MODEL_SECONDS)
        found = [int(each.text) for each in messages if isinstance(each, ToolMessage)]
        call = {"name": "square", "args": {"n": len(found) + 1}, "id": f"call-{len(found)}"}
        reply = AIMessage("", tool_calls=[call]) if len(found) < TOOL_ROUNDS else AIMessage(str(sum(found)))
        return ChatResult(generations=[ChatGeneration(message=reply)])


def agent():
    return create_agent(Model(), [square])


async def confirm(state: Count):
    return {"n": interrupt("How many?")}


def question():
    return StateGraph(Count).add_node(confirm).add_edge(START, "confirm")
