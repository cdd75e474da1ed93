"""What the workflows schedule. Each activity is idempotent, and calls the library for the work."""

from perdure.activities.lifecycle import Bookkeeping
from perdure.activities.notices import Notifying
from perdure.activities.retention import Pruning
from perdure.activities.signals import Deciding
from perdure.activities.tasks import GraphTasks

__all__ = ["Bookkeeping", "Deciding", "GraphTasks", "Judging", "Notifying", "Pruning"]

Judging = Deciding  # its released name
