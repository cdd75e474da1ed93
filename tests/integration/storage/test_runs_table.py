"""Schema 7 moves every run's input into one table."""

from contextlib import closing

import pytest

from perdure.core.codec.encoding import encode
from perdure.core.errors import Unavailable
from perdure.core.settings import Settings
from perdure.core.types.thread import Run
from perdure.storage import schema
from perdure.storage.database import Private
from perdure.storage.tables import runs as run_table

KEY = "k" * 32
OPTIONS = [None, {"configurable": {"tenant": "red"}}]
# An object whose class no process has: {"note": gone.Note(text="hi")}.
UNKNOWN_CLASS = bytes.fromhex("81a46e6f7465c7140293a4676f6e65a44e6f746581a474657874a26869")


def fill_as_schema_6(session):
    def thread(id, turn, *sends):
        row = {"graph": "g", "task_queue": "q", "fingerprint": "", "execution": 1, "stage": "admitted"}
        row |= {"state": "running", "created_at": 0.0, "updated_at": 0.0, "owner": "ann"}
        session.put("perdure_threads", id=id, turn=turn, options=Private(encode(OPTIONS)), **row)
        session.put("perdure_values", thread_id=id, name="input", value=Private(encode(f"{id} first")))
        for at, (number, stage, input) in enumerate(sends):
            row = {"thread_id": id, "id": str(at), "kind": "send", "fingerprint": "", "sent_at": 0.0}
            body = b"\x82" + encode("input") + input + encode("if_busy") + encode("enqueue")
            session.put("perdure_orders", **row, body=Private(body), number=number, stage=stage, sender="bob")

    later = [(2, "applied", encode("second")), (2, None, encode("a repeat")), (3, "dropped", encode("third"))]
    thread("t", 2, *later, (4, "queued", UNKNOWN_CLASS), (None, None, encode("refused")))
    thread("fork", 3)
    thread("used fork", 4, (4, "applied", encode("fourth")))


@pytest.fixture
def old(tmp_path, database_url, monkeypatch):
    settings = Settings(home=tmp_path, database_url=database_url, encryption_key=KEY)
    with monkeypatch.context() as patch:
        patch.setattr(schema, "scripts", lambda known=schema.scripts()[:6]: known)  # noqa: B008
        with closing(schema.open_database(settings)) as database:
            database.write_sync(fill_as_schema_6)
    return settings


def test_every_run_keeps_its_number_input_and_place_in_the_queue(old):
    sql = "SELECT thread_id, number, requester, stage, input FROM perdure_thread_runs ORDER BY 1, 2"
    with closing(schema.open_database(old)) as database:
        assert [tuple(row.values()) for row in database.read_sync(lambda session: session.rows(sql))] == [
            ("fork", 3, "ann", "begun", encode("fork first")),
            ("t", 1, "ann", "begun", encode("t first")),
            ("t", 2, "bob", "begun", encode("second")),
            ("t", 3, "bob", "dropped", encode("third")),
            ("t", 4, "bob", "queued", UNKNOWN_CLASS),
            ("used fork", 3, "ann", "begun", encode("used fork first")),
            ("used fork", 4, "bob", "begun", encode("fourth")),
        ]
        assert database.read_sync(lambda s: run_table.read_options(s, "fork")).config == OPTIONS[1]


def test_a_process_without_the_key_migrates_nothing(old):
    with pytest.raises(Unavailable, match="PERDURE_ENCRYPTION_KEY"):
        schema.open_database(old.model_copy(update={"encryption_key": None}))
    with closing(schema.connect(old)) as database:
        assert database.read_sync(schema.version) == 6


def test_a_run_with_a_config_of_its_own_does_not_take_the_threads(old):
    def begin(session):
        run_table.insert(
            session, "fork", Run(4, "g", None), encode({}), "begun", encode([None, {"tags": []}])
        )
        session.update("perdure_threads", {"id": "fork"}, turn=4)
        return run_table.read_options(session, "fork")

    with closing(schema.open_database(old)) as database:
        assert database.write_sync(begin).config == {"tags": []}
