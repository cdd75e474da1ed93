"""The commands and their flags. The work is in `flows`. Help lists them in the order of these imports."""

from perdure.cli.commands import running, steering, deciding, upkeep  # isort: skip

__all__ = ["deciding", "running", "steering", "upkeep"]
