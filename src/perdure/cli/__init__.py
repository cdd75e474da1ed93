"""The `perdure` command. Its commands and flags are public; this code is not."""

import io
import sys

from perdure.cli.commands import app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not lose a result
    app(prog_name="perdure")
