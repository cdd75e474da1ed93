"""A real PostgreSQL server of the tests' own."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    def __enter__(self):
        found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
        if found is None:
            pytest.skip("PostgreSQL's server is not installed (Debian: apt-get install postgresql)")
        self._pg_ctl = str(found)
        self._folder = tempfile.mkdtemp(prefix="perdure-postgres-")
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self.port = free_port()
        self._control("initdb", "-o", "--auth=trust --username=perdure --encoding=UTF8 --no-locale --no-sync")
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -k '' -h 127.0.0.1 -c fsync=off"
        self._control("start", "-w", "-o", options, "-l", f"{self._folder}/log")

    def stop(self):
        self._control("stop", "-m", "immediate")

    def url(self, database):
        return f"postgresql://perdure@127.0.0.1:{self.port}/{database}"

    def execute(self, sql):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(sql)

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _control(self, *arguments):
        command = [self._pg_ctl, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)
