"""Graphs that go wrong when a runtime re-enters them at every step. Cases are as in `reference`."""

import operator
import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Annotated, Any, NamedTuple

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, ToolCallLimitMiddleware
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import DeltaChannel, EphemeralValue, LastValue, Topic, UntrackedValue
from langgraph.errors import NodeError
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.managed import IsLastStep, RemainingSteps
from langgraph.pregel import NodeBuilder, Pregel
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, Overwrite, Send, interrupt
from pydantic import BaseModel, Field, PrivateAttr, field_validator
from typing_extensions import TypedDict

from tests.graphs.reference import ScriptedModel, Tally, approve, bump, chain, double, report, square, stock
from tests.support.graphs import Bag, at_once, in_turn

CASES = {}


def case(input=None, resumes=(), **extra):
    """`keeps_tuples`: plain LangGraph itself turns them into lists at an interrupt, and Perdure does not."""

    def add(factory):
        given = {"n": 3} if input is None else input
        CASES[factory.__name__] = {"factory": factory, "input": given, "resumes": list(resumes), **extra}
        return factory

    return add


def say(name):
    return name, lambda state: {"log": [name]}


# State is serialised between nodes


class Colour(StrEnum):
    RED = "red"


class Level(IntEnum):
    HIGH = 3


class Point(NamedTuple):
    x: int
    span: tuple


class Animal(BaseModel):
    name: str = Field(alias="Name")
    _fed: int = PrivateAttr(0)

    @field_validator("name")
    @classmethod
    def shout(cls, name):
        return name + "!"


class Dog(Animal):
    tricks: Any = None


class Kennel(BaseModel):
    resident: Animal


@dataclass
class Doubled:
    n: int
    seen: list = field(init=False, default_factory=list)

    def __post_init__(self):
        self.n *= 2


@case({"value": (1, [2, (3,)])})
def nested_types():
    def make(state):
        dog = Dog(Name="rex", tricks=("sit", Point(1, (2, 3))))
        dog._fed = 2
        made = [Kennel(resident=dog), Doubled(2), {(1, 2): "pair", 7: "seven", Colour.RED: Level.HIGH}]
        return {"log": [*made, OrderedDict(b=1), Counter("aab"), defaultdict(list, a=[1]), frozenset("a")]}

    def use(state):
        state["log"][5]["new"].append(state["log"][0].resident._fed)
        return {"value": (state["value"], state["log"][5]["new"])}

    return in_turn(make, use)


class Scalars(TypedDict, total=False):
    colour: Colour
    level: Level
    whole: float
    huge: float
    seen: list


@case({})
def scalar_fields():
    def make(state):
        return {"colour": Colour.RED, "level": Level.HIGH, "whole": 2.0, "huge": 1e22}

    return in_turn(make, ("use", lambda state: {"seen": list(state.values())}), schema=Scalars)


@case({})
def classes_made_in_the_factory():
    class Local(BaseModel):
        n: int

    check = ("check", lambda state: {"log": [isinstance(state["value"], Local)]})
    return in_turn(("make", lambda state: {"value": Local(n=1)}), check)


@case({}, [("a", "b")])
def tuples_through_sends_and_interrupts():
    def leaf(job):
        return {"log": [job, (type(job).__name__,)]}

    builder = StateGraph(Bag).add_node(leaf).add_node("ask", lambda state: {"value": interrupt((1, 2))})
    builder.add_edge(START, "ask")
    return builder.add_conditional_edges(
        "ask", lambda state: [Send("leaf", (n, state["value"])) for n in (1, 2)]
    )


@case({"value": []})
def state_changed_in_place():
    def mutate(state):
        state["value"].append("in place")

    return in_turn(mutate, ("read", lambda state: {"log": list(state["value"])}))


# UntrackedValue


class Insistent(ScriptedModel):
    def _generate(self, messages, *args, **kwargs):
        calls = [{"name": "stock", "args": {"sku": "mug"}, "id": f"c{len(messages)}{n}"} for n in (1, 2)]
        reply = AIMessage("", tool_calls=calls) if len(messages) < 14 else AIMessage("done")
        return ChatResult(generations=[ChatGeneration(message=reply)])


@case({"messages": [("user", "go")]})
def model_call_limit():
    return create_agent(Insistent(calls=[]), [stock], middleware=[ModelCallLimitMiddleware(run_limit=2)])


@case({"messages": [("user", "go")]})
def tool_call_limit():
    return create_agent(Insistent(calls=[]), [stock], middleware=[ToolCallLimitMiddleware(run_limit=3)])


class Scratch(TypedDict, total=False):
    held: Annotated[Any, UntrackedValue]
    log: Annotated[list, operator.add]


def look(state):
    return {"log": [type(state.get("held")).__name__]}


