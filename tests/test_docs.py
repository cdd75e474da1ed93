"""The README's and the docs' examples run as written."""

import re
import shlex
import sys

from benchmarks import replays
from tests.support.shell import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_commands_and_program_run(shell):
    (shell.folder / "examples").symlink_to(ROOT / "examples")
    lines = "".join(blocks("README.md", "sh")).splitlines()
    run, status, answer, replay = [shlex.split(line, comments=True)[3:] for line in lines if " t1" in line]
    shell.perdure(*run, exits=3)
    question = re.search(r"answer t1 (\w+)", shell.perdure(*status).stdout)[1]
    assert '"ticket"' in shell.perdure(*[word.replace("INTERRUPT_ID", question) for word in answer]).stdout
    assert "The two replays agree" in shell.perdure(*replay).stdout

    shell.write("program.py", blocks("README.md", "python")[0])
    assert "'approved': True" in shell.run(sys.executable, "program.py").stdout


def test_the_example_test_passes(shell):
    (shell.folder / "examples").symlink_to(ROOT / "examples")
    shell.write("test_example.py", blocks("docs/python.md", "python")[0])
    assert (
        "1 passed"
        in shell.run(sys.executable, "-m", "pytest", "--asyncio-mode=auto", "test_example.py").stdout
    )


async def test_the_table_of_the_two_replays_is_what_the_experiments_give(perdure_harness):
    assert await replays.table(perdure_harness._serve) in (ROOT / "docs/replay.md").read_text()
