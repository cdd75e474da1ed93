"""How long a pause takes to stop an agent in the middle of a model call.

uv run --group benchmarks python -m benchmarks.pausing
"""

import asyncio
import statistics
import tempfile
import time

from langchain.agents import create_agent

import perdure
from tests.support.chat import Chat, Gate, says
from tests.support.graphs import until


async def main():
    gate, seconds = Gate(), []
    with tempfile.TemporaryDirectory() as home:
        async with perdure.embedded({"agent": create_agent(Chat(gate=gate), [])}, home=home) as client:
            for count in range(1, 21):
                thread = await client.start("agent", says("hello"))
                await until(lambda count=count: gate.arrivals == count)
                await asyncio.sleep(count * 0.03)  # to land at every phase of the worker's own checks
                began = time.perf_counter()
                await thread.pause()
                assert (await thread.wait()).state == "paused"
                seconds.append(time.perf_counter() - began)
    print(f"From pause() to paused: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")


if __name__ == "__main__":
    asyncio.run(main())
