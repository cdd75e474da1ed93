"""A lead sends a topic to two agents at once, each a subgraph. Reducers merge what they find.

perdure run examples/report.py:graph --input '{"topic": "kettle"}'
"""

import operator
import sqlite3
from contextlib import closing
from typing import Annotated, Literal

from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send
from typing_extensions import TypedDict

DOCUMENTS = {
    "returns.md": "A kettle may be returned within 30 days. A mug may not be returned once used.",
    "safety.md": "Descale the kettle monthly. Never run a kettle empty. A mug is dishwasher safe.",
    "shipping.md": "Orders leave the warehouse within two days.",
}
ORDERS = [("kettle", 2), ("mug", 6), ("kettle", 1), ("teapot", 1)]


class Topic(TypedDict):
    topic: str


class Findings(TypedDict):
    findings: Annotated[list[str], operator.add]
    sources: Annotated[set[str], operator.or_]


class Report(Topic, Findings):
    summary: str


# The document agent


class Search(Topic, Findings):
    hits: list[str]


def search(state: Search) -> dict:
    return {"hits": [name for name, text in DOCUMENTS.items() if state["topic"] in text.lower()]}


def quote(state: Search) -> dict:
    sentences = [sentence for name in state["hits"] for sentence in DOCUMENTS[name].split(".")]
    quotes = [f"{sentence.strip()}." for sentence in sentences if state["topic"] in sentence.lower()]
    return {"findings": quotes, "sources": set(state["hits"])}


documents = StateGraph(Search, output_schema=Findings).add_sequence([search, quote]).add_edge(START, "search")


# The database agent


class Query(Topic, Findings):
    totals: tuple[int, int]


def query(state: Query) -> dict:
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE orders (product TEXT, units INTEGER)")
        db.executemany("INSERT INTO orders VALUES (?, ?)", ORDERS)
        sql = "SELECT count(*), coalesce(sum(units), 0) FROM orders WHERE product = ?"
        return {"totals": db.execute(sql, [state["topic"]]).fetchone()}


def explain(state: Query) -> dict:
    orders, units = state["totals"]
    return {"findings": [f"Orders: {orders}, units sold: {units}."], "sources": {"orders table"}}


database = StateGraph(Query, output_schema=Findings).add_sequence([query, explain]).add_edge(START, "query")


# The lead


def lead(state: Report) -> Command[Literal["documents", "database"]]:
    brief = {"topic": state["topic"].strip().lower()}
    return Command(goto=[Send("documents", brief), Send("database", brief)])


def summarise(state: Report) -> dict:
    return {"summary": f"{' '.join(state['findings'])} Sources: {', '.join(sorted(state['sources']))}."}


builder = StateGraph(Report, input_schema=Topic)
builder.add_node(lead)
builder.add_node("documents", documents.compile())
builder.add_node("database", database.compile())
builder.add_node(summarise)
builder.add_edge(START, "lead")
builder.add_edge(["documents", "database"], "summarise")
graph = builder.compile()