@case({}, ["go"])
def untracked_lasts_until_an_interrupt():
    ask = ("ask", lambda state: {"log": [interrupt("on?")]})
    return in_turn(("hold", lambda state: {"held": (1,)}), look, ask, ("after", look), schema=Scratch)


@case({"held": "from the input"})
def untracked_input_and_output():
    return in_turn(look, ("again", look), schema=Scratch)


@case({})
def untracked_lock_from_a_parallel_node():
    builder = at_once(("hold", lambda state: {"held": threading.Lock()}), say("other"), schema=Scratch)
    builder.add_node(look).add_node("again", look).add_node("drop", lambda state: {"held": None})
    builder.add_sequence([("last", look)]).add_edge("drop", "last")
    return builder.add_edge("hold", "look").add_edge("look", "again").add_edge("again", "drop")


@case({})
def untracked_in_a_send():
    builder = in_turn(("hold", lambda state: {"held": 5}), schema=Scratch).add_node(look)
    return builder.add_conditional_edges("hold", lambda state: [Send("look", {"held": state["held"]})] * 2)


# Subgraphs with a memory of their own


class Memory(TypedDict, total=False):
    heard: Annotated[list, operator.add]


def remembering(*nodes):
    return in_turn(("note", lambda state: {"heard": ["noted"]}), *nodes, schema=Memory).compile(
        checkpointer=True
    )


def calling(inner, rounds):
    async def call(state):
        return {"n": state["n"] + 1, "log": [(await inner.ainvoke({"heard": [state["n"]]}))["heard"]]}

    builder = StateGraph(Tally).add_node(call).add_edge(START, "call")
    return builder.add_conditional_edges("call", lambda state: END if state["n"] >= rounds else "call")


@case({"n": 0})
def subgraph_with_memory_gets_new_input():
    return calling(remembering(), 3)


@case({"n": 0}, ["a", "b"])
def subgraph_with_memory_that_asks():
    return calling(remembering(("ask", lambda state: {"heard": [interrupt(len(state["heard"]))]})), 2)


@case(durability="async")  # plain LangGraph crashes on these under "sync"
def subgraphs_without_checkpoints():
    inner = chain(Tally, square).compile(checkpointer=False)
    return chain(Tally, ("awaited", inner), ("called", lambda state: inner.invoke({"n": state["n"]})))


# The recursion limit


class Countdown(TypedDict, total=False):
    remaining: RemainingSteps
    last: IsLastStep
    log: Annotated[list, operator.add]


def counting_down(*first):
    def tick(state):
        return {"log": [(state["remaining"], state["last"])]}

    builder = in_turn(*first, tick, schema=Countdown)
    return builder.add_conditional_edges("tick", lambda state: END if state["remaining"] <= 2 else "tick")


@case({}, config={"recursion_limit": 6})
def remaining_steps():
    return counting_down()


@case({}, ["go"], config={"recursion_limit": 6})
def remaining_steps_after_an_interrupt():
    return counting_down(
        say("one"), say("two"), ("ask", lambda state: {"log": [interrupt(state["remaining"])]})
    )


@case(config={"recursion_limit": 5})
def endless_loop():
    return chain(Tally, bump).add_edge("bump", "bump")


@case()
def limit_compiled_in():
    return chain(Tally, bump, double, report).compile().with_config(recursion_limit=3)


# Breakpoints, and answers that must not reach the next question


@case(resumes=[None, None])
def breakpoints_before_and_after():
    return chain(Tally, bump, double, report).compile(
        interrupt_before=["double"], interrupt_after=["bump", "report"]
    )


@case(resumes=[None] * 3)
def breakpoint_in_a_loop():
    builder = chain(Tally, bump).add_conditional_edges(
        "bump", lambda state: END if state["n"] > 5 else "bump"
    )
    return builder.compile(interrupt_before="*")


@case(resumes=[None, None])
def breakpoints_in_a_subgraph():
    inner = chain(Tally, bump, double, square).compile(
        interrupt_before=["double"], interrupt_after=["double"]
    )
    return chain(Tally, ("inner", inner), report)


@case(resumes=[None, "yes"])
def breakpoint_then_question():
    return chain(Tally, bump, approve).compile(interrupt_before=["approve"])


def ask_thrice(state):
    return {"log": [interrupt("same?") for _ in range(3)]}


@case(resumes=["a", "b", "c"])
def three_questions_two_levels_down():
    middle = chain(Tally, ("inner", chain(Tally, bump, ask_thrice).compile())).compile()
    return chain(Tally, ("middle", middle))


@case(resumes=[{"left": 1, "right": 2}])
def parallel_questions_in_a_subgraph():
    asks = [(side, lambda state, side=side: {"log": [(side, interrupt(side))]}) for side in ("left", "right")]
    return chain(Tally, ("inner", at_once(*asks, schema=Tally).compile()))


