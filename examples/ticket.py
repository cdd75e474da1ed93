"""Prepare a ticket, ask a person to approve it, then file it. Plain LangGraph: no Perdure in here.

perdure run examples/ticket.py:graph --id t1 --input '{"title": "VPN down"}'
"""

import zlib
from typing import Literal, NotRequired

from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from typing_extensions import TypedDict


class Request(TypedDict):
    title: str


class Ticket(Request):
    priority: NotRequired[str]
    approved: NotRequired[bool]
    ticket: NotRequired[str]


def prepare(state: Ticket) -> dict:
    title = state.get("title", "Untitled")
    urgent = any(word in title.lower() for word in ("down", "outage", "urgent"))
    return {"title": title, "priority": "high" if urgent else "normal"}


def approval(state: Ticket) -> dict:
    answer = interrupt(
        {"question": "File this ticket?", "title": state["title"], "priority": state["priority"]}
    )
    return {"approved": answer is True or str(answer).lower() in ("y", "yes")}


def if_approved(state: Ticket) -> Literal["commit", "__end__"]:
    return "commit" if state["approved"] else END


def commit(state: Ticket, runtime: Runtime) -> dict:
    # The Store stands in for a help desk. A node can run again after a crash, so the ticket's
    # number comes from the thread, and filing it twice leaves one ticket.
    number = f"T-{zlib.crc32(runtime.execution_info.thread_id.encode()):08X}"
    runtime.store.put(("tickets",), number, {"title": state["title"], "priority": state["priority"]})
    return {"ticket": number}


builder = StateGraph(Ticket, input_schema=Request)
builder.add_sequence([prepare, approval])
builder.add_node(commit)
builder.add_edge(START, "prepare")
builder.add_conditional_edges("approval", if_approved)
graph = builder.compile()
