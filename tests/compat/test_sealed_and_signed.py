"""What a release encrypted still opens, and what it signed still verifies."""

import functools
import json
import time

import httpx
import pytest
from temporalio.api.common.v1 import Payload

import perdure
from perdure.control.webhook import post
from perdure.core.codec.cipher import Cipher
from perdure.core.codec.signing import sign, verify
from perdure.temporal.converter import converter
from tests.compat.pinned import pinned
from tests.compat.serverless import serverless
from tests.compat.test_identifiers import chain

KEY = "a key for tests that has 32 characters or more"
RELEASED = pinned("secrets")
SEALED = bytes.fromhex(RELEASED["sealed"])
ANSWER = {"interrupt_id": "i", "value": {"b": "é", "a": 1}, "by": "ann"}
NOTICE = perdure.Notice(
    id="n", event="asked", thread="t", graph="g", interrupt=perdure.Interrupt(id="i", value="Go?", node="ask")
)


@pytest.fixture
def fixed_clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)


def test_a_released_sealed_value_opens():
    assert Cipher(KEY).open(SEALED) == b"secret"


def test_a_sealed_value_begins_with_the_mark_and_the_released_key_id():
    sealed = Cipher(KEY).seal(b"secret")
    assert (sealed[:5], len(sealed)) == (SEALED[:5], len(SEALED))


async def test_temporal_payloads_are_sealed_under_the_released_encoding():
    payloads, metadata = converter(Cipher(KEY)), {"encoding": b"binary/perdure-encrypted"}
    released = Payload(metadata=metadata, data=bytes.fromhex(RELEASED["payload"]))
    assert await payloads.decode([released]) == [{"a": 1}]
    assert [dict(each.metadata) for each in await payloads.encode([{"a": 1}])] == [metadata]


async def test_an_encrypted_database_keeps_its_marks(tmp_path):
    async with serverless(tmp_path, chain(lambda state: {}), encryption_key=KEY) as worker:
        await worker.start()
        await worker.run()
        assert worker.sql("SELECT DISTINCT type FROM checkpoints") == [{"type": "msgpack+perdure"}]
        [fact] = worker.sql("SELECT value_json FROM perdure_facts WHERE name = 'key'")
        assert json.loads(fact["value_json"]) == SEALED[1:5].hex()
        assert worker.sql("SELECT options FROM perdure_threads")[0]["options"][:5] == SEALED[:5]
        assert {row["data_json"][0] for row in worker.sql("SELECT data_json FROM perdure_events")} == {"\x01"}


@pytest.mark.parametrize("suffix", ["", ".sealed"])
def test_a_released_artifact_file_is_found_and_read(tmp_path, monkeypatch, suffix):
    sha256 = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"
    file = tmp_path / "artifacts" / "unowned" / (sha256 + suffix)
    file.parent.mkdir(parents=True)
    file.write_bytes(len(SEALED).to_bytes(4) + SEALED if suffix else b"secret")
    monkeypatch.setenv("PERDURE_HOME", str(tmp_path))
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", KEY)
    assert perdure.Artifact(name="a", size=6, sha256=sha256, owner="unowned").read() == b"secret"


def test_an_answer_gets_the_released_signature(fixed_clock):
    assert sign(KEY, "t", ANSWER) == RELEASED["answer"]


def test_a_released_signature_holds_for_its_own_thread_alone(fixed_clock):
    verify(KEY, "t", RELEASED["answer"])
    with pytest.raises(perdure.Refused):
        verify(KEY, "another", RELEASED["answer"])


async def posted(monkeypatch, secret):
    requests = []
    transport = httpx.MockTransport(lambda request: requests.append(request) or httpx.Response(204))
    monkeypatch.setattr(httpx, "AsyncClient", functools.partial(httpx.AsyncClient, transport=transport))
    assert await post("http://127.0.0.1/hook", secret, NOTICE) is None
    [request] = requests
    headers = {name: value for name, value in request.headers.items() if name.startswith("webhook-")}
    return {"body": request.content.decode(), **headers}


@pytest.mark.parametrize("secret", [KEY, "whsec_" + "QUJD" * 8])
async def test_a_webhook_has_the_released_body_and_signature(fixed_clock, monkeypatch, secret):
    assert await posted(monkeypatch, secret) == RELEASED["webhooks"][secret]
