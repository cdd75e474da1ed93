"""What the workflows schedule. Each activity is idempotent, and calls the library for the work."""

from perdure.activities.bookkeeping import Bookkeeping
from perdure.activities.judging import Judging
from perdure.activities.notifying import Notifying
from perdure.activities.pruning import Pruning
from perdure.activities.tasks import GraphTasks

__all__ = ["Bookkeeping", "GraphTasks", "Judging", "Notifying", "Pruning"]
