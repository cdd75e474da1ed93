"""The activity of the retention Schedule."""

from temporalio import activity

from perdure.control.retention import Pruner
from perdure.core.messages import PRUNE
from perdure.core.settings import Settings
from perdure.storage.database import Database
from perdure.threads import retention


class Pruning:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings

    @activity.defn(name=PRUNE)
    async def prune(self) -> dict[str, int]:
        policy = await self._database.read(
            lambda session: retention.policy(session, self._settings.task_queue)
        )
        if policy is None:
            return {"threads": 0, "keys": 0}
        pruned = await Pruner(self._database, self._settings, activity.client(), activity.heartbeat).prune(
            policy
        )
        return {"threads": len(pruned.threads), "keys": pruned.keys}
