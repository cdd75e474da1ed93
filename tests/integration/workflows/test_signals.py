"""Signals as a stock Temporal client sends them."""

from langgraph.types import interrupt

from tests.support.graphs import asked, in_state, in_turn, signal


async def test_a_malformed_request_is_refused_and_audited_and_the_thread_stays_healthy(perdure_harness):
    bodies = [
        [],
        "text",
        {"x": 1},
        {"by": 5},
        {"values": 1, "input": None, "name": 1},
        {"budget": {"steps": "a"}},
    ]
    bodies += [{"deadline": {}}, {"reason": []}, {"input": {}, "if_busy": []}, {"name": "a\0"}, {"budget": 1}]
    names = ["pause", "cancel", "update", "send", "callback", "budget", "deadline"]
    async with perdure_harness.serve({"g": in_turn(("ask", lambda _: {"value": interrupt(1)}))}) as client:
        thread, question = await asked(client)
        for name in names:
            for body in bodies:
                await signal(client, thread.id, name, body)
        await signal(client, thread.id, "answer", {"interrupt_id": question.id, "value": "yes"})
        assert (await in_state(thread, "completed")).result["value"] == "yes"
        assert [each.event for each in await thread.audit()].count("refused") == len(names) * len(bodies)
