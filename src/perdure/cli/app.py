"""The `perdure` command itself. `commands` has what it can do."""

from collections.abc import Callable, Coroutine
from importlib.metadata import version
from typing import Annotated, Any

import typer

from perdure.cli.output.screen import Screen
from perdure.cli.process import execute

_Command = Callable[[Screen], Coroutine[Any, Any, int]]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done, 1 failed, 2 refused or misused, 3 the run has stopped for a person.",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"perdure {version('perdure')}")
        raise typer.Exit


@app.callback()
def perdure(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run unmodified LangGraph graphs durably on Temporal."""


def go(as_json: bool, command: _Command) -> None:
    _execute(Screen(as_json), command, is_worker=False)


def stay_up(logs_json: bool, command: _Command) -> None:
    if logs_json:
        from perdure.cli.output.logs import JsonLog
    _execute(JsonLog() if logs_json else Screen(), command, is_worker=True)


def _execute(screen: Screen, command: _Command, *, is_worker: bool) -> None:
    async def begin() -> int:
        return await command(screen)

    execute(screen, begin, is_worker=is_worker)
