"""Temporal, a worker and a client in one process."""

import dataclasses
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from perdure._approval import Authorizer
from perdure._backend import Backend
from perdure._errors import Refused
from perdure._settings import Settings, load_settings
from perdure._temporal.connection import Target, configured_target
from perdure.client import Client
from perdure.graphs.protections import read_protections
from perdure.graphs.served import ServedGraph
from perdure.graphs.targets import find_config
from perdure.worker import serve


@asynccontextmanager
async def embedded(
    graphs: Mapping[str, Any],
    *,
    home: str | os.PathLike[str] | None = None,
    authorizer: Authorizer | None = None,
) -> AsyncIterator[Client]:
    """Serve `graphs`, by name, for the length of the block. Threads outlive it, in `home`.

    The settings are those of `perdure run`: the embedded server and SQLite, unless the environment
    selects a cluster or PostgreSQL. Nodes run on the caller's event loop. `authorizer` takes the place of
    the one in perdure.toml.
    """
    async with serving(graphs, load_settings(home=home), configured_target(), authorizer) as client:
        yield client


@asynccontextmanager
async def serving(
    graphs: Mapping[str, Any],
    settings: Settings,
    target: Target | None,
    authorizer: Authorizer | None,
    **options: Any,
) -> AsyncIterator[Client]:
    if not isinstance(graphs, Mapping):
        raise Refused('Give the graphs by name, as in {"ticket": graph}.')
    served = []
    for name, graph in graphs.items():
        protections = read_protections(find_config(settings.config), name)
        protections = dataclasses.replace(protections, authorizer=authorizer or protections.authorizer)
        served.append(ServedGraph(name, graph, protections=protections))
    backend = await Backend.open(settings, target)
    async with Client(backend) as client, serve(backend, served, **options):
        yield client
