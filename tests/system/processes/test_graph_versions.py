"""A graph version depends on the code, and not on the process."""

import sys

from tests.support.shell import ROOT

VERSIONS = """
from examples import report, support, ticket
from perdure.engine.versions.graph_version import version_of
from tests.graphs import reference, traps

cases = (reference.CASES | traps.CASES).values()
for graph in [report.graph, support.agent, ticket.graph, *(case["factory"]() for case in cases)]:
    print(version_of(graph.compile() if hasattr(graph, "compile") else graph).version)
"""


def test_the_same_code_has_the_same_version_in_every_process(shell):
    def versions(seed):
        shell.variables = {"PYTHONHASHSEED": seed}
        return shell.run(sys.executable, "-c", VERSIONS, cwd=ROOT).stdout.split()

    first = versions("1")
    assert first == versions("2")
    assert len(set(first)) > 70
