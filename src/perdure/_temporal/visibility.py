"""Whether the namespace has Perdure's search attributes."""

import asyncio
from datetime import timedelta

from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure._messages import GRAPH_ATTRIBUTE, STATE_ATTRIBUTE

ATTRIBUTES = (STATE_ATTRIBUTE, GRAPH_ATTRIBUTE)
LOOK_SECONDS = 30


async def has_attributes(client: Client) -> bool | None:
    """None if the server did not say. It tries a search, as listing attributes needs more rights."""
    query = " AND ".join(f"{name} = '-'" for name in ATTRIBUTES)
    request = ListWorkflowExecutionsRequest(namespace=client.namespace, page_size=1, query=query)
    try:
        await client.workflow_service.list_workflow_executions(request, timeout=timedelta(seconds=3))
    except RPCError as error:
        return False if error.status is RPCStatusCode.INVALID_ARGUMENT else None
    return True


class Visibility:
    """What a worker last found, so that registering them needs no restart."""

    is_on = False

    async def look(self, client: Client) -> None:
        if (found := await has_attributes(client)) is not None:
            self.is_on = found

    async def keep_looking(self, client: Client) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            await self.look(client)
