"""Ids and keys. If one changed, an open thread would send an effect again, or lose an answer."""

import hashlib
import json

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.config import get_config
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from typing_extensions import TypedDict

import perdure
from perdure.core.codec.encoding import digest
from perdure.storage.tables.audiences import of_policy
from perdure.storage.tables.threads import _label
from tests.compat.serverless import serverless

FIVE_EUROS = "a160a3dbffb7467f02d2acc1f477a9a986a8f3dbb21352791dcb7f1e091906cc"
"""The fingerprint of the call pay(euros=5)."""


class Text(TypedDict):
    text: str


def chain(*nodes, **options):
    named = [(f"n{at}", node) for at, node in enumerate(nodes)]
    return StateGraph(Text).add_sequence(named).add_edge(START, "n0").compile(**options)


def hashed(*parts):
    """The released hash. Most ids are made from LangGraph's task id, which differs in every thread."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def top_task(worker):
    return worker.sql("SELECT step FROM perdure_events WHERE type = 'step_started' ORDER BY number")[0][
        "step"
    ]


def keys(worker):
    return [row["key"] for row in worker.sql("SELECT key FROM perdure_effects ORDER BY created_at")]


@perdure.effect(name="pay")
def pay(euros):
    return perdure.idempotency_key()


def pays(state):
    return {"text": pay(5)}


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (("a", 1), "2657442bb4a48d62f780ea60395ef2d2"),
        (("é", None, ["x", 0]), "9c1083e64283366bb444765316abb68c"),
    ],
)
def test_the_hash_behind_ids_gives_the_released_values(parts, expected):
    assert digest(*parts) == hashed(*parts) == expected


async def test_an_effects_key_is_made_of_its_task_its_name_and_its_count(tmp_path):
    seen = []

    def node(state):
        task_id = get_config()["metadata"]["langgraph_checkpoint_ns"].removeprefix("n0:")
        seen.extend([task_id, pay(5), pay(5), perdure.idempotency_key(), perdure.idempotency_key("mail")])

    async with serverless(tmp_path, chain(node)) as worker:
        await worker.start()
        await worker.run()
        task_id, first, second, of_node, labelled = seen
        assert keys(worker) == [first, second] == [hashed(task_id, "pay", 0), hashed(task_id, "pay", 1)]
        assert (of_node, labelled) == (hashed(task_id, None), hashed(hashed(task_id, None), "mail"))
        assert top_task(worker) == task_id
        stored = worker.sql("SELECT DISTINCT fingerprint, origin, state FROM perdure_effects")
        assert stored == [{"fingerprint": FIVE_EUROS, "origin": f"{__name__}:pay", "state": "done"}]


async def test_a_business_key_has_the_same_id_in_every_thread(tmp_path):
    order = perdure.effect(name="order", key="order-{number}")(lambda number: None)
    async with serverless(tmp_path, chain(lambda state: order(7))) as worker:
        await worker.start()
        await worker.run()
        assert worker.sql("SELECT id, key FROM perdure_effects") == [
            {"id": "def2a5aad145ced3b5ea650b24e33699", "key": "order-7"}
        ]


async def test_a_key_in_a_subgraph_is_made_of_the_path_to_its_node(tmp_path):
    async with serverless(tmp_path, chain(chain(pays))) as worker:
        await worker.start()
        await worker.run()
        inner = hashed(top_task(worker), 0, 2, "n0", ["__pregel_pull", "n0"])
        assert keys(worker) == [hashed(inner, "pay", 0)]


async def test_a_key_in_a_functional_task_is_made_of_its_caller_its_name_and_its_count(tmp_path):
    settle_up = task(name="settle_up")(lambda: pay(5))
    async with serverless(tmp_path, chain(lambda state: {"text": settle_up().result()})) as worker:
        await worker.start()
        await worker.run()
        assert keys(worker) == [hashed(hashed(top_task(worker), "settle_up", 0), "pay", 0)]


async def test_a_key_in_a_fork_is_made_with_the_forks_salt(tmp_path):
    seen = []

    def node(state):
        seen.append(get_config()["metadata"]["langgraph_checkpoint_ns"].removeprefix("n0:"))
        pay(5)

    async with serverless(tmp_path, chain(node)) as worker:
        await worker.start()
        worker.sql("UPDATE perdure_threads SET fork_salt = 'salt'")
        await worker.run()
        assert keys(worker) == [hashed(hashed("salt", seen[0]), "pay", 0)]


async def test_a_tools_key_is_made_of_its_task_and_its_call(tmp_path):
    @tool("book")
    def book():
        """Book it."""
        return perdure.idempotency_key()

    call = AIMessage("", tool_calls=[{"id": "call-1", "name": "book", "args": {}}])
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([book])).add_edge(START, "tools").compile()
    async with serverless(tmp_path, graph) as worker:
        await worker.start(input={"messages": [call.model_dump()]})
        await worker.run()
        [row] = worker.sql("SELECT data_json FROM perdure_events WHERE type = 'tool_result'")
        told = json.loads(row["data_json"])
        assert told.pop("message")
        assert told == {
            "step": (task_id := top_task(worker)),
            "id": "call-1",
            "content": hashed(task_id, "call-1"),
            "status": "success",
        }


async def test_an_approval_keeps_its_id_and_its_stored_request(tmp_path):
    guarded = perdure.effect(name="pay", approval=perdure.Approval(role="boss"))(lambda euros: None)
    async with serverless(tmp_path, chain(lambda state: guarded(5))) as worker:
        await worker.start()
        outcome, task_id = await worker.run(), top_task(worker)
        scope = hashed(task_id, hashed(task_id, "pay", 0), FIVE_EUROS)
        assert outcome["awaiting"] == [f"approval:{hashed(scope, 0)}"]
        [row] = worker.sql("SELECT value_json FROM perdure_questions")
        assert json.loads(row["value_json"]) == {
            "action": "pay",
            "preview": "pay(euros=5)",
            "arguments": {"euros": 5},
            "fingerprint": FIVE_EUROS,
            "policy": {"role": "boss", "not_requester": False, "approvers": 1, "among": [], "expires": 86400},
            "needs_authorizer": False,
            "asked_again_because": None,
            "scope": scope,
            "tool_call": None,
        }


@pytest.mark.parametrize("name", [None, "paid"])
async def test_a_sleep_and_a_wait_for_a_callback_keep_their_ids(tmp_path, name):
    graph = chain(lambda state: perdure.wait_for(name) if name else perdure.sleep("1h"))
    async with serverless(tmp_path, graph) as worker:
        await worker.start()
        assert (await worker.run())["awaiting"] == [f"wait:{hashed(top_task(worker), None, name, 0)}"]
        [row] = worker.sql("SELECT value_json FROM perdure_questions")
        assert json.loads(row["value_json"]) == {"callback": name}


async def test_an_effect_in_doubt_blocks_under_its_released_id(tmp_path):
    @perdure.effect(name="pay")
    def times_out():
        raise TimeoutError

    async with serverless(tmp_path, chain(lambda state: times_out())) as worker:
        await worker.start()
        assert (await worker.run())["awaiting"] == [f"effect:{hashed(keys(worker)[0], 1)}"]
        [row] = worker.sql("SELECT value_json FROM perdure_questions")
        assert json.loads(row["value_json"]).keys() == {"effect", "problem", "why", "key", "arguments"}


async def test_a_conflict_over_a_business_key_blocks_under_its_released_id(tmp_path):
    order = perdure.effect(name="order", key="order-7")(lambda euros: None)
    async with serverless(tmp_path, chain(lambda state: order(5) or order(6))) as worker:
        await worker.start()
        awaiting = (await worker.run())["awaiting"]
        assert awaiting == [f"effect:{hashed(top_task(worker), hashed('order', 'order-7'), 'conflict')}"]


async def test_a_spent_budget_blocks_under_its_released_id(tmp_path):
    async with serverless(tmp_path, chain(pays)) as worker:
        await worker.start(budget={"effects": 0})
        assert (await worker.run())["awaiting"] == [f"budget:{top_task(worker)}:effects:0:1"]


async def test_a_breakpoint_is_named_after_its_checkpoint(tmp_path):
    async with serverless(tmp_path, chain(pays, interrupt_before=["n0"])) as worker:
        await worker.start()
        awaiting = (await worker.run())["awaiting"]
        assert awaiting == [
            f"pause:{worker.sql('SELECT max(checkpoint_id) AS id FROM checkpoints')[0]['id']}"
        ]


async def test_an_artifact_is_filed_under_the_hash_of_its_thread(tmp_path):
    async with serverless(tmp_path, chain(lambda state: {"text": perdure.Artifact.put(b"").name})) as worker:
        await worker.start()
        await worker.run()
    assert [each.name for each in (tmp_path / "artifacts").iterdir()] == ["e3b98a4da31a127d4bde6e43033f66ba"]


def test_metadata_is_found_under_the_released_labels():
    assert [_label("team", "red"), _label("size", {"b": 1, "a": 2})] == [
        "5c0d2a28173988707ae4e618d1a92a15",
        "0d3e30969faff01e90e4405c85e989d1",
    ]


def test_approvers_are_found_under_the_released_marks():
    assert of_policy({"among": ["Ann"], "role": "boss"}) == "52197b8a5e14b1cc095f97678441ee0e"
    assert of_policy({"among": [], "role": "boss"}) == "68689c0c9a5a888de962e0f55206954d"
