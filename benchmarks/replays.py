"""What each replay does and notices, found by experiment; and how long a replay takes.

uv run --group benchmarks python -m benchmarks.replays           # the table in docs/concepts/replay.md
uv run --group benchmarks python -m benchmarks.replays --speed
"""

import asyncio
import sys
import tempfile
import time

from perdure.core.settings import Settings
from perdure.core.task_exits import Abort
from perdure.replay.api import replay_thread
from perdure.sdk.embedded import serving
from perdure.tasks.crash_points import Point
from perdure.workflows import PerdureThread
from tests.graphs.counting import NapsBeforeDoubling, counting


def failing_once():
    bugs = [ValueError("a bug")]

    def beside(state):
        if state["n"] and bugs:
            raise bugs.pop()

    def and_beside(state):
        return ["beside"] if state["n"] == 3 else []

    return counting().add_node(beside).add_conditional_edges("add", and_beside)


def experiments():
    """For each: the graph that runs, the graph that it is replayed against, and what else is different."""
    return {
        "A clean run": (counting(), None, {}),
        "A crash mid-node": (counting(), None, {"crash": True}),
        "A failed parallel branch, retried": (failing_once(), None, {}),
        "A changed node body": (counting(), counting(factor=3), {}),
        "A changed router": (counting(), counting(limit=2), {}),
        "A renamed node": (counting(), counting(name="twice"), {}),
        "A non-deterministic node": (counting(roll=True), None, {}),
        "Changed workflow code": (counting(), None, {"workflow": NapsBeforeDoubling}),
    }


def noticed(replay, by):
    found = replay.divergence
    return f"**Differs at step {found.step}**" if found and found.found_by == by else "Agrees"


async def experiment(connect, graph, later, *, crash=False, workflow=PerdureThread):
    crashes = ["double"] if crash else []

    def saboteur(point, name):
        if point is Point.BEFORE_CHECKPOINT and name in crashes:
            raise Abort(crashes.pop())

    async with connect({"g": graph}, crash=saboteur) as client:
        thread = await client.start("g", {"n": 0})
        if (await thread.wait()).state == "failed":
            await thread.retry()
        await thread.result()
        plain, executed = [
            await replay_thread(thread._backend, thread.id, later, each, workflow=workflow)
            for each in (False, True)
        ]
    nodes = [
        e
        for s in plain.steps
        for e in s.events
        if e["kind"] == "activity" and not e["name"].startswith("perdure.")
    ]
    again = sum(each["attempts"] - 1 for each in nodes)
    failed = sum(each["outcome"] == "failed" for each in nodes)
    seen = "".join(
        [f", {again} on a second attempt" if again else "", f", {failed} a failure" if failed else ""]
    )
    rebuilt = sum(bool(step.tasks) and step.agree for step in plain.steps)
    return [
        f"Reuses {len(nodes)} node results{seen}. {noticed(plain, 'temporal')}",
        f"Runs no node; {rebuilt} steps match. {noticed(plain, 'langgraph')}",
        f"Runs {executed.langgraph.ran_again.partition(' ')[0]} nodes. {noticed(executed, 'langgraph')}",
    ]


async def table(connect):
    lines = [
        "| Experiment | Temporal's replay | LangGraph's replay | LangGraph's, with `--execute` |",
        "|---|---|---|---|",
    ]
    for name, (graph, later, options) in experiments().items():
        lines.append(f"| {' | '.join([name, *await experiment(connect, graph, later, **options)])} |")
    return "\n".join(lines)


async def speed(connect):
    lines = []
    for steps in (250, 500, 1000, 2000):
        async with connect({"g": counting(limit=steps - 1, reducer=lambda held, new: new)}) as client:
            thread = await client.start("g", {"n": 0}, config={"recursion_limit": 10_000})
            await thread.result()
            for execute in (False, True):
                began = time.perf_counter()
                assert (await thread.replay(execute=execute)).agree
                lines.append(f"{steps} steps{', --execute' * execute}: {time.perf_counter() - began:.1f} s")
    return "\n".join(lines)


async def main():
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=home, database_url=None)

        def connect(graphs, **options):
            return serving(graphs, settings, None, None, None, **options)

        async with connect({}):  # keeps the server up between experiments
            print(await (speed if "--speed" in sys.argv else table)(connect))


if __name__ == "__main__":
    asyncio.run(main())
