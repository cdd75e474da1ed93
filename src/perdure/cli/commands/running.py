"""Starting threads, looking at them, and answering them."""

from typing import Annotated

import typer

from perdure.cli import flows
from perdure.cli.app import app, go
from perdure.cli.arguments import (
    AsJson,
    Budgeted,
    By,
    Config,
    Context,
    Deadline,
    Ignore,
    Input,
    InterruptId,
    NewId,
    Roles,
    ThreadId,
    Timed,
    Value,
    Wait,
    read_json,
)
from perdure.cli.output import events
from perdure.cli.output.follow import login_name
from perdure.cli.output.screen import Screen
from perdure.cli.tour import tour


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
    budget: Budgeted = None,
    deadline: Deadline = None,
    timers: Timed = None,
    ignore: Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Run a graph until it ends or needs a person.

    It starts a worker of its own. On a terminal it asks you the graph's questions.
    """
    go(
        as_json,
        lambda screen: flows.run(
            screen,
            target,
            _new_thread(id, input, context, config, by, budget, deadline, timers),
            ignore or (),
        ),
    )


@app.command()
def start(
    graph: Annotated[str, typer.Argument(help="The graph's name on the workers.", show_default=False)],
    id: NewId = None,
    input: Input = None,
    context: Context = None,
    config: Config = None,
    by: By = None,
    budget: Budgeted = None,
    deadline: Deadline = None,
    timers: Timed = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Start a thread for the workers."""
    go(
        as_json,
        lambda screen: flows.start(
            screen, graph, _new_thread(id, input, context, config, by, budget, deadline, timers), wait
        ),
    )


@app.command()
def status(id: ThreadId, as_json: AsJson = False) -> None:
    """Show a thread's state, questions, result or error."""
    go(as_json, lambda screen: flows.status(screen, id))


@app.command()
def watch(
    id: ThreadId,
    after: Annotated[
        int, typer.Option(min=0, metavar="N", help="Leave out the events up to this number.")
    ] = 0,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Stay through answers and later turns.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a thread's events, and then each as it happens."""
    go(as_json, lambda screen: events.watch(screen, id, after, follow))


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
    go(as_json, lambda screen: flows.list_threads(screen, state, graph, limit))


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

    On the embedded server with no worker up, this also carries the thread on. So does every
    other command that lets a thread go on.
    """

    async def command(screen: Screen) -> int:
        given = read_json("--value", value)
        return await flows.act(
            screen,
            id,
            lambda thread: thread.answer(interrupt_id, given, by=by or login_name(), roles=roles or ()),
            wait,
        )

    go(as_json, command)


@app.command()
def retry(id: ThreadId, wait: Wait = False, as_json: AsJson = False) -> None:
    """Continue a failed thread from its checkpoint."""
    go(as_json, lambda screen: flows.act(screen, id, lambda thread: thread.retry(), wait))


@app.command()
def demo(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve without being asked.")] = False,
) -> None:
    """Kill a worker mid-effect, and see one ticket."""
    go(False, lambda screen: tour(screen, ask=screen.is_interactive and not yes))


def _new_thread(
    id: str | None,
    input: str | None,
    context: str | None,
    config: str | None,
    by: str | None,
    budget: str | None,
    deadline: str | None,
    timers: str | None,
) -> flows.NewThread:
    return flows.NewThread(
        id,
        read_json("--input", input, {}),
        read_json("--context", context),
        read_json("--config", config),
        by or login_name(),
        {
            "budget": read_json("--budget", budget),
            "deadline": deadline,
            "timers": read_json("--timers", timers),
        },
        is_bare=input is None and context is None and config is None,
    )
