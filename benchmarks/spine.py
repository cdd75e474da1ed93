"""Time per step beside Temporal's own LangGraph plugin, a wide fan-out, and a warm `perdure run`.

uv run --group benchmarks python benchmarks/spine.py

It uses SQLite, or PostgreSQL if PERDURE_DATABASE_URL is set. Every run's result is checked.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import timedelta
from pathlib import Path

from temporalio import workflow
from temporalio.client import Client
from temporalio.langgraph import LangGraphPlugin
from temporalio.langgraph import graph as plugin_graph
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from workloads import STEPS, fan_out, loop

import perdure

ROUNDS = 9
TICKET = Path(__file__).parent.parent / "examples" / "ticket.py"


@workflow.defn
class PluginLoop:
    @workflow.run
    async def run(self) -> dict:
        return await plugin_graph("loop").compile().ainvoke({"n": 0})


async def timed(run, expected):
    began = time.perf_counter()
    result = await run
    took = time.perf_counter() - began
    if result != expected:
        raise SystemExit(f"Wrong result: {result!r}, not {expected!r}")
    return took


async def in_process(home):
    options = {"execute_in": "activity", "start_to_close_timeout": timedelta(seconds=30)}
    plugin = LangGraphPlugin(graphs={"loop": loop(metadata=options)})
    async with perdure.embedded({"loop": loop(), "fan": fan_out()}, home=home) as client:

        async def ours(graph, input):
            return await (await client.start(graph, input)).result()

        peer = await Client.connect(**await client._backend.target())
        # Without its sandbox, as Perdure runs, which is the plugin at its quickest.
        runner = UnsandboxedWorkflowRunner()
        async with Worker(
            peer, task_queue="peer", workflows=[PluginLoop], plugins=[plugin], workflow_runner=runner
        ):
            pairs = []
            for _ in range(ROUNDS + 1):
                theirs = peer.execute_workflow(PluginLoop.run, id=uuid.uuid4().hex, task_queue="peer")
                pairs.append([await timed(run, {"n": STEPS}) for run in (ours("loop", {"n": 0}), theirs)])
        mine, plugins = (statistics.median(times) / STEPS * 1000 for times in zip(*pairs[1:], strict=True))
        print(
            f"Per step:  Perdure {mine:.1f} ms, official plugin {plugins:.1f} ms, ratio {mine / plugins:.2f}"
        )
        for width in (200, 1000):
            expected = {"width": width, "total": sum(range(width))}
            times = [await timed(ours("fan", {"width": width}), expected) for _ in range(3)]
            print(f"Fan-out of {width}:  {statistics.median(times):.2f} s")


def from_the_shell(home):
    command = [sys.executable, "-m", "perdure", "run", f"{TICKET}:graph", "--input", '{"title": "VPN down"}']
    times = []
    for _ in range(6):
        began = time.perf_counter()
        done = subprocess.run(
            command, env={**os.environ, "PERDURE_HOME": home}, capture_output=True, text=True
        )
        times.append(time.perf_counter() - began)
        if done.returncode != 3:
            raise SystemExit(f"perdure run did not stop at the approval: {done.stderr}")
    print(f"Warm `perdure run`, to the approval:  {statistics.median(times[1:]):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        asyncio.run(in_process(first))
        from_the_shell(second)
