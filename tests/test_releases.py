"""What an earlier release left open is carried on. It runs that release's own code, from git's history."""

import subprocess
import sys

import pytest

from tests.graphs.talking import paying
from tests.support.gateway import bearer, served
from tests.support.shell import ROOT

RELEASES = {"schema 4": "4c49254"}

LEAVE_OPEN = """
    import asyncio, os, perdure
    from tests.support.graphs import in_turn

    @perdure.effect(approval=perdure.Approval(role="finance"), name="pay", preview="Pay {cents} for {order}")
    def pay(order: str, cents: int):
        raise AssertionError("It was not approved.")

    async def main():
        assert perdure.__file__.startswith(os.getcwd())
        graph = in_turn(("checkout", lambda state: pay(state["value"], 500)))
        async with perdure.embedded({"g": graph}) as client:
            config = {"metadata": {"team": "red"}}
            await (await client.start("g", {"value": "A1"}, id="old", by="alice", config=config)).wait()

    asyncio.run(main())
"""


@pytest.mark.more
@pytest.mark.parametrize("commit", RELEASES.values(), ids=RELEASES)
@pytest.mark.parametrize("mode", ["step", "burst"])
async def test_an_open_thread_of_an_earlier_release_is_found_approved_and_finished(
    harness, shell, commit, mode
):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "x"], input=archive, cwd=shell.folder, check=True)
    shell.variables, harness.mode = harness.environ | {"PYTHONPATH": "src"}, mode
    shell.run(sys.executable, shell.write("leave_open.py", LEAVE_OPEN))

    async with served(harness, {"g": paying(paid := [], role="finance")}) as (client, http):
        assert [each.id for each in await client.list(owner="alice", metadata={"team": "red"})] == ["old"]
        assert (await http.get("/api/inbox", headers=bearer("bob"))).json()["items"] == []
        [item] = (await http.get("/api/inbox", headers=bearer("fiona"))).json()["items"]
        approval = {"interrupt_id": item["id"]}
        (
            await http.post("/api/threads/old/approve", json=approval, headers=bearer("fiona"))
        ).raise_for_status()
        thread = client.thread("old")
        assert (await thread.result())["log"] == [{"paid": 500}]
        numbers = [event.number async for event in thread.stream()]
        assert numbers == list(range(1, len(numbers) + 1))
        assert (await thread.replay()).agree
    assert paid == [("A1", 500)]
