"""What the workflows schedule. Each activity is idempotent, and calls the library for the work."""

from perdure.activities.lifecycle import Bookkeeping
from perdure.activities.notices import Notifying
from perdure.activities.retention import Pruning
from perdure.activities.signals import Judging
from perdure.activities.tasks import GraphTasks

__all__ = ["Bookkeeping", "GraphTasks", "Judging", "Notifying", "Pruning"]
