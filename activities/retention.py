"""The activity of the retention Schedule."""

from temporalio import activity

from perdure.control import retention
from perdure.control.backend import Backend
from perdure.core.messages import PRUNE


class Pruning:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @activity.defn(name=PRUNE)
    async def prune(self) -> dict[str, int]:
        if await retention.policy_of(self._backend) is None:
            return {"threads": 0, "keys": 0}
        pruned = await retention.prune(self._backend, heartbeat=activity.heartbeat)
        return {"threads": len(pruned.threads), "keys": pruned.keys}
