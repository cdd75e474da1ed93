"""What the workflow schedules. Each activity is idempotent, and calls the library for the work."""

from perdure.activities.bookkeeping import Bookkeeping
from perdure.activities.tasks import GraphTasks

__all__ = ["Bookkeeping", "GraphTasks"]
