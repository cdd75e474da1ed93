"""The demo's graph, which files a ticket through one declared effect."""

import json
import os
import urllib.request
from typing import Any, NotRequired

from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

import perdure


class Ticket(TypedDict):
    title: str
    priority: NotRequired[str]
    number: NotRequired[str | None]


def desk(query: str = "", body: Any = None) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data = None if body is None else json.dumps(body).encode()
    with direct.open(os.environ["DEMO_DESK_URL"] + query, data, timeout=10) as reply:
        return json.load(reply)


def find_ticket(key: str) -> perdure.Done | perdure.Absent:
    found = desk(f"?reference={key}")
    return perdure.Done(found[0]) if found else perdure.Absent()


@perdure.effect(
    lookup=find_ticket, settle=2, approval=True, preview='File the ticket "{title}" as {priority} priority'
)
def create_ticket(title: str, priority: str) -> Any:
    return desk(body={"title": title, "priority": priority, "reference": perdure.idempotency_key()})


def prepare(state: Ticket) -> dict[str, Any]:
    return {"priority": "high" if "down" in state["title"] else "normal"}


def commit(state: Ticket) -> dict[str, Any]:
    try:
        return {"number": create_ticket(state["title"], state["priority"])["number"]}
    except perdure.Rejected:
        return {"number": None}


graph = StateGraph(Ticket).add_sequence([prepare, commit]).add_edge(START, "prepare").compile()
