"""`perdure replay`, on a thread and on an export."""

from tests.support.shell import ROOT, TICKET


def test_from_the_command_line_and_from_a_file_with_no_server(shell):
    [question] = shell.json("run", TICKET, "--id", "t1", "--input", '{"title": "VPN down"}', exits=3)[
        "interrupts"
    ]
    shell.perdure("answer", "t1", question["id"], "--value", '"yes"')
    assert "The two replays agree" in shell.perdure("replay", "t1").stdout
    assert (
        shell.json("fork", "t1", "0", "--values", '{"title": "Printer"}', exits=3)["interrupts"][0]["value"][
            "title"
        ]
        == "Printer"
    )
    assert "approved" in shell.perdure("history", "t1").stdout
    shell.perdure("export", "t1")

    shell.variables = {"PERDURE_HOME": "unused"}
    assert "--graph" in shell.refusal("replay", "t1.perdure.gz")
    assert shell.perdure("replay", "t1.perdure.gz", "--graph", TICKET, "--html").stdout.startswith(
        "<!doctype html>"
    )
    shell.write("other.py", "from tests.graphs.counting import counting\ngraph = counting()")
    shell.variables["PYTHONPATH"] = str(ROOT)
    report = shell.json("replay", "t1.perdure.gz", "--graph", "other.py:graph", exits=1)
    assert (report["agree"], report["divergence"]["step"], len(report["steps"])) == (False, 0, 6)
    assert not (shell.folder / "unused").exists()
