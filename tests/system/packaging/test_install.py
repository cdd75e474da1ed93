"""Installed outside the checkout, Perdure runs a user's graph."""

import shutil
import tomllib
import zipfile

import pytest

from tests.support import needs
from tests.support.shell import ROOT

USERS_TEST = """
    import asyncio
    from workflows import graph

    def test_it(perdure_harness):
        async def run():
            async with perdure_harness.serve({"ticket": graph}) as client:
                return await (await client.start("ticket", {"title": "x"})).wait()

        assert asyncio.run(run()).state == "waiting"
"""


@pytest.fixture
def uv():
    return shutil.which("uv") or pytest.skip("uv is not on PATH")


@pytest.mark.sample
def test_a_clone_installs_no_test_tools_unless_asked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups, defaults = project["dependency-groups"], project["tool"]["uv"]["default-groups"]
    examples = (ROOT / "examples/requirements.txt").read_text().split()
    assert [requirement for name in defaults for requirement in groups[name]] == examples


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_perdure_runs_a_graph_and_offers_its_fixtures(shell, uv, tmp_path, source):
    if source == "wheel":
        shell.run(uv, "build", "--out-dir", tmp_path / "dist", ROOT)  # by way of the sdist
        [package] = (tmp_path / "dist").glob("*.whl")
        with zipfile.ZipFile(package) as wheel:
            assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"perdure"}
    else:
        needs.commit("HEAD")
        package = f"git+file://{ROOT}"
    shell.run(uv, "venv", "venv")
    shell.run(uv, "pip", "install", "--compile-bytecode", "--python", "venv", package, "pytest")

    # The user's modules have the names of Perdure's top-level ones.
    shutil.copy(ROOT / "examples" / "ticket.py", shell.folder / "workflows.py")
    for name in ("client.py", "worker.py", "activities.py"):
        shell.write(name, "raise RuntimeError('this is not Perdure')")
    shell.run("venv/bin/perdure", "run", "workflows.py:graph", "--input", '{"title": "x"}', exits=3)
    if source == "wheel":
        assert shell.run("venv/bin/perdure", "demo").stdout.endswith(
            "completed, on one approval. Tickets: 1.\n"
        )
    shell.write("test_mine.py", USERS_TEST)
    assert "1 passed" in shell.run("venv/bin/pytest", "test_mine.py").stdout
