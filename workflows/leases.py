"""The leases that the workflow hands to its activities. The database enforces them."""

from temporalio import workflow

from perdure.core.messages import Advance, Start, Work


class Leases:
    def __init__(self, start: Start) -> None:
        self._execution = start.execution
        self.seconds = start.lease_seconds
        self.sequence = start.sequence

    def grant(self, work: Work | None, faults: int) -> Advance:
        # From the clock, so that tokens still grow in a run that takes over an open thread.
        self.sequence = max(self.sequence + 1, workflow.time_ns() // 1000)
        return Advance(execution=self._execution, sequence=self.sequence, work=work, faults=faults)
