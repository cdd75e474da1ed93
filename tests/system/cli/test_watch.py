"""`perdure watch`."""

import json

from tests.support.shell import TICKET


def test_watch_prints_the_log(shell):
    shell.perdure("run", TICKET, "--id", "t1", "--input", '{"title": "VPN \\u001b[31m down"}', exits=3)
    shown = shell.perdure("watch", "t1", exits=3).stdout
    assert "✓ prepare" in shown and "File this ticket?" in shown and "\x1b" not in shown
    lines = shell.perdure("watch", "t1", "--json", "--after", "2", exits=3).stdout.splitlines()
    assert [json.loads(line)["number"] for line in lines] == list(range(3, len(lines) + 3))
