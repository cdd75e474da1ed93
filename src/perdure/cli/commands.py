"""The commands and their flags. The work is in `flows`."""

from collections.abc import Callable, Coroutine
from importlib.metadata import version
from typing import Annotated, Any

import typer

from perdure._errors import Refused
from perdure.cli import flows
from perdure.cli.arguments import (
    AsJson,
    By,
    Config,
    Context,
    Ignore,
    Input,
    InterruptId,
    NewId,
    Roles,
    Targets,
    ThreadId,
    Value,
    Wait,
    read_json,
)
from perdure.cli.following import login_name
from perdure.cli.process import execute
from perdure.cli.screen import Screen
from perdure.cli.tour import tour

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


@app.command()
def run(
    target: Annotated[
        str | None,
        typer.Argument(
            help="[NAME=]FILE.py:attr, [NAME=]module:attr, or a name in langgraph.json. "
            "Default: the graph of the thread --id, or that file's only one.",
            show_default=False,
        ),
    ] = None,
    id: NewId = None,
    input: Input = None,
    context: Context = None,
    config: Config = None,
    by: By = None,
    ignore: Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Run a graph until it ends or needs a person.

    It starts a worker of its own. On a terminal it asks you the graph's questions.
    """
    _go(
        as_json,
        lambda screen: flows.run(screen, target, _new_thread(id, input, context, config, by), ignore or ()),
    )


@app.command()
def worker(targets: Targets = None, ignore: Ignore = None) -> None:
    """Serve graphs until stopped."""
    _go(False, lambda screen: flows.work(screen, targets or (), ignore or (), None), is_worker=True)


@app.command()
def dev(
    targets: Targets = None,
    temporal_port: Annotated[
        int, typer.Option(min=1, max=64535, metavar="N", help="If it is free. The UI's is 1000 higher.")
    ] = 7233,
    ignore: Ignore = None,
) -> None:
    """Serve graphs, with Temporal and its UI on this machine."""
    _go(False, lambda screen: flows.work(screen, targets or (), ignore or (), temporal_port), is_worker=True)


@app.command()
def start(
    graph: Annotated[str, typer.Argument(help="The graph's name on the workers.", show_default=False)],
    id: NewId = None,
    input: Input = None,
    context: Context = None,
    config: Config = None,
    by: By = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Start a thread for the workers."""
    _go(as_json, lambda screen: flows.start(screen, graph, _new_thread(id, input, context, config, by), wait))


@app.command()
def status(id: ThreadId, as_json: AsJson = False) -> None:
    """Show a thread's state, questions, result or error."""
    _go(as_json, lambda screen: flows.status(screen, id))


@app.command("list")
def list_threads(
    state: Annotated[str | None, typer.Option(help="Only threads in this state, such as waiting.")] = None,
    graph: Annotated[str | None, typer.Option(help="Only threads of this graph.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Default: 50, or all with --json.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List threads, newest first."""
    _go(as_json, lambda screen: flows.list_threads(screen, state, graph, limit))


@app.command()
def answer(
    id: ThreadId,
    interrupt_id: InterruptId,
    value: Value,
    by: By = None,
    roles: Roles = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Answer a thread's question.

    On the embedded server with no worker up, this also carries the thread on. So do approve,
    reject, resume, retry and resolve.
    """

    async def command(screen: Screen) -> int:
        given = read_json("--value", value)
        return await flows.act(
            screen,
            id,
            lambda thread: thread.answer(interrupt_id, given, by=by or login_name(), roles=roles or ()),
            wait,
        )

    _go(as_json, command)


@app.command()
def resume(id: ThreadId, by: By = None, wait: Wait = False, as_json: AsJson = False) -> None:
    """Go past a static breakpoint."""
    _go(
        as_json,
        lambda screen: flows.act(screen, id, lambda thread: thread.resume(by=by or login_name()), wait),
    )


@app.command()
def retry(id: ThreadId, wait: Wait = False, as_json: AsJson = False) -> None:
    """Continue a failed thread from its checkpoint."""
    _go(as_json, lambda screen: flows.act(screen, id, lambda thread: thread.retry(), wait))


@app.command()
def approve(
    id: ThreadId,
    interrupt_id: InterruptId,
    edit: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object of the arguments to change.")
    ] = None,
    by: By = None,
    roles: Roles = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Approve a guarded effect."""

    def command(screen: Screen) -> Coroutine[Any, Any, int]:
        if not isinstance(edits := read_json("--edit", edit, {}), dict):
            raise Refused('--edit takes an object, such as {"cents": 500}.')
        who = by or login_name() or ""
        return flows.act(
            screen,
            id,
            lambda thread: thread.approve(interrupt_id, by=who, roles=roles or (), arguments=edits),
            wait,
        )

    _go(as_json, command)


@app.command()
def reject(
    id: ThreadId,
    interrupt_id: InterruptId,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For the audit, and for the graph.")
    ] = None,
    by: By = None,
    roles: Roles = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Turn a guarded effect down."""
    who = by or login_name() or ""
    _go(
        as_json,
        lambda screen: flows.act(
            screen,
            id,
            lambda thread: thread.reject(interrupt_id, by=who, roles=roles or (), reason=reason),
            wait,
        ),
    )


@app.command()
def effects(id: ThreadId, as_json: AsJson = False) -> None:
    """Show what a thread has done to the outside world."""
    _go(as_json, lambda screen: flows.effects(screen, id))


@app.command()
def resolve(
    id: ThreadId,
    effect: Annotated[
        str, typer.Argument(help="Its id or key, from `perdure effects ID`.", show_default=False)
    ],
    done: Annotated[
        bool, typer.Option("--done/--not-done", help="What you found at the service.", show_default=False)
    ],
    receipt: Annotated[
        str | None, typer.Option(metavar="JSON", help="With --done: what the effect returns.")
    ] = None,
    by: By = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Record whether an unknown effect happened.

    With --not-done it is sent again, so look at the service first.
    """

    def command(screen: Screen) -> Coroutine[Any, Any, int]:
        given = {} if receipt is None else {"receipt": read_json("--receipt", receipt)}
        return flows.act(
            screen, id, lambda thread: thread.resolve(effect, done=done, by=by or login_name(), **given), wait
        )

    _go(as_json, command)


@app.command()
def audit(id: ThreadId, as_json: AsJson = False) -> None:
    """List who decided what, and each refusal."""
    _go(as_json, lambda screen: flows.audit(screen, id))


@app.command()
def sign(id: ThreadId, interrupt_id: InterruptId, value: Value, by: By = None, roles: Roles = None) -> None:
    """Print a signed answer, for `temporal workflow signal`."""
    signal = {"interrupt_id": interrupt_id, "by": by or login_name(), "roles": roles or []}
    _go(True, lambda screen: flows.sign(screen, id, {**signal, "value": read_json("--value", value)}))


@app.command()
def demo(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve without being asked.")] = False,
) -> None:
    """Kill a worker just after it files a ticket, and see one ticket."""
    _go(False, lambda screen: tour(screen, ask=screen.is_interactive and not yes))


def _go(
    as_json: bool, command: Callable[[Screen], Coroutine[Any, Any, int]], *, is_worker: bool = False
) -> None:
    screen = Screen(as_json)

    async def go() -> int:
        return await command(screen)

    execute(screen, go, is_worker=is_worker)


def _new_thread(
    id: str | None, input: str | None, context: str | None, config: str | None, by: str | None
) -> flows.NewThread:
    return flows.NewThread(
        id,
        read_json("--input", input, {}),
        read_json("--context", context),
        read_json("--config", config),
        by or login_name(),
        is_bare=input is None and context is None and config is None,
    )
