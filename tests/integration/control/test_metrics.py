"""Metrics and search attributes."""

from langgraph.types import interrupt
from prometheus_client.parser import text_string_to_metric_families

import perdure
from perdure.gateway.options import hashed
from tests.support.chat import Gate
from tests.support.gateway import bearer, served
from tests.support.graphs import asked, in_turn, node, until


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


async def test_the_gateway_counts_threads_interrupts_and_unknown_effects(harness):
    @perdure.effect(settle=0)
    def ship():
        raise RuntimeError("no reply")

    graphs = {"g": node(lambda state: interrupt("?") and None), 'un"sure': node(lambda state: ship())}
    monitor = (
        f'[gateway.users.prometheus]\ntoken_sha256 = "{hashed("token-of-prometheus")}"\nroles = ["monitor"]'
    )
    async with served(harness, graphs, monitor) as (client, http):
        thread, question = await asked(client)
        await (await client.start('un"sure', {})).wait()
        assert (await http.get("/metrics", headers=bearer("alice"))).status_code == 403
        seen = samples((await http.get("/metrics", headers=bearer("prometheus"))).text)
        assert seen["perdure_threads", "g", "waiting"] == seen["perdure_threads", 'un"sure', "blocked"] == 1
        assert seen["perdure_unknown_effects",] == seen["perdure_open_questions", "g"] == 1
        assert seen["perdure_oldest_open_question_age_seconds", "g"] > 0
        await thread.answer(question.id, 1)
        await thread.result()
        seen = samples((await http.get("/metrics")).text)
        assert (
            seen["perdure_threads", "g", "waiting"]
            == seen["perdure_oldest_open_question_age_seconds", "g"]
            == 0
        )


async def test_temporal_lists_threads_by_their_state(perdure_harness):
    gate = Gate()

    async def work(state):
        await gate()

    async def listed_as(state):
        query = f"PerdureState = '{state}' AND PerdureGraph = 'g' AND WorkflowId = '{thread.id}'"
        return (await (await client._backend.temporal()).count_workflows(query)).count

    async with perdure_harness.serve(
        {"g": in_turn(("ask", lambda _: interrupt("?") and None), work)}
    ) as client:
        thread, question = await asked(client)
        await until(lambda: listed_as("waiting"))
        await thread.answer(question.id, 1)
        await until(lambda: listed_as("running"))
        await thread.pause()
        await until(lambda: listed_as("paused"))
        await thread.cancel()
        await until(lambda: listed_as("cancelled"))
        assert (await thread.replay()).agree
