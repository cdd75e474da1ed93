"""Deploys and retention: the commands that go over many threads."""

from typing import Annotated

import typer

from perdure.cli import diagnosis, upkeep
from perdure.cli.app import app, go
from perdure.cli.arguments import AsJson, By, DryRun, Ignore, Targets, ThreadId
from perdure.cli.output.follow import login_name


@app.command()
def check(targets: Targets = None, ignore: Ignore = None, as_json: AsJson = False) -> None:
    """Tell which open threads new code would break.

    It exits 1 if any would block, or is already past a newly inserted node.
    """
    go(as_json, lambda screen: upkeep.check(screen, targets or (), ignore or ()))


@app.command()
def migrate(
    target: Annotated[
        str | None, typer.Argument(help="The new graph, as for `run`.", show_default=False)
    ] = None,
    migration: Annotated[
        str | None,
        typer.Option(
            "--with", metavar="FILE.py:attr", help="A perdure.Migration, or a function of the state."
        ),
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="A node that was renamed.")
    ] = None,
    answers: Annotated[
        str | None,
        typer.Option(metavar="keep|ask-again", help="What to do with an answer whose question has changed."),
    ] = None,
    ids: Annotated[list[str] | None, typer.Option("--id", metavar="ID", help="Only this thread.")] = None,
    dry_run: DryRun = False,
    by: By = None,
    ignore: Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Bring threads to a new version of their graph."""
    wanted = upkeep.Wanted(migration, rename or (), answers)
    go(
        as_json,
        lambda screen: upkeep.migrate(
            screen, target, ignore or (), wanted, ids or (), dry_run, by or login_name()
        ),
    )


@app.command()
def retention(
    period: Annotated[
        str | None,
        typer.Argument(help="Such as 7d, or `off`. Without it, the setting is shown.", show_default=False),
    ] = None,
    keys: Annotated[
        str | None, typer.Option(metavar="TIME", help="For business keys. Default: 365d.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set how long finished threads are kept."""
    go(as_json, lambda screen: upkeep.retention(screen, period, keys))


@app.command()
def prune(
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Default: the retention that is set.")
    ] = None,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Keep the threads, and drop only their old checkpoints.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove old finished threads now."""
    go(as_json, lambda screen: upkeep.prune(screen, older_than, checkpoints, dry_run))


@app.command()
def delete(id: ThreadId, as_json: AsJson = False) -> None:
    """Remove one thread that has ended."""
    go(as_json, lambda screen: upkeep.delete(screen, id))


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check Temporal, the database, its migrations and the workers.

    It changes nothing, and exits 1 if a check fails.
    """
    go(as_json, diagnosis.doctor)
