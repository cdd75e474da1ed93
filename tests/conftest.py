import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.postgres import PostgresServer
from tests.support.shell import Shell

KEPT = {"PERDURE_TEMPORAL_CLI", "PERDURE_MODE"}

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith(("PERDURE_", "TEMPORAL_", "LANGSMITH_", "OTEL_")) and name not in KEPT:
            monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-profiles.toml"))


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """None for SQLite. For `harness` the tables are already there, which saves migrating in each test."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database(migrated="harness" in request.fixturenames)
    return None


@pytest.fixture
def harness(database_url, perdure_harness):
    """`perdure_harness`, once on each database."""
    perdure_harness.database_url = database_url
    return perdure_harness


@pytest.fixture(params=["step", "burst"])
def mode(request, monkeypatch, perdure_harness):
    """Once in each mode, in this process and those that it starts."""
    monkeypatch.setenv("PERDURE_MODE", request.param)
    perdure_harness.mode = request.param
    return request.param


@pytest.fixture
def step_mode(perdure_harness):
    """For a test that counts activities."""
    perdure_harness.mode = "step"


@pytest.fixture
def shell(tmp_path):
    """Real processes, in an empty folder, on the embedded server unless given other variables."""
    (tmp_path / "project").mkdir()
    with Shell(tmp_path / "project") as made:
        yield made


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`@pytest.mark.more_if(rule=...)` leaves to `-m more` the cases whose parameters the rule picks."""
    for item in items:
        if any(mark.kwargs["rule"](**item.callspec.params) for mark in item.iter_markers("more_if")):
            item.add_marker(pytest.mark.more)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI: {report.longrepr[2]}"
    return report


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=6, help="Schemathesis's examples for each route")
