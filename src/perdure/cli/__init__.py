"""The `perdure` command. Its commands and flags are public; this code is not."""

import atexit
import gc
import io
import sys


def main() -> None:
    # At Python's default, collecting takes a third of the time of importing LangGraph, and of exiting.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from perdure.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not lose a result
    app(_with_html_target(sys.argv[1:]), prog_name="perdure")


def _with_html_target(arguments: list[str]) -> list[str]:
    """Rewrite `--html` with no file to mean standard output. Typer has no option with an optional value."""
    following = [*arguments[1:], "--"]
    return [
        "--html=-" if each == "--html" and following[at].startswith("--") else each
        for at, each in enumerate(arguments)
    ]
