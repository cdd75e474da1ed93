"""The `perdure` command. Its commands and flags are public; this code is not."""

import io
import sys

from perdure.cli import commands
from perdure.cli.app import app

__all__ = ["commands", "main"]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not lose a result
    app(prog_name="perdure")
