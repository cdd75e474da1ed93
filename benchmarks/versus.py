"""This checkout beside another commit, taking turns on one Temporal server and one PostgreSQL.

uv run --group benchmarks python -m benchmarks.versus COMMIT [WORKLOAD...] [--rounds N] [--sqlite]

Each side is a process with a client and a worker, and uses only the public API. The first round of each
workload warms up, and is not counted. CPU time is that process's own.
"""

import argparse
import asyncio
import gc
import os
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack, ExitStack

import perdure
from benchmarks import workloads
from benchmarks.checked import ask, count, fan, require, talk

GRAPHS = {name: getattr(workloads, name) for name in ("loop", "growing", "fan_out", "agent", "question")}


def running(workload, *arguments):
    async def through(client):
        async def run(graph, input):
            return await (await client.start(graph, input, config={"recursion_limit": 10_000})).result()

        await workload(run, *arguments)

    return through


async def crowd(run):
    await asyncio.gather(*(ask(run) for _ in range(100)))


async def converse(client):
    """Five runs on one thread, each with a question and its answer."""
    thread = await client.start("question", {"n": 0})
    for n in range(1, 6):
        await thread.answer((await thread.wait()).interrupts[0].id, n)
        require((result := await thread.result()) == {"n": n}, result)
        if n < 5:
            await thread.send({"n": 0})


# The mode, the workload and its rounds.
WORKLOADS = {
    "steps": ("step", running(count), 21),
    "steps-burst": ("burst", running(count), 41),
    "growing": ("step", running(talk), 3),
    "agent": ("step", running(ask), 3),
    "crowd-burst": ("burst", running(crowd), 3),
    "fan-out": ("step", running(fan, 1000), 5),
    "answers": ("step", converse, 15),
}


async def serve(source):
    """Run each workload that standard input names, and print its seconds and its CPU seconds."""
    require(perdure.__file__.startswith(source), f"{perdure.__file__} was imported")
    async with AsyncExitStack() as stack:
        clients = {}
        for mode in ("step", "burst"):
            os.environ |= {"PERDURE_MODE": mode, "PERDURE_TASK_QUEUE": f"{mode}-{os.getpid()}"}
            clients[mode] = await stack.enter_async_context(perdure.embedded(GRAPHS))
        while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
            mode, workload, _ = WORKLOADS[name]
            gc.collect()
            began, cpu = time.perf_counter(), time.process_time()
            await workload(clients[mode])
            print(time.perf_counter() - began, time.process_time() - cpu, flush=True)


def race(name, sides, rounds):
    times = [[], []]
    for round in range(rounds + 1):
        for at in (round % 2, 1 - round % 2):
            print(name, file=sides[at].stdin, flush=True)
            require(line := sides[at].stdout.readline(), "one side has stopped")
            times[at].append([float(each) for each in line.split()])
    theirs, ours = ([statistics.median(column) for column in zip(*each[1:], strict=True)] for each in times)
    ratios = f"{ours[0] / theirs[0]:8.2f}x{ours[1] / theirs[1]:8.2f}x"
    print(f"{name:<14}{rounds:6}{theirs[0]:10.3f} s{ours[0]:10.3f} s{ratios}", flush=True)


def main():
    from benchmarks.rig import ROOT, rig  # it imports private names that the other side may lack

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS], help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, help="in place of each workload's own number")
    parser.add_argument(
        "--sqlite", action="store_true", help="each side then has a Temporal server of its own"
    )
    options = parser.parse_args()
    if unknown := {*options.workloads} - {*WORKLOADS}:
        parser.error(f"there is no workload {unknown.pop()!r}")
    with rig() as (shell, postgres), ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=shell.folder, check=True)
        sides = []
        for at, source in enumerate([f"{shell.folder}/src", f"{ROOT}/src"]):
            own = {"PERDURE_DATABASE_URL": postgres.new_database(), "PYTHONPATH": source}
            if options.sqlite:
                own |= {"PERDURE_DATABASE_URL": "", "PERDURE_HOME": f"{shell.folder}/home-{at}"}
            code = f"import asyncio, benchmarks.versus as v; asyncio.run(v.serve({source!r}))"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            side = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=os.environ | own, **pipes)
            sides.append(stack.enter_context(side))
        print(f"{'Workload':<14}Rounds{options.commit:>12}{'This':>12}{'Time':>9}{'CPU':>9}")
        for name in options.workloads:
            race(name, sides, options.rounds or WORKLOADS[name][2])


if __name__ == "__main__":
    main()
