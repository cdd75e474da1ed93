"""What the retention Schedule starts."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from perdure.core.messages import PRUNE, PRUNE_WORKFLOW


@workflow.defn(name=PRUNE_WORKFLOW)
class PerdurePrune:
    @workflow.run
    async def run(self) -> dict[str, int]:
        """Prune by the periods in the database, so that `perdure prune` shows what this will do."""
        removed: dict[str, int] = await workflow.execute_activity(
            PRUNE,
            start_to_close_timeout=timedelta(hours=12),
            heartbeat_timeout=timedelta(minutes=2),
            retry_policy=RetryPolicy(maximum_attempts=5),
        )
        return removed
