"""Approvals, the effect ledger and the audit."""

from collections.abc import Coroutine
from typing import Annotated, Any

import typer

from perdure.cli import flows
from perdure.cli.app import app, go
from perdure.cli.arguments import (
    AsJson,
    By,
    InterruptId,
    Roles,
    ThreadId,
    Value,
    Wait,
    read_json,
)
from perdure.cli.output.follow import login_name
from perdure.cli.output.screen import Screen
from perdure.core.errors import Refused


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

    go(as_json, command)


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
    go(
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
    go(as_json, lambda screen: flows.effects(screen, id))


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

    go(as_json, command)


@app.command()
def audit(id: ThreadId, as_json: AsJson = False) -> None:
    """List who decided what, and each refusal."""
    go(as_json, lambda screen: flows.audit(screen, id))


@app.command()
def sign(id: ThreadId, interrupt_id: InterruptId, value: Value, by: By = None, roles: Roles = None) -> None:
    """Print a signed answer, for `temporal workflow signal`."""
    signal = {"interrupt_id": interrupt_id, "by": by or login_name(), "roles": roles or []}
    go(True, lambda screen: flows.sign(screen, id, {**signal, "value": read_json("--value", value)}))
