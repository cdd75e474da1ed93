"""`perdure doctor`."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.postgres import free_port


@pytest.mark.sample
def test_the_doctor_changes_nothing_and_names_each_fault(shell):
    def found(**options):
        return {
            each["name"]: (each["result"], each["detail"])
            for each in shell.json("doctor", **options)["checks"]
        }

    assert found()["Temporal"][0] == "ok"
    assert list(shell.folder.iterdir()) == []

    shell.perdure("list")
    with closing(sqlite3.connect(shell.folder / ".perdure/perdure.sqlite")) as database, database:
        database.execute("INSERT INTO perdure_migrations VALUES (99, 0)")
    assert "newer Perdure" in found(exits=1)["Migrations"][1]

    shell.variables = {
        "TEMPORAL_ADDRESS": f"127.0.0.1:{free_port()}",
        "PERDURE_DATABASE_URL": f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db",
    }
    told = shell.perdure("doctor", exits=1).stdout
    assert "✗ Database" in told and "✗ Temporal" in told and "hunter2" not in told
