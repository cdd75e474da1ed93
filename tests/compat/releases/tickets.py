"""The graph that a release runs, and then the current code. It may use only Perdure's public API.

A thread's `job` picks the node that runs between `begin` and `end`. Most of them file a ticket before they
stop, so a call that no longer finds its record shows at the desk as a second ticket, or as a conflict.
"""

import operator
import os
import threading
from pathlib import Path
from typing import Annotated, Any

import httpx
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import interrupt
from typing_extensions import TypedDict

import perdure

STALLS = {}
"""For an effect that is never to return: its title, and the event that it sets on getting that far."""

http = httpx.Client(trust_env=False, timeout=60)


class State(TypedDict, total=False):
    job: str
    title: str
    seconds: float
    report: Any
    reply: Any
    messages: Annotated[list, add_messages]
    log: Annotated[list, operator.add]


def stall(title):
    if title in STALLS:
        STALLS[title].set()
        threading.Event().wait()


def post(title):
    ticket = {"title": title, "reference": perdure.idempotency_key()}
    return http.post(os.environ["DESK"], json=ticket).json()["number"]


def find(key):
    found = http.get(os.environ["DESK"], params={"reference": key}).json()
    return perdure.Done(found[0]["number"]) if found else perdure.Absent()


def withdraw(receipt, title):
    post(f"{title} withdrawn #{receipt}")


def post_then_stall(title):
    number = post(title)
    stall(title)
    return number


ticket = perdure.effect(name="ticket", lookup=find, settle=1, compensate=withdraw)(post_then_stall)
repeatable_ticket = perdure.effect(name="repeatable_ticket", idempotent=True)(post_then_stall)
blind_ticket = perdure.effect(name="blind_ticket")(post_then_stall)
guarded_ticket = perdure.effect(name="guarded_ticket", approval=perdure.Approval(role="finance"))(post)
keyed_ticket = perdure.effect(name="keyed_ticket", key="ticket-{title}")(post)


@perdure.effect(lookup=find, settle=1)
def late_ticket(title):
    stall(title)
    return post(title)


@perdure.effect()
def lost_ticket(title):
    post(title)
    raise TimeoutError("The desk's reply was lost.")


def ask(state):
    title = state["title"]
    return {"log": [ticket(title), interrupt(f"Is {title} right?"), interrupt("Sure?")]}


def nap(state):
    number = ticket(state["title"])
    perdure.sleep(state["seconds"])
    return {"log": [number]}


def call_back(state):
    return {"report": perdure.Artifact.put(b"figures", "report.txt"), "reply": perdure.wait_for("first")}


def call_back_again(state):
    number, second = ticket(state["title"]), perdure.wait_for("second")
    assert isinstance(state["reply"], perdure.Callback) and isinstance(state["report"], perdure.Artifact)
    return {"log": [number, state["report"].read(), state["reply"].value, second]}


def chat(state):
    heard = [message.content for message in state["messages"] if message.type == "human"]
    return {"messages": [("ai", f"heard {', '.join(heard)}")], "log": [ticket(state["title"])]}


def fragile(state):
    number = ticket(state["title"])
    if not Path("repaired").exists():
        raise ValueError("It is out of order.")
    return {"log": [number]}


def filing(effect):
    return lambda state: {"log": [effect(state["title"])]}


def end(state):
    ticket(f"{state['title']} ended")
    return {}


JOBS = {
    **{node.__name__: node for node in (ask, nap, call_back, chat, fragile)},
    "file": filing(ticket),
    "file_repeatable": filing(repeatable_ticket),
    "file_blind": filing(blind_ticket),
    "file_guarded": filing(guarded_ticket),
    "file_keyed": filing(keyed_ticket),
    "file_late": filing(late_ticket),
    "file_lost": filing(lost_ticket),
}

graph = StateGraph(State).add_node("begin", lambda _: {}).add_node(call_back_again).add_node(end)
graph.add_edge(START, "begin").add_conditional_edges("begin", lambda state: state["job"], list(JOBS))
graph.add_edge("call_back_again", "end")
for job, action in JOBS.items():
    graph.add_node(job, action).add_edge(job, "call_back_again" if job == "call_back" else "end")
