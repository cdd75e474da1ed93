"""Approvals from the command line."""

import json
import sys

import pexpect

from tests.support.shell import PERDURE

KEY = "k" * 32


GUARDED = """
    from typing import TypedDict
    from langgraph.graph import START, StateGraph
    import perdure

    class State(TypedDict):
        paid: int

    @perdure.effect(approval=True)
    def pay(cents: int, memo: str):
        return cents

    graph = StateGraph(State).add_node("pay", lambda _: {"paid": pay(500, "[red]\\x1b[2J")})
    graph.add_edge(START, "pay")
"""


def test_approvals_from_the_command_line(shell, perdure_harness):
    perdure_harness.signing_key = KEY
    shell.variables = perdure_harness.environ
    shell.write("guarded.py", GUARDED)
    shell.worker("guarded.py:graph")

    def start():
        status = shell.json("start", "guarded", "--wait", "--by", "ada", exits=3)
        return status["id"], status["interrupts"][0]["id"]

    thread, question = start()
    assert (
        "too much"
        in shell.json("reject", thread, question, "--reason", "too much", "--wait", exits=1)["reason"]
    )
    assert [line.split()[2] for line in shell.perdure("audit", thread).stdout.splitlines()[1:4]] == [
        "started",
        "accepted",
        "rejected",
    ]

    thread, question = start()
    assert shell.json("approve", thread, question, "--edit", '{"cents": 7}', "--wait")["result"] == {
        "paid": 7
    }

    thread, question = start()
    signed = shell.perdure("sign", thread, question, "--value", '"approve"', "--by", "bo").stdout
    shell.temporal("workflow", "signal", "-w", thread, "--name", "answer", "--input", signed)
    shell.temporal("workflow", "result", "-w", thread)
    assert [(each["event"], each["by"]) for each in shell.json("audit", thread)][2] == ("granted", "bo")


def test_on_a_terminal_run_asks_for_the_approval(shell, perdure_harness):
    shell.variables = perdure_harness.environ
    shell.write("guarded.py", GUARDED)
    command = [*PERDURE[1:], "run", "guarded.py:graph"]
    with pexpect.spawn(
        sys.executable, command, cwd=shell.folder, env=shell.environ, timeout=None, encoding="utf-8"
    ) as tty:
        tty.expect_exact(r'pay(cents=500, memo="[red]\u001b[2J")')
        tty.expect_exact("Approve?")
        tty.sendline(json.dumps({"cents": 9}))
        tty.expect(pexpect.EOF)
    assert shell.json("list")[0]["result"] == {"paid": 9}
