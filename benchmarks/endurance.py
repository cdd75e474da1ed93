"""Steady load through the gateway, while workers, the gateway, PostgreSQL and Temporal are killed in turn.

uv run --group benchmarks python -m benchmarks.endurance [--minutes 30] [--threads 8] [--seed 1]

One worker is in step mode and one in burst mode. The second is spared until the last round, so that its
memory can be followed. It exits 1 if a thread did not finish, an effect was doubled or lost, or memory grew.
"""

import argparse
import asyncio
import itertools
import os
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress

import httpx
import psutil

from benchmarks.rig import rig
from benchmarks.service import serving, tally
from tests.support.postgres import free_port
from tests.support.temporal import TemporalServer

GRAPH, TOKEN, EFFECTS_PER_THREAD = "soak=benchmarks.soak_graph:asking", "the-soaks-own-token", 5
SECONDS_BETWEEN_KILLS, SECONDS_DOWN = (10, 20), (1, 5)
PATIENCE_SECONDS = 300
"""For one thread, from its start to its end."""


class Part:
    """A process of Perdure's, which is started again as a supervisor would."""

    def __init__(self, shell, ready, *command, **variables):
        self._shell, self._ready, self._command, self._variables = shell, ready, command, variables
        self.start()

    def start(self):
        self._shell.variables = self._variables
        self.process = self._shell.spawn(*self._command)
        self._shell.ready(self.process, self._ready)

    def kill(self):
        if self.process.poll() is not None:
            raise SystemExit(f"A process ended by itself:\n{self.process.log.read_text()[-3000:]}")
        self.process.kill()
        self.process.wait()


async def sabotage(parts, spared, until, dice):
    kills = Counter()

    async def strike(name, part):
        await asyncio.sleep(dice.uniform(*SECONDS_BETWEEN_KILLS))
        await asyncio.to_thread(part.kill)
        await asyncio.sleep(dice.uniform(*SECONDS_DOWN))
        await asyncio.to_thread(part.start)
        kills[name] += 1

    for name, part in itertools.cycle(parts.items()):
        if time.monotonic() > until - SECONDS_BETWEEN_KILLS[0]:
            break
        await strike(name, part)
    await strike("worker", spared)
    return kills


async def insist(http, method, path, **options):
    """As a client should: the same request again, until the gateway is there to judge it."""
    while True:
        with suppress(httpx.TransportError):
            if (response := await http.request(method, path, **options)).status_code != 503:
                return response.raise_for_status().json()
        await asyncio.sleep(0.5)


async def see_through(http, name):
    await insist(http, "POST", "/threads", json={"graph": "soak", "id": name, "input": {"name": name}})
    while (status := await insist(http, "GET", f"/threads/{name}/wait"))["state"] in ("running", "waiting"):
        for question in status["interrupts"]:
            answer = {"interrupt_id": question["id"], "value": name}
            await insist(http, "POST", f"/threads/{name}/answer", json=answer)
    if status["state"] == "completed" and len(set(status["result"]["filed"])) == EFFECTS_PER_THREAD:
        return "finished"
    return f"{status['state']}: {status['reason']}"


async def endure(parts, spared, port, options):
    until, names, states, sizes, longest = time.monotonic() + options.minutes * 60, [], Counter(), [], [0]
    saboteur = asyncio.create_task(sabotage(parts, spared, until, random.Random(options.seed)))

    async def keep_busy(http):
        while not saboteur.done():
            names.append(name := f"t{len(names)}")
            began = time.monotonic()
            try:
                states[await asyncio.wait_for(see_through(http, name), PATIENCE_SECONDS)] += 1
            except (TimeoutError, httpx.HTTPStatusError) as error:
                states[f"{name}: {getattr(getattr(error, 'response', None), 'text', 'stuck')}"] += 1
            longest[0] = max(longest[0], time.monotonic() - began)

    async def weigh():
        process = psutil.Process(spared.process.pid)
        while time.monotonic() < until - SECONDS_BETWEEN_KILLS[0]:
            sizes.append(process.memory_info().rss / 1e6)
            await asyncio.sleep(1)

    headers = {"Authorization": f"Bearer {TOKEN}"}
    url = f"http://127.0.0.1:{port}/api"
    async with httpx.AsyncClient(base_url=url, headers=headers, timeout=90, trust_env=False) as http:
        await asyncio.gather(weigh(), *(keep_busy(http) for _ in range(options.threads)))
    filed, doubled = tally()
    lost, share = len(names) * EFFECTS_PER_THREAD - filed, len(sizes) // 6
    sixths = [statistics.median(sizes[n * share : (n + 1) * share]) for n in range(6)]
    print(f"Kills: {dict(await saboteur)}")
    print(f"Threads: {dict(states)}. The longest took {longest[0]:.0f} s")
    print(f"Effects: {filed}, doubled {doubled}, lost {lost}")
    print(
        f"The spared worker's memory in each sixth of the run: {', '.join(f'{mb:.0f}' for mb in sixths)} MB"
    )
    return set(states) == {"finished"} and not doubled and not lost and sixths[-1] < sixths[1] * 1.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("minutes", 30), ("threads", 8), ("seed", 1)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    options, port = parser.parse_args(), str(free_port())
    with serving() as url, rig(SOAK_URL=url, SOAK_SETTLE="3", PERDURE_TOKEN=TOKEN) as (shell, postgres):
        temporal = TemporalServer(shell)
        os.environ["TEMPORAL_ADDRESS"] = temporal.address
        spared = Part(shell, "Worker ready", "worker", GRAPH, PERDURE_MODE="burst")
        parts = {
            "worker": Part(shell, "Worker ready", "worker", GRAPH),
            "gateway": Part(shell, "Gateway ready", "serve", "--port", port),
            "PostgreSQL": postgres,
            "Temporal": temporal,
        }
        passed = asyncio.run(endure(parts, spared, port, options))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
