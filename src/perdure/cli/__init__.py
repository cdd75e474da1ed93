"""The `perdure` command. Its commands and flags are public; this code is not."""

from perdure.cli.commands import app


def main() -> None:
    app(prog_name="perdure")
