"""The thread's timers and its notices, which go on beside whatever the graph is doing.

What is due, and what the notices say, is in the database. The workflow knows only when to act.
"""

import asyncio
from collections.abc import Callable
from datetime import timedelta

from temporalio import workflow

from perdure.core.messages import NOTIFY, Agenda, Execution
from perdure.workflows.calls import UNTIL_IT_WORKS, within

LONGEST_BACKOFF = 600


class Timers:
    def __init__(self, execution: Execution, carried: Agenda, fire: Callable[[float], None]) -> None:
        self._execution, self._fire = execution, fire
        self._due_at = carried.alarm
        self._has_notices, self._is_delivering = carried.has_notices, False
        self._tasks = [asyncio.create_task(self._keep_time()), asyncio.create_task(self._deliver_notices())]

    @property
    def agenda(self) -> Agenda:
        return Agenda(alarm=self._due_at, has_notices=self._has_notices or self._is_delivering)

    def note(self, agenda: Agenda) -> None:
        """Take an activity's agenda. The earlier time wins: if it has since been dropped, nothing is due."""
        self._due_at = min((each for each in (self._due_at, agenda.alarm) if each is not None), default=None)
        self._has_notices |= agenda.has_notices

    def wind_up(self) -> None:
        """Give notices that are waiting for another try their last one now, as the thread has ended."""
        self._has_notices |= self._is_delivering

    async def _keep_time(self) -> None:
        while True:
            due_at = self._due_at
            delay = None if due_at is None else max(due_at - workflow.time(), 0.001)
            if not await within(delay, "alarm", lambda: self._due_at != due_at):  # noqa: B023
                self._due_at = None
                self._fire(max(workflow.time(), due_at or 0))

    async def _deliver_notices(self) -> None:
        failures = 0
        while True:
            await within(
                min(2**failures, LONGEST_BACKOFF) if failures else None, "notice", lambda: self._has_notices
            )
            self._has_notices, self._is_delivering = False, True
            left: Agenda = await workflow.execute_activity(
                NOTIFY,
                self._execution,
                result_type=Agenda,
                start_to_close_timeout=timedelta(hours=12),
                heartbeat_timeout=timedelta(seconds=45),
                retry_policy=UNTIL_IT_WORKS,
            )
            self._is_delivering = left.has_notices
            failures = failures + 1 if left.has_notices else 0
