"""Running `perdure` and `temporal` as a user does."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from perdure.core.settings import load_settings
from perdure.temporal.program import find_temporal

ROOT = Path(__file__).parents[2]
TICKET = f"{ROOT}/examples/ticket.py:graph"
PERDURE = [sys.executable, "-m", "perdure"]


def pauses():
    """Seconds between looks. They grow, so that a long wait leaves the processor to other tests."""
    pause = 0.01
    while True:
        yield pause
        pause = min(pause * 1.1, 0.1)


def eventually(check):
    """The first true value of `check()`. The test's own timeout ends a wait that never does."""
    for pause in pauses():
        if found := check():
            return found
        time.sleep(pause)


def said(process, pattern):
    """What the pattern's group matches in a spawned process's output, once it is there."""
    found = eventually(lambda: re.search(pattern, process.log.read_text()) or process.poll() is not None)
    assert found is not True, process.log.read_text()
    return found[1]


class Shell:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {}
        self._spawned = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._spawned:
            process.kill()
            process.wait()

    @property
    def environ(self):
        return {**os.environ, **self.variables}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def run(self, *command, exits=0, stdin="", cwd=None):
        done = subprocess.run(
            command, cwd=cwd or self.folder, env=self.environ, input=stdin, capture_output=True, text=True
        )
        assert exits in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def perdure(self, *arguments, **options):
        return self.run(*PERDURE, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.perdure(*arguments, "--json", **options).stdout)

    def refusal(self, *arguments, **options):
        """The one line with which the command was refused."""
        done = self.perdure(*arguments, exits=2, **options)
        assert done.stdout == ""
        [line] = done.stderr.splitlines()
        assert line.startswith("Error: ")
        return line

    def temporal(self, *arguments, **options):
        return self.run(str(find_temporal(load_settings().temporal_cli)), *arguments, **options)

    def spawn(self, *arguments, program=PERDURE):
        log = self.folder / f"process-{len(self._spawned)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*program, *arguments],
                cwd=self.folder,
                env=self.environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log = log
        self._spawned.append(process)
        return process

    def ready(self, process, sign="Worker ready"):
        said(process, f"({sign})")
        return process

    def worker(self, *targets):
        return self.ready(self.spawn("worker", *targets))

    def gateway(self, *arguments):
        """`perdure serve`, and its address."""
        process = self.spawn("serve", *(arguments or ["--port", "0"]))
        return process, said(process, r'Gateway ready: ([^\s"]+)')

    def servers(self):
        """The live Temporal servers of this folder's home."""
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if (line := process.info["cmdline"] or [])[1:3] == ["server", "start-dev"]
            and str(self.folder) in " ".join(line)
        ]
