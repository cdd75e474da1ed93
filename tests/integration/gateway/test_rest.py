"""The REST API does what the client does."""

import asyncio
import json
import socket

from langgraph.config import get_stream_writer
from langgraph.types import interrupt

import perdure
from tests.graphs.talking import paying
from tests.support.chat import Gate
from tests.support.gateway import USERS, bearer, frames, gateway, served
from tests.support.graphs import configure, in_turn, node
from tests.support.postgres import free_port


async def every(http, path, **query):
    items, cursor = [], {}
    while True:
        page = (await http.get(path, params=query | cursor | {"limit": 2})).raise_for_status().json()
        items += page["items"]
        if not page["next"]:
            return items
        cursor = {"cursor": page["next"]}


async def test_a_thread_is_driven_from_start_to_deletion(harness, tmp_path):
    odd = "\x00 \ud800 <b> 中"
    graph = in_turn(
        ("ask", lambda s: {"log": [interrupt(odd)]}),
        ("wait", lambda s: {"log": [perdure.wait_for("cb").value]}),
    )
    async with served(harness, {"g": graph}) as (_, http):
        at = "/api/threads/a%2Fb"

        async def do(action, **body):
            response = await http.post(
                f"{at}/{action}", content=json.dumps(body), headers={"Content-Type": "application/json"}
            )
            assert response.is_success, response.text
            return (await http.get(f"{at}/wait")).json()

        assert [each["name"] for each in (await http.get("/api/graphs")).json()] == ["g"]
        assert (await http.post("/api/threads", json={"graph": "g", "input": {"nope": 1}})).status_code == 422
        for _ in range(2):
            assert (await http.post("/api/threads", json={"graph": "g", "id": "a/b"})).status_code == 201
        [question] = (await http.get(f"{at}/wait")).json()["interrupts"]
        assert question["value"] == odd
        assert (await do("pause", reason="Look"))["reason"] == "Paused by ops: Look."
        await do("update", values={"value": 7})
        await do("budget", budget={"steps": 50})
        assert (await do("deadline", deadline="2h"))["deadline"]
        await do("resume")
        assert (await do("answer", interrupt_id=question["id"], value=odd))["callbacks"] == ["cb"]
        assert (await do("cancel"))["state"] == "cancelled"
        assert (await http.post(f"{at}/pause")).status_code == 409
        await do("retry")
        result = (await do("callback", name="cb", value=1))["result"]
        assert result == {"value": 7, "log": [odd, 1]}
        assert (
            (await http.get(f"{at}/state")).json()["values"]
            == (await http.get(f"{at}/values")).json()
            == result
        )

        events = await every(http, f"{at}/events")
        async with http.stream("GET", f"{at}/stream", headers={"Last-Event-ID": "3"}) as response:
            assert [frame async for frame in frames(response)] == [
                (each["number"], each) for each in events[3:]
            ]
        assert [each["step"] for each in await every(http, f"{at}/history")] == [-1, 0, 1, 2]
        assert {each["by"] for each in await every(http, f"{at}/audit")} == {"ops"}
        assert (await http.get(f"{at}/usage")).json()[0]["limit"] == 50
        assert (await http.get(f"{at}/graph")).json() == {"__start__": ["ask"], "ask": ["wait"], "wait": []}
        (tmp_path / "export").write_bytes((await http.get(f"{at}/export")).content)
        assert (await http.get(f"{at}/replay")).json()["agree"]
        assert (await perdure.replay_export(tmp_path / "export", graph)).agree
        assert (await http.post(f"{at}/fork", json={"checkpoint": 0, "id": "f"})).json()["id"] == "f"
        assert (await do("send", input={"value": 8}))["turn"] == 2
        await do("cancel")
        assert (await http.post("/api/prune", json={"older_than": 0, "dry_run": True})).json()["threads"] == [
            "a/b"
        ]
        assert (await http.delete(at)).status_code == 204
        assert (await http.get(at)).status_code == 404


async def test_lists_are_paged_and_filtered(harness):
    async with served(harness, {"g": paying([], approvers=2), "h": node(lambda state: {})}) as (client, http):
        for n in range(5):
            await (
                await client.start("g", {"value": "A"}, id=f"t{n}", config={"metadata": {"odd": n % 2}})
            ).wait()
        await (await client.start("h", {}, id="done", by="bob")).wait()

        async def ids(**query):
            return [each["id"] for each in await every(http, "/api/threads", **query)]

        assert await ids() == ["done", "t4", "t3", "t2", "t1", "t0"]
        assert await ids(metadata="odd=0", state="waiting", graph="g") == ["t4", "t2", "t0"]
        assert await ids(state="completed") == await ids(owner="bob") == await ids(graph="h") == ["done"]
        assert (await http.get("/api/threads?cursor=WzFd")).status_code == 422

        await client.thread("t1").cancel()
        first, *rest = await every(http, "/api/inbox")
        assert [each["thread"] for each in (first, *rest)] == ["t0", "t2", "t3", "t4"]
        vote = await http.post(
            "/api/threads/t0/approve", json={"interrupt_id": first["id"]}, headers=bearer("arno")
        )
        assert vote.json() == {"is_open": True}
        assert [each["approved_by"] for each in await every(http, "/api/inbox", thread="t0")] == [["arno"]]


async def test_only_operators_see_a_traceback(perdure_harness):
    async with served(perdure_harness, {"g": node(lambda state: 1 / 0)}) as (client, http):
        await (await client.start("g", {}, id="t", by="alice")).wait()
        for user, sees in {"ops": True, "alice": False}.items():
            assert (
                "Traceback" in (await http.get("/api/threads/t", headers=bearer(user))).json()["error"]
            ) is sees


async def test_a_reader_that_reads_nothing_holds_up_neither_the_run_nor_other_readers(perdure_harness):
    gate = Gate()

    async def flood(state):
        await gate()
        for _ in range(200):
            get_stream_writer()("x" * 100_000)

    async with served(perdure_harness, {"g": node(flood)}) as (client, http):
        await client.start("g", {}, id="t")
        with socket.create_connection((http.base_url.host, http.base_url.port)) as stuck:
            stuck.sendall(
                b"GET /api/threads/t/stream HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer token-of-ops\r\n\r\n"
            )
            await asyncio.to_thread(stuck.recv, 1)
            gate.is_open = True
            async with http.stream("GET", "/api/threads/t/stream") as response:
                seen = [event async for _, event in frames(response)]
    assert ([each["type"] for each in seen].count("custom"), seen[-1]["data"]["state"]) == (200, "completed")


async def test_readiness_says_which_part_is_away(perdure_harness):
    configure(perdure_harness, USERS)
    async with gateway(perdure_harness) as http:
        assert (await http.get("/readyz")).json() == {"database": True, "temporal": True}
    address, perdure_harness.address = perdure_harness.address, f"127.0.0.1:{free_port()}"
    async with gateway(perdure_harness) as http:
        response = await http.get("/readyz")
        assert (response.status_code, response.json()) == (503, {"database": True, "temporal": False})
        assert (await http.get("/healthz")).is_success
    perdure_harness.address = address
