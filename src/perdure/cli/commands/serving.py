"""The commands that stay up: workers and the gateway."""

from enum import StrEnum
from typing import Annotated

import typer

from perdure.cli import serving
from perdure.cli.app import app, stay_up
from perdure.cli.arguments import Ignore, Targets

Host = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Where the gateway listens. 0.0.0.0 is everywhere.")
]


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


LogFormat = Annotated[
    Format, typer.Option(envvar="PERDURE_LOG_FORMAT", help="json: one object on each line of standard error.")
]


@app.command()
def worker(
    targets: Targets = None,
    deployment: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Use Temporal's worker versioning. It needs --build-id."),
    ] = None,
    build_id: Annotated[
        str | None, typer.Option(metavar="ID", help="This code's version, such as a commit.")
    ] = None,
    drain: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="How long tasks may run on after SIGTERM. Default: 5."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Serve Prometheus metrics there, with no sign-in."),
    ] = None,
    metrics_host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Default: 127.0.0.1.")] = None,
    log_format: LogFormat = Format.TEXT,
    ignore: Ignore = None,
) -> None:
    """Serve graphs until stopped."""
    given = {"deployment": deployment, "build_id": build_id, "drain_seconds": drain}
    given |= {"metrics_port": metrics_port, "metrics_host": metrics_host}
    stay_up(
        log_format is Format.JSON, lambda screen: serving.work(screen, targets or (), ignore or (), given)
    )


@app.command()
def serve(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help="Also be a worker for these graphs.", show_default=False),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any that is free.")
    ] = serving.PORT,
    host: Host = "127.0.0.1",
    log_format: LogFormat = Format.TEXT,
    ignore: Ignore = None,
) -> None:
    """Serve AG-UI, the REST API and the console.

    It needs PERDURE_TOKEN, or sign-in under [gateway] in perdure.toml.
    """
    stay_up(
        log_format is Format.JSON,
        lambda screen: serving.serve(screen, targets or (), ignore or (), host, port),
    )


@app.command()
def dev(
    targets: Targets = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help=f"The gateway's. Default: {serving.PORT}, if it is free."
        ),
    ] = None,
    host: Host = "127.0.0.1",
    temporal_port: Annotated[
        int, typer.Option(min=1, max=64535, metavar="N", help="If it is free. The UI's is 1000 higher.")
    ] = 7233,
    log_format: LogFormat = Format.TEXT,
    ignore: Ignore = None,
) -> None:
    """A worker, the console and Temporal, all on this machine."""
    stay_up(
        log_format is Format.JSON,
        lambda screen: serving.dev(screen, targets or (), ignore or (), host, port, temporal_port),
    )
