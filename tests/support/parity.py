"""Running one case on plain LangGraph and on Perdure, in forms that can be compared."""

import copy
import dataclasses
import pickle
from collections import Counter

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic import BaseModel

BREAKPOINT = "breakpoint"


def typed(value):
    """`value` with each part's type beside it, and without the random ids of messages."""
    kind = type(value).__qualname__
    if isinstance(value, BaseMessage):
        return kind, typed({**dict(value), "id": None})
    if isinstance(value, BaseModel):
        return kind, typed(dict(value))
    if dataclasses.is_dataclass(value):
        return kind, typed({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, dict):
        return kind, {typed(key) if not isinstance(key, tuple) else key: typed(v) for key, v in value.items()}
    if isinstance(value, list | tuple):
        return kind, [typed(item) for item in value]
    return kind, value if value == value else "nan"


class Finishes(BaseCallbackHandler):
    """Counts the times that each node ran to its end."""

    run_inline = True

    def __init__(self):
        self.counts, self._nodes = Counter(), {}

    def on_chain_start(self, serialized, inputs, *, run_id, tags=None, name=None, **_):
        if any(tag.startswith("graph:step:") for tag in tags or ()):
            self._nodes[run_id] = name

    def on_chain_end(self, outputs, *, run_id, **_):
        if run_id in self._nodes:
            self.counts[self._nodes[run_id]] += 1


class Lossless:
    def dumps_typed(self, value):
        return "pickle", pickle.dumps(value)

    def loads_typed(self, data):
        return pickle.loads(data[1])


def build(case, finishes):
    graph = case["factory"]()
    graph = graph.compile() if isinstance(graph, StateGraph) else graph
    return graph.with_config(callbacks=[finishes])


def _config(case):
    return {**case.get("config", {}), "configurable": dict(case.get("configurable", {}))}


def _answers(case):
    """A function from the open interrupts to their answers, by id."""
    script = iter(case["resumes"])

    def answer(interrupts):
        if callable(case.get("answer")):
            return {each.id: case["answer"](each.value) for each in interrupts}
        given = next(script)
        return {each.id: given[str(each.value)] if len(interrupts) > 1 else given for each in interrupts}

    return answer


def _asked(interrupts):
    return sorted((typed(each.value) for each in interrupts), key=repr) or BREAKPOINT


async def on_plain(case, finishes=None):
    """The interrupts at each stop, and the result."""
    graph = build(case, finishes or Finishes())
    saver = InMemorySaver(serde=Lossless() if case.get("keeps_tuples") else None)
    store = InMemoryStore() if graph.store is None else graph.store
    graph = graph.copy({"checkpointer": saver, "store": store})
    config, answer, stops = _config(case), _answers(case), []
    config["configurable"]["thread_id"] = "plain"
    given = copy.deepcopy(case["input"])
    while True:
        result, interrupts, stopped = None, {}, False
        try:
            async for mode, chunk in graph.astream(
                given,
                config,
                context=case.get("context"),
                stream_mode=["updates", "values"],
                output_keys=graph.output_channels,
                durability=case.get("durability", "sync"),
            ):
                if mode == "values":
                    result = chunk
                elif isinstance(chunk, dict) and "__interrupt__" in chunk:
                    stopped = True
                    interrupts |= {each.id: each for each in chunk["__interrupt__"]}
        except GraphRecursionError:
            return stops, "out of steps"
        if not stopped:
            return stops, typed(result)
        stops.append(_asked(interrupts.values()))
        answers = answer(list(interrupts.values()))
        given = Command(resume=answers) if answers else None


async def on_perdure(client, name, case):
    thread = await client.start(name, case["input"], context=case.get("context"), config=_config(case))
    answer, stops = _answers(case), []
    while (status := await thread.wait()).state in ("waiting", "paused"):
        stops.append(_asked(status.interrupts))
        for interrupt_id, value in answer(status.interrupts).items():
            await thread.answer(interrupt_id, value)
        if status.state == "paused":
            await thread.resume()
    if status.error and "GraphRecursionError" in status.error:
        return stops, "out of steps"
    return stops, typed(await thread.result())
