"""What only burst mode does. The suites of graphs and crashes run in both modes."""

import asyncio

import pytest
from langgraph.types import interrupt
from temporalio import activity

import perdure
from perdure import Budget
from tests.support.chat import Gate
from tests.support.graphs import activity_names, at_once, configure, in_state, in_turn, until

NEVER_SLOW = "3600"


@pytest.fixture(autouse=True)
def bursting(perdure_harness, monkeypatch):
    perdure_harness.mode = "burst"
    monkeypatch.setenv("PERDURE_BURST_SECONDS", NEVER_SLOW)
    monkeypatch.setattr("perdure.activities.tasks._has_waited", lambda info: False)


def logs(name, ran=None):
    def action(state):
        (ran if ran is not None else []).append(name)
        return {"log": [name]}

    return name, action


async def test_quick_nodes_share_an_activity_and_each_step_is_saved(harness):
    async with harness.serve({"g": in_turn(*map(logs, "abc"))}) as client:
        for expected in (["perdure.plan", "a"], ["perdure.plan"]):
            thread = await client.start("g", {})
            assert await thread.result() == {"log": ["a", "b", "c"]}
            assert await activity_names(client, thread.id, plans=True) == expected
            assert [each.ran for each in await thread.history()][2:] == [["a"], ["b"], ["c"]]
            replay = await thread.replay(execute=True)
            assert replay.agree, replay.divergence
            assert [step.events[0]["name"] for step in replay.steps if step.tasks][1:] == expected[-1:] * 3


async def test_a_burst_is_bounded_and_a_slow_node_gets_an_activity_of_its_own(perdure_harness, monkeypatch):
    now = [0]
    monkeypatch.setattr("perdure.engine.planner.monotonic", lambda: now[0])

    def takes(name, seconds):
        return name, lambda state: now.__setitem__(0, now[0] + seconds)

    graphs = {
        "many": in_turn(*(takes(name, 700) for name in "abcdefghijklm")),
        "slow": in_turn(takes("a", 1), takes("slow", 720), takes("b", 1), takes("c", 1)),
    }
    async with perdure_harness.serve(graphs) as client:
        for graph, expected in [("many", ["a", "g", "m"]), ("slow", ["a", "b"]), ("slow", ["slow", "b"])]:
            await (thread := await client.start(graph, {})).result()
            assert await activity_names(client, thread.id) == expected


async def test_perdure_toml_sets_the_mode_of_each_graph(perdure_harness):
    configure(perdure_harness, 'mode = "step"\n[graphs.one]\n[graphs.other]\nmode = "burst"')
    async with perdure_harness.serve({n: in_turn(*map(logs, "ab")) for n in ("one", "other")}) as client:
        for graph, expected in {"one": ["a", "b"], "other": ["a"]}.items():
            await (thread := await client.start(graph, {})).result()
            assert await activity_names(client, thread.id) == expected


async def test_parallel_tasks_keep_their_own_activities(perdure_harness):
    graph = at_once(logs("a"), logs("b")).add_sequence([logs("c"), logs("d")]).add_edge(["a", "b"], "c")
    async with perdure_harness.serve({"g": graph}) as client:
        await (thread := await client.start("g", {})).result()
        assert await activity_names(client, thread.id) == ["a", "b", "c"]


async def test_an_answer_and_a_retry_go_to_the_node_that_the_burst_had_reached(perdure_harness):
    def fails(state):
        ran.append("fails")
        raise ConnectionError("away")

    ran, perdure_harness.max_attempts = [], 2
    graph = in_turn(logs("a", ran), ("asks", lambda state: {"value": interrupt("?")}), logs("b", ran), fails)
    async with perdure_harness.serve({"g": graph}) as client:
        thread = await client.start("g", {})
        await thread.answer((await thread.wait()).interrupts[0].id, 1)
        assert "'fails'" in (await thread.wait()).reason
        assert ran == ["a", "b", "fails", "fails"]
        assert await activity_names(client, thread.id) == ["a", "asks", "b", "fails"]


@pytest.mark.parametrize(
    ("order", "state"),
    [(lambda t: t.pause(), "paused"), (lambda t: t.set_budget(Budget(steps=2)), "blocked")],
    ids=["pause", "budget"],
)
async def test_an_order_holds_from_the_very_next_step(harness, monkeypatch, order, state):
    monkeypatch.setattr("perdure.engine.attempt.LOOK_SECONDS", 3600)
    gate, ran = Gate(), []

    async def held(state):
        await gate()

    async with harness.serve({"g": in_turn(logs("a", ran), held, logs("b", ran))}) as client:
        thread = await client.start("g", {})
        await until(lambda: gate.arrivals)
        await order(thread)
        gate.is_open = True
        assert ((await thread.wait()).state, ran) == (state, ["a"])


async def test_a_deadline_stops_a_node_that_was_quick_before(perdure_harness):
    async def hangs(state):
        if state["value"]:
            await asyncio.Future()

    async with perdure_harness.serve({"g": in_turn(hangs)}) as client:
        await (await client.start("g", {"value": False})).result()
        assert (
            "deadline"
            in (await in_state(await client.start("g", {"value": True}, deadline=1), "failed")).reason
        )


async def test_a_change_in_place_to_what_the_same_burst_made_is_kept(harness):
    graph = in_turn(
        ("makes", lambda state: {"value": ["made"]}),
        ("changes", lambda state: state["value"].append("changed")),
        ("asks", lambda state: interrupt("?") and None),
    )
    async with harness.serve({"g": graph}) as client:
        thread = await client.start("g", {})
        await thread.answer((await thread.wait()).interrupts[0].id, 1)
        assert (await thread.result())["value"] == ["made", "changed"]


async def test_crashes_at_every_point_of_a_burst_repeat_no_effect(perdure_time_skipping):
    sent = []

    @perdure.effect(lookup=lambda key: perdure.Done(key) if key in dict(sent) else perdure.Absent(), settle=0)
    def send(what):
        sent.append((perdure.idempotency_key(), what))
        return what

    perdure_time_skipping.mode = "burst"
    graph = in_turn(*((name, lambda state, name=name: send(name) and None) for name in "ab"))
    report = await perdure_time_skipping.crash_everywhere(
        graph, {}, observe=lambda: [what for _, what in sent]
    )
    assert report.ok, report
    assert [run.name for run in report.runs if run.point == "after_checkpoint"] == ["a", "b"]


async def test_a_worker_that_is_stopping_takes_up_no_further_step(perdure_harness):
    ran = []

    async def lingers(state):
        ran.append("lingers")
        await until(activity.is_worker_shutdown)

    graphs = {"g": in_turn(lingers, logs("b", ran))}
    async with perdure_harness._serve(graphs, drain=60) as client:
        thread = await client.start("g", {})
        await until(lambda: ran)
    assert ran == ["lingers"]
    async with perdure_harness.serve(graphs) as client:
        await client.thread(thread.id).result()
    assert ran == ["lingers", "b"]
