"""Stopping a thread, changing it, and giving it more to do."""

from typing import Annotated, Any

import typer

from perdure.cli import flows
from perdure.cli.app import app, go
from perdure.cli.arguments import AsJson, By, Input, Message, Reason, ThreadId, Wait, read_json
from perdure.cli.output.follow import login_name
from perdure.cli.output.screen import Screen
from perdure.client import Thread
from perdure.core.errors import Refused
from perdure.core.types.limits import Budget
from perdure.core.types.status import State


@app.command()
def send(
    id: ThreadId,
    input: Input = None,
    message: Message = None,
    request_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Sending the same one again adds no turn.")
    ] = None,
    if_busy: Annotated[str, typer.Option(metavar="POLICY", help="reject, enqueue or interrupt.")] = "reject",
    by: By = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Give a thread a new turn."""

    async def command(screen: Screen) -> int:
        if (input is None) == (message is None):
            raise Refused("Give the turn as either --input JSON or --message TEXT.")
        turn = read_json("--input", input, {"messages": [{"role": "user", "content": message}]})
        policy: Any = if_busy
        return await flows.act(
            screen,
            id,
            lambda thread: thread.send(turn, request_id=request_id, if_busy=policy, by=by or login_name()),
            wait,
        )

    go(as_json, command)


@app.command()
def pause(
    id: ThreadId, reason: Reason = None, by: By = None, wait: Wait = False, as_json: AsJson = False
) -> None:
    """Stop a thread where it is, until `resume`."""
    go(
        as_json,
        lambda screen: flows.stop(
            screen, id, lambda thread: thread.pause(by=by or login_name(), reason=reason), wait
        ),
    )


@app.command()
def update(
    id: ThreadId,
    values: Annotated[
        str | None, typer.Option(metavar="JSON", help="State fields, for their reducers.")
    ] = None,
    message: Message = None,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Edit the state of a thread at rest."""

    async def command(screen: Screen) -> int:
        given = read_json("--values", values)
        return await flows.act(
            screen,
            id,
            lambda thread: thread.update(given, message=message, by=by or login_name()),
            False,
            stays=True,
        )

    go(as_json, command)


@app.command()
def resume(
    id: ThreadId, message: Message = None, by: By = None, wait: Wait = False, as_json: AsJson = False
) -> None:
    """Go on after a pause or a breakpoint."""

    async def action(thread: Thread) -> None:
        if message is not None:
            if (state := (await thread.status()).state) is not State.PAUSED:
                raise Refused(f"Thread {id!r} is {state}, not paused.")
            await thread.update(message=message, by=by or login_name())
        await thread.resume(by=by or login_name())

    go(as_json, lambda screen: flows.act(screen, id, action, wait))


@app.command()
def cancel(
    id: ThreadId, reason: Reason = None, by: By = None, wait: Wait = False, as_json: AsJson = False
) -> None:
    """Stop a thread for good. It undoes nothing."""
    go(
        as_json,
        lambda screen: flows.stop(
            screen, id, lambda thread: thread.cancel(by=by or login_name(), reason=reason), wait
        ),
    )


@app.command()
def compensate(id: ThreadId, by: By = None, wait: Wait = False, as_json: AsJson = False) -> None:
    """Undo an ended thread's effects, latest first."""
    go(as_json, lambda screen: flows.compensate(screen, id, by or login_name(), wait))


@app.command()
def callback(
    id: ThreadId,
    name: Annotated[str, typer.Argument(help="As given to perdure.wait_for().", show_default=False)],
    value: Annotated[
        str | None, typer.Option(metavar="JSON", help="JSON, @FILE or -. Default: null.")
    ] = None,
    by: By = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Deliver an outside callback."""

    async def command(screen: Screen) -> int:
        given = read_json("--value", value)
        return await flows.act(
            screen, id, lambda thread: thread.callback(name, given, by=by or login_name()), wait
        )

    go(as_json, command)


@app.command()
def budget(
    id: ThreadId,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Runs of nodes.")] = None,
    seconds: Annotated[str | None, typer.Option(metavar="TIME", help="Time spent in nodes.")] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="In and out.")] = None,
    cost: Annotated[float | None, typer.Option(metavar="AMOUNT", help="At perdure.toml's prices.")] = None,
    effects: Annotated[int | None, typer.Option(metavar="N", help="Declared effects.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NODE", help="Set this agent's limits.")] = None,
    by: By = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Show what a thread has used, or set new totals."""

    async def command(screen: Screen) -> int:
        limits = Budget(steps=steps, seconds=seconds, tokens=tokens, cost=cost, effects=effects)
        if limits == Budget():
            return await flows.usage(screen, id, agent)
        return await flows.act(
            screen, id, lambda thread: thread.set_budget(limits, agent=agent, by=by or login_name()), wait
        )

    go(as_json, command)


@app.command()
def deadline(
    id: ThreadId,
    time: Annotated[
        str, typer.Argument(help="From now, as 2h or 3d; a date; or `none`.", show_default=False)
    ],
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Set or remove a thread's deadline."""
    when = None if time == "none" else time
    go(
        as_json,
        lambda screen: flows.tell(
            screen, id, lambda thread: thread.set_deadline(when, by=by or login_name())
        ),
    )
