"""AG-UI streams from a worker, through the database and a gateway, to a client: three processes.

uv run --group benchmarks python -m benchmarks.streams [--streams 500] [--sqlite]

Each token holds its number and the time at which the model made it. The lease is a minute, because the
heartbeats of 500 nodes at the default are more than the dev server can take on two shared cores.
"""

import argparse
import asyncio
import statistics
import time
import uuid
from pathlib import Path

import httpx
import psutil
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.checked import require
from benchmarks.rig import p95, rig, verdict
from tests.support.gateway import frames
from tests.support.graphs import until

TOKEN = "the-benchmarks-own-token"


class Clock(BaseChatModel):
    """The prompt is: how many tokens, the seconds between them, their padding, and a file to wait for."""

    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, *arguments, **options):
        raise NotImplementedError("It only streams.")

    async def _astream(self, messages, *arguments, **options):
        count, gap, padding, signal = messages[-1].text.split()
        for n in range(int(count)):
            await asyncio.sleep(float(gap))
            yield ChatGenerationChunk(message=AIMessageChunk(f"{n}:{time.time()}:{'x' * int(padding)} "))
            while not n and not Path(signal).exists():
                await asyncio.sleep(0.5)


async def reply(state):
    return {"messages": [await Clock().ainvoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")


async def stream(http, count, gap, padding=0, signal=".", on_first=None):
    """Each token's delay. All must come, once and in order."""
    message = {"id": "m", "role": "user", "content": f"{count} {gap} {padding} {signal}"}
    body = {"threadId": uuid.uuid4().hex, "runId": "r", "messages": [message]}
    numbers, delays = [], []
    async with http.stream("POST", "/agui/clock", json=body) as response:
        async for _, event in frames(response):
            for token in event["delta"].split() if event["type"] == "TEXT_MESSAGE_CONTENT" else ():
                number, made_at, _ = token.split(":")
                numbers.append(int(number))
                delays.append(time.time() - float(made_at))
                if on_first and len(numbers) == 1:
                    await on_first()
    require(event.get("outcome") == {"type": "success"}, event)
    require(numbers == list(range(count)), f"{len(numbers)} of {count} tokens came, or not in order")
    return delays


def tell(what, streams, limit=None):
    delays = [delay * 1000 for each in streams for delay in each]
    target = f", under {limit} ms: {verdict(p95(delays) < limit)}" if limit else ""
    told = f"Median {statistics.median(delays):.0f} ms, p95 {p95(delays):.0f} ms"
    print(f"{what}: {len(delays):,} tokens, none lost. {told}{target}", flush=True)


async def ten(http):
    return await asyncio.gather(*(stream(http, 500, 0.02) for _ in range(10)))


async def beside_a_stalled_reader(http):
    """Its thread writes 20 MB, which is more than the sockets between can hold."""
    reads_on = asyncio.Event()
    stalled = asyncio.create_task(stream(http, 1000, 0.005, 20_000, on_first=reads_on.wait))
    await asyncio.sleep(1)

    async def has_ended():
        await asyncio.sleep(0.2)
        return not (await http.get("/api/threads", params={"state": "running"})).json()["items"]

    await until(has_ended)
    others = await ten(http)
    require(not stalled.done(), "the stalled reader was dropped")
    reads_on.set()
    await stalled
    return others


async def all_open_at_once(http, shell, count, gateway):
    opened = []

    async def note():
        opened.append(1)

    streams = [asyncio.create_task(stream(http, 20, 0.5, signal="go", on_first=note)) for _ in range(count)]
    await until(lambda: len(opened) == count or any(each.done() for each in streams))
    print(f"With {len(opened)} streams open, the gateway has {gateway.memory_info().rss / 1e6:.0f} MB")
    shell.write("go", "")
    return [delays[1:] for delays in await asyncio.gather(*streams)]


async def measure(shell, count):
    shell.worker("clock=benchmarks.streams:graph")
    gateway, url = shell.gateway()
    options = {"timeout": 300, "trust_env": False, "limits": httpx.Limits(max_connections=None)}
    async with httpx.AsyncClient(
        base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, **options
    ) as http:
        await stream(http, 5, 0.02)
        tell("One stream of 50 tokens a second", [await stream(http, 500, 0.02)], 100)
        tell("Ten of them", await ten(http), 100)
        tell("The same beside a stalled reader", await beside_a_stalled_reader(http), 100)
        tell(
            f"{count} streams of 2 tokens a second",
            await all_open_at_once(http, shell, count, psutil.Process(gateway.pid)),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--sqlite", action="store_true")
    options = parser.parse_args()
    with rig(sqlite=options.sqlite, PERDURE_TOKEN=TOKEN, PERDURE_LEASE_SECONDS="60") as (shell, _):
        asyncio.run(measure(shell, options.streams))
