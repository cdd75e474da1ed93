"""The thread's timers and its notices, which go on beside whatever the graph is doing.

What is due, and what there is to tell, is in the database. The workflow knows only when, and that there is.
"""

import asyncio
from collections.abc import Callable
from datetime import timedelta

from temporalio import workflow

from perdure.core.messages import NOTIFY, Agenda, Execution
from perdure.workflows.calls import UNTIL_IT_WORKS, within

LONGEST_BACKOFF = 600


class Timers:
    def __init__(self, execution: Execution, carried: Agenda, ring: Callable[[float], None]) -> None:
        self._execution, self._ring = execution, ring
        self._alarm = carried.alarm
        self._has_news, self._is_telling = carried.has_notices, False
        self._tasks = [asyncio.create_task(self._keep_time()), asyncio.create_task(self._tell())]

    @property
    def agenda(self) -> Agenda:
        return Agenda(alarm=self._alarm, has_notices=self._has_news or self._is_telling)

    def note(self, agenda: Agenda) -> None:
        """The earlier alarm wins. If it has since been dropped, it rings for nothing."""
        self._alarm = min((each for each in (self._alarm, agenda.alarm) if each is not None), default=None)
        self._has_news |= agenda.has_notices

    def wind_up(self) -> None:
        """The thread has ended, so notices that are waiting for another try get it now, or are dropped."""
        self._has_news |= self._is_telling

    async def _keep_time(self) -> None:
        while True:
            alarm = self._alarm
            delay = None if alarm is None else max(alarm - workflow.time(), 0.001)
            if not await within(delay, "alarm", lambda: self._alarm != alarm):  # noqa: B023
                self._alarm = None
                self._ring(max(workflow.time(), alarm or 0))

    async def _tell(self) -> None:
        failures = 0
        while True:
            await within(
                min(2**failures, LONGEST_BACKOFF) if failures else None, "notice", lambda: self._has_news
            )
            self._has_news, self._is_telling = False, True
            left: Agenda = await workflow.execute_activity(
                NOTIFY,
                self._execution,
                result_type=Agenda,
                start_to_close_timeout=timedelta(hours=12),
                heartbeat_timeout=timedelta(seconds=45),
                retry_policy=UNTIL_IT_WORKS,
            )
            self._is_telling = left.has_notices
            failures = failures + 1 if left.has_notices else 0
