"""Graphs for worker processes that file tickets at `support.desk.Desk`."""

import operator
import os
import time
import uuid
from pathlib import Path
from typing import Annotated

import httpx
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from typing_extensions import TypedDict

import perdure

http = httpx.Client(trust_env=False, timeout=float(os.environ.get("DESK_TIMEOUT", "60")))


class State(TypedDict):
    log: Annotated[list, operator.add]


def find(key):
    found = http.get(os.environ["DESK"], params={"reference": key}).json()
    return perdure.Done(found[0]["number"]) if found else perdure.Absent()


def post(title):
    return http.post(
        os.environ["DESK"], json={"title": title, "reference": perdure.idempotency_key()}
    ).json()["number"]


file = perdure.effect(lookup=find, settle=1, name="file")(post)
file_blind = perdure.effect(name="file")(post)


def gate(name):
    """Says that it got here, then waits for the test's word."""
    Path(f"at-{name}").touch()
    while not Path(f"go-{name}").exists():
        time.sleep(0.02)


def only(node):
    return StateGraph(State).add_node("commit", node).add_edge(START, "commit")


simple = only(lambda _: {"log": [file("one")]})
blind = only(lambda _: {"log": [file_blind("one")]})
unprotected = only(lambda _: {"log": [post("one")]})
asking = only(lambda _: {"log": [file("A"), interrupt(1), file("B"), interrupt(2)]})
fickle = only(lambda _: {"log": [file(uuid.uuid4().hex)]})


def gated_node(state):
    """The first worker stops at the gate, and swallows whatever it can."""
    if os.environ.get("FIRST"):
        gate("effect")
    try:
        try:
            return {"log": [os.getpid(), file("one")]}
        except Exception:
            Path("swallowed").touch()
    finally:
        if os.environ.get("FIRST"):
            Path("first-ended").touch()


gated = only(gated_node)
