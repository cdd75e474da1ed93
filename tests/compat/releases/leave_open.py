"""Run on a release's code: leave a thread of each kind in the home, and die. Public API only.

The argument is the folder that holds that code. What the release read of its threads goes to `left.json`.
"""

import asyncio
import json
import os
import signal
import sys
import threading
from pathlib import Path

import tickets
from reading import read

import perdure

STALLED = {"sent": "file", "unsent": "file_late", "repeatable": "file_repeatable", "blind": "file_blind"}


def assert_imported_from(release):
    modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] == "perdure"]
    strangers = [each for each in modules if not Path(each.__file__).resolve().is_relative_to(release)]
    assert modules and not strangers, strangers


async def reaches(thread, state):
    status = await thread.wait()
    assert status.state == state, status
    return status


async def start(client, id, job, state, budget=None, **input):
    given, config = {"job": job, "title": id, **input}, {"metadata": {"team": "red"}}
    thread = await client.start("tickets", given, id=id, by="alice", config=config, budget=budget)
    await reaches(thread, state)
    return thread


async def answer(thread, value, then):
    [question] = (await thread.status()).interrupts
    await thread.answer(question.id, value, by="bob")
    await reaches(thread, then)


async def asking(client):
    await answer(await start(client, "asking", "ask", "waiting"), "yes", then="waiting")


async def paused(client):
    thread = await start(client, "paused", "ask", "waiting")
    await thread.pause(by="bob", reason="To check it")
    await reaches(thread, "paused")
    await thread.update({"log": ["edited"]}, by="bob")


async def called(client):
    thread = await start(client, "called", "call_back", "waiting")
    await thread.callback("first", ("a", 1), by="bob")
    async for _ in thread.stream(follow=True):
        if (await thread.status()).callbacks == ["second"]:
            break
    await reaches(thread, "waiting")


async def talked(client):
    thread = await start(client, "talked", "chat", "completed", messages=[("user", "one")])
    for text in ("two", "three"):
        await thread.send(
            {"title": f"talked {text}", "messages": [("user", text)]}, request_id=text, by="bob"
        )
        await reaches(thread, "completed")
    await thread.export("talked.perdure.gz")


async def queued(client):
    thread = await start(client, "queued", "ask", "waiting")
    for turn in ("second", "third"):
        await thread.send({"job": "file", "title": f"queued {turn}"}, request_id=turn, if_busy="enqueue")


async def cancelled(client, id):
    thread = await start(client, id, "ask", "waiting")
    await thread.cancel(by="bob", reason="Not needed")
    await reaches(thread, "cancelled")


async def forked(client):
    source = await start(client, "source", "ask", "waiting")
    await answer(source, "yes", then="waiting")
    await answer(source, "sure", then="completed")
    await source.export("source.perdure.gz")
    await reaches(await source.fork(1, id="fork", effects="reuse"), "waiting")


async def main(release):
    assert_imported_from(release)
    async with perdure.embedded({"tickets": tickets.graph}) as client:
        await asyncio.gather(
            *(leave(client) for leave in (asking, paused, called, talked, queued, forked)),
            cancelled(client, "cancelled"),
            cancelled(client, "undone"),
            start(client, "guarded", "file_guarded", "waiting"),
            start(client, "unknown", "file_lost", "blocked"),
            start(client, "spent", "file", "blocked", budget=perdure.Budget(steps=2)),
            start(client, "failed", "fragile", "failed"),
            start(client, "keyed", "file_keyed", "completed"),
            start(client, "hibernating", "nap", "waiting", seconds=30 * 86400),
        )
        at_rest = {each.id: await read(client.thread(each.id)) for each in await client.list()}

        keys = {}
        for id, job in STALLED.items():
            tickets.STALLS[id] = threading.Event()
            await client.start("tickets", {"job": job, "title": id}, id=id)
        for id in STALLED:
            assert await asyncio.to_thread(tickets.STALLS[id].wait, 60)
            [effect] = await client.thread(id).effects()
            assert effect.state == "sending", effect
            keys[id] = effect.key

        # This comes last, since the sleep has to outlast this process.
        napping = await start(client, "napping", "nap", "waiting", seconds=10)
        wakes_at = (await reaches(napping, "waiting")).wakes_at.timestamp()

        assert_imported_from(release)
        Path("left.json").write_text(json.dumps({"at_rest": at_rest, "keys": keys, "wakes_at": wakes_at}))
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve()))
