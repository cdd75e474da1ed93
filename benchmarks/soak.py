"""Effects on PostgreSQL under random kills and freezes, counted at a service that does not deduplicate.

uv run --group benchmarks python -m benchmarks.soak [--faults 100] [--effects 1000] [--seed 1] [--mode step]

It starts its own PostgreSQL, Temporal, service and workers, all on loopback. It exits 1 if any effect was
doubled or lost, or any thread needed help.
"""

import argparse
import asyncio
import itertools
import random
import signal
import statistics
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import perdure
from benchmarks.rig import rig
from benchmarks.service import SEARCH_LAG, Service, serving, tally

LEASE, SETTLE = 3, 3
FREEZE_SECONDS = (1, LEASE + SETTLE - SEARCH_LAG - 1)
"""Some end within the lease and some after it. All end within the settle window, as the guarantee assumes."""
WORKERS, THREADS_AT_ONCE, EFFECTS_PER_THREAD = 3, 4, 5
GRAPH = f"soak={Path(__file__).with_name('soak_graph.py')}:graph"


async def sabotage(shell, workers, wanted, dice):
    """One fault at a time. Half strike a worker in the middle of a call, and half at any moment."""
    faults = []
    while len(faults) < wanted:
        await asyncio.sleep(dice.uniform(0.2, 1))
        victim = dice.choice(workers)
        if dice.random() < 0.5:
            while not (busy := [each for each in workers if Service.calling[each.pid]]):
                await asyncio.sleep(0.01)
            victim = dice.choice(busy)
        kind = dice.choice(["kill", "freeze"])
        faults.append((time.time(), victim.pid, kind))
        if kind == "kill":
            victim.kill()
            workers.remove(victim)
            workers.append(await asyncio.to_thread(shell.worker, GRAPH))
        else:
            victim.send_signal(signal.SIGSTOP)
            await asyncio.sleep(dice.uniform(*FREEZE_SECONDS))
            victim.send_signal(signal.SIGCONT)
    return faults


def delays(faults):
    """For each task that a fault cut short: the seconds until its node was entered again, and whether
    another worker was frozen meanwhile, whose open poll can catch the next attempt."""
    found = defaultdict(list)
    for entries in Service.entries.values():
        for (began, pid), (again, _) in itertools.pairwise(entries[:2]):
            struck = [(at, kind) for at, victim, kind in faults if victim == pid and began - 0.5 < at < again]
            if struck:
                at, kind = struck[0]
                also_frozen = any(at < then < again and what == "freeze" for then, _, what in faults)
                found[kind].append((again - at, also_frozen))
    return found


async def soak(shell, options):
    async with await perdure.Client.connect() as client:
        workers = [shell.ready(each) for each in [shell.spawn("worker", GRAPH) for _ in range(WORKERS)]]
        saboteur = asyncio.create_task(sabotage(shell, workers, options.faults, random.Random(options.seed)))
        names, states = [], Counter()

        async def keep_busy():
            while not saboteur.done() or len(names) * EFFECTS_PER_THREAD < options.effects:
                names.append(name := f"t{len(names)}")
                status = await (await client.start("soak", {"name": name}, id=name)).wait()
                complete = (
                    status.state == "completed" and len(set(status.result["filed"])) == EFFECTS_PER_THREAD
                )
                states["finished" if complete else f"{status.state}: {status.reason}"] += 1

        await asyncio.gather(*(keep_busy() for _ in range(THREADS_AT_ONCE)))
        faults = await saboteur
        effects = [effect for name in names for effect in await client.thread(name).effects()]

    filed, doubled = tally()
    lost = len(names) * EFFECTS_PER_THREAD - filed
    print(
        f"Faults: {dict(Counter(kind for _, _, kind in faults))}, with lease {LEASE} s and settle {SETTLE} s"
    )
    print(f"Threads: {dict(states)}")
    print(f"Effects: {filed}, doubled {doubled}, lost {lost}")
    print(f"Reconciled: {dict(Counter(each.note for each in effects if each.note))}")
    print(f"Sent again: {sum(each.attempts > 1 for each in effects)}")
    for kind, found in sorted(delays(faults).items()):
        seconds, late = [each for each, _ in found], [frozen for each, frozen in found if each > LEASE + 2]
        within = sum(each <= LEASE + 2 for each in seconds)
        print(
            f"Resumed after a {kind}: median {statistics.median(seconds):.1f} s, "
            f"longest {max(seconds):.1f} s, {within} of {len(seconds)} within the lease plus 2 s; "
            f"another worker froze during {sum(late)} of the other {len(late)}"
        )
    return not doubled and not lost and set(states) == {"finished"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("faults", 100), ("effects", 1000), ("seed", 1)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--mode", choices=["step", "burst"], default="step")
    options = parser.parse_args()
    variables = {
        "PERDURE_LEASE_SECONDS": str(LEASE),
        "PERDURE_MODE": options.mode,
        "SOAK_SETTLE": str(SETTLE),
    }
    with serving() as url, rig(SOAK_URL=url, **variables) as (shell, _):
        passed = asyncio.run(soak(shell, options))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
