"""The tutorial, followed from its first line to its last."""

import os
import re
import shlex
import signal
import sysconfig

from tests.support.shell import ROOT

SECTIONS = re.split(r"(?m)^## ", (ROOT / "docs/tutorial/first-thread.md").read_text())[1:]


def follow(section, shell):
    """Save the section's code and type its commands. What it shows below a command must be the output."""
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        if old := "\n".join(shell.lines("flow.py")):
            code = re.sub(r"def file_ticket.*?\n\n", code + "\n", old, count=1, flags=re.DOTALL)
        shell.write("flow.py", code)
    interrupt_id = ""
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$`].*\n)*)", section):
        if command.endswith("&"):
            shell.ready(shell.spawn(*shlex.split(command)[1:-1]))
            continue
        exits = -signal.SIGKILL if "CRASH_AT" in command else 3 if "--input" in command else 0
        done = shell.run("env", *shlex.split(command.replace("INTERRUPT_ID", interrupt_id)), exits=exits)
        assert not shown or done.stdout == shown, command
        if found := re.search(r"perdure answer \w+ (\w+)", done.stdout):
            interrupt_id = found[1]


def test_the_tutorial_goes_as_it_says(shell, postgres, perdure_harness):
    *on_one_machine, deploy = SECTIONS
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    shell.variables = {"PATH": path, "PERDURE_LEASE_SECONDS": "2"}
    for section in on_one_machine:
        follow(section, shell)

    perdure_harness.database_url = postgres.new_database()
    shell.variables |= perdure_harness.environ
    follow(deploy, shell)
    assert len(shell.lines("tickets.txt")) == 5
