"""A thread's past: its history, its two replays, exports and forks."""

from pathlib import Path
from typing import Annotated

import typer

from perdure.cli import travel
from perdure.cli.app import app, go
from perdure.cli.arguments import AsJson, By, DryRun, Ignore, NewId, ThreadId, Wait, read_json
from perdure.cli.output.follow import login_name
from perdure.cli.output.screen import Screen


@app.command()
def history(
    id: ThreadId,
    at: Annotated[
        str | None,
        typer.Option(metavar="CHECKPOINT", help="Show the whole state at this id or step, or `latest`."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List a thread's checkpoints, with what changed."""
    go(as_json, lambda screen: travel.history(screen, id, at))


@app.command()
def replay(
    source: Annotated[
        str, typer.Argument(metavar="ID|FILE", help="A thread, or a file from `export`.", show_default=False)
    ],
    graph: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="Default: where it was run from, or its name in langgraph.json."),
    ] = None,
    execute: Annotated[
        bool,
        typer.Option(
            "--execute",
            help="Run the nodes again too. That repeats model calls, and any undeclared side effect.",
        ),
    ] = False,
    html: Annotated[str | None, typer.Option(metavar="[FILE]", help="Write the report as one page.")] = None,
    ignore: Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Compare Temporal's replay with LangGraph's.

    It exits 1 if they differ. The thread is never changed.
    """
    go(
        as_json or html == "-",
        lambda screen: travel.replay(screen, source, graph, ignore or (), execute, html),
    )


@app.command()
def export(
    id: ThreadId,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: ID.perdure.gz")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a thread to one file, for `replay`."""
    go(as_json, lambda screen: travel.export(screen, id, output))


@app.command(context_settings={"ignore_unknown_options": True})  # so that step -1 is no option
def fork(
    source: ThreadId,
    checkpoint: Annotated[str, typer.Argument(help="An id or a step from `history`.")] = "latest",
    id: NewId = None,
    values: Annotated[
        str | None, typer.Option(metavar="JSON", help="State fields, for their reducers.")
    ] = None,
    effects: Annotated[
        str | None, typer.Option(metavar="reuse|anew", help="For effects that would happen again.")
    ] = None,
    dry_run: DryRun = False,
    by: By = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Start a new thread from a checkpoint."""

    async def command(screen: Screen) -> int:
        options = {
            "id": id,
            "values": read_json("--values", values),
            "effects": effects,
            "by": by or login_name(),
        }
        return await travel.fork(screen, source, checkpoint, options, dry_run, wait)

    go(as_json, command)