@case(resumes=["a", "b", "c"])
def sync_subgraph_that_asks():
    inner = chain(Tally, square, ask_thrice).compile()
    return chain(Tally, ("call", lambda state: inner.invoke({"n": state["n"]})))


# Wide steps


def fan(leaf):
    builder = StateGraph(Tally).add_node("leaf", leaf)
    return builder.add_conditional_edges(START, lambda state: [Send("leaf", n) for n in range(state["n"])])


@case({"n": 70})
def wide_fan_out():
    return fan(lambda n: {"log": [n]})


@case({"n": 40}, [{"0": "a", "32": "b", "33": "c"}])
def wide_fan_out_with_questions():
    return fan(lambda n: {"log": [interrupt(n) if n in (0, 32, 33) else n]})


# A subgraph or an entrypoint is one task


@task
def shout(word):
    return (word.upper(),)


@task
def confirm(word):
    return interrupt(word), interrupt(word + "?")


@case(["a", "b"], [1, 2, 3, 4], keeps_tuples=True)
def tasks_that_ask():
    @entrypoint()
    def flow(words):
        said = [(shout(word).result(), confirm(word).result()) for word in words]
        return entrypoint.final(value=said, save=None)

    return flow


@case({}, ["yes"], keeps_tuples=True)
def task_inside_a_node():
    return in_turn(("node", lambda state: {"log": [shout("a").result(), interrupt("ok?")]}))


# The rest of what LangGraph does between nodes


def broken(state):
    raise ValueError("broken")


def handler(state, error: NodeError):
    return Command(update={"log": [f"{error.node}: {error.error!r}"]}, goto="cleanup")


@case({})
def error_handler_beside_a_sibling():
    builder = at_once(say("sibling")).add_node(broken, error_handler=handler).add_node(*say("cleanup"))
    return builder.add_edge(START, "broken")


def extend(held, writes):
    return [*(held or []), *(item for write in writes for item in write)]


class Channels(TypedDict, total=False):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]
    flash: Annotated[str, EphemeralValue]
    news: Annotated[list, Topic(str, accumulate=True)]


@case({"log": [(0,)]}, ["yes"], keeps_tuples=True)
def other_channels():
    def write(state):
        return {"log": [(len(state["log"]), state.get("flash"))], "flash": "seen once", "news": "item"}

    ask = ("ask", lambda state: {"log": [interrupt(len(state["log"]))]})
    return in_turn(*[(f"write{n}", write) for n in range(4)], ask, write, schema=Channels)


@case({})
def overwritten_reducer():
    return in_turn(say("first"), ("reset", lambda state: {"log": Overwrite(["only"])}), say("last"))


@case({"n": 0})
def cached_node():
    builder = StateGraph(Tally).add_node(
        "slow", lambda _: {"log": ["slow"]}, cache_policy=CachePolicy(key_func=lambda _: "k")
    )
    builder.add_node(bump).add_edge(START, "slow").add_edge("slow", "bump")
    builder.add_conditional_edges("bump", lambda state: END if state["n"] > 1 else "slow")
    return builder.compile(cache=InMemoryCache())


@case(["a"])
def list_as_the_whole_state():
    return in_turn(("more", lambda state: [len(state)]), schema=Annotated[list, operator.add])


@case({"a": "x"})
def bare_pregel():
    first = NodeBuilder().subscribe_only("a").do(lambda text: text * 2).write_to("b")
    second = NodeBuilder().subscribe_only("b").do(lambda text: (text,)).write_to("c")
    channels = {"a": EphemeralValue(str), "b": LastValue(str), "c": LastValue(tuple)}
    return Pregel(
        nodes={"first": first, "second": second},
        channels=channels,
        input_channels=["a"],
        output_channels=["c"],
    )


@case({})
def no_output_at_all():
    return in_turn(("idle", lambda state: None))


@case({})
def store_compiled_in():
    store = InMemoryStore()
    store.put(("facts",), "sky", {"colour": "blue"})
    recall = ("recall", lambda state, *, store: {"value": store.search(("facts",))})
    return in_turn(recall, ("use", lambda state: {"value": state["value"][0].value})).compile(store=store)


@case(
    {},
    config={"metadata": {"team": "ops"}, "tags": ["nightly"]},
    configurable={"pair": (1, 2)},
    context={"k": {1}},
)
def config_reaches_a_subgraph():
    def read(state, config, runtime):
        seen = config["metadata"]["team"], "nightly" in config["tags"], config["configurable"]["pair"]
        return {"log": [*seen, runtime.context]}

    return in_turn(read, ("inner", in_turn(read).compile()))
