"""The options that commands share, and reading JSON from them."""

import getpass
import os
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from perdure.core.errors import Refused
from perdure.core.text import brief, parse_json
from perdure.core.validation import MAX_VALUE_BYTES, too_large

_SOURCES = "JSON, @FILE, or - for standard input."


def login_name() -> str | None:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


def _or_login_name(given: str | None) -> str | None:
    return given or login_name()


ThreadId = Annotated[str, typer.Argument(metavar="ID", help="The thread's id.", show_default=False)]
NewId = Annotated[
    str | None,
    typer.Option("--id", metavar="ID", help="The thread's id. Using it again attaches. Default: random."),
]
Input = Annotated[str | None, typer.Option("--input", metavar="JSON", help=f"The graph's input: {_SOURCES}")]
Context = Annotated[
    str | None, typer.Option("--context", metavar="JSON", help="The run's context, likewise.")
]
Config = Annotated[
    str | None,
    typer.Option(
        "--config", metavar="JSON", help="configurable, metadata, tags, recursion_limit and so on, likewise."
    ),
]
Budget = Annotated[
    str | None,
    typer.Option("--budget", metavar="JSON", help="Limits on steps, seconds, tokens, cost and effects."),
]
Deadline = Annotated[
    str | None,
    typer.Option("--deadline", metavar="TIME", help="Fail if not finished by then: 2h, 3d or a date."),
]
Timers = Annotated[
    str | None,
    typer.Option("--timers", metavar="JSON", help="Reminders, escalation and expiry of its questions."),
]
Values = Annotated[str | None, typer.Option(metavar="JSON", help="State fields, for their reducers.")]
Reason = Annotated[str | None, typer.Option("--reason", metavar="TEXT", help="For the status and the audit.")]
Message = Annotated[
    str | None,
    typer.Option("--message", "-m", metavar="TEXT", help="A user's message, for the field `messages`."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")]
Value = Annotated[
    str, typer.Option("--value", metavar="JSON", help=f"The answer: {_SOURCES}", show_default=False)
]
By = Annotated[
    str | None,
    typer.Option(
        "--by", metavar="NAME", callback=_or_login_name, help="Who you are. Default: your login name."
    ),
]
Roles = Annotated[list[str] | None, typer.Option("--role", metavar="ROLE", help="A role that you decide in.")]
InterruptId = Annotated[str, typer.Argument(help="From `perdure status ID`.", show_default=False)]
Wait = Annotated[bool, typer.Option("--wait", help="Stay until the thread ends or stops for a person.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else on standard output.")]
Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TARGET]...",
        help="[NAME=]FILE.py:attr, [NAME=]module:attr, or a name in langgraph.json (default: all).",
        show_default=False,
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option("--ignore", metavar="KEY", help="Run without this key of langgraph.json, such as auth."),
]


def read_json(flag: str, given: str | None, default: Any = None) -> Any:
    if given is None:
        return default
    if given == "-":
        return _parse(sys.stdin.buffer.read(MAX_VALUE_BYTES + 1), flag, "Standard input")
    if given.startswith("@") or (given.endswith(".json") and not given.lstrip().startswith(("{", "[", '"'))):
        path = os.path.expanduser(given.removeprefix("@"))
        try:
            with open(path, "rb") as file:
                return _parse(file.read(MAX_VALUE_BYTES + 1), flag, path)
        except OSError as error:
            raise Refused(f"Cannot read {path} for {flag}: {error.strerror}.") from None
    try:
        return parse_json(given, flag)
    except Refused as refusal:
        if given.lstrip().startswith(("{", "[", '"')):
            raise
        raise Refused(f"{refusal} Text needs JSON's quotes: {flag} '\"{brief(given, 30)}\"'.") from None


def _parse(data: bytes, flag: str, what: str) -> Any:
    if len(data) > MAX_VALUE_BYTES:
        raise too_large(flag.removeprefix("--"))
    return parse_json(data, what)
