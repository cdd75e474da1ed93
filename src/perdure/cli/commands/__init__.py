"""The commands and their flags. The work is in `flows`. Help lists them in the order of these imports."""

from perdure.cli.app import app

from perdure.cli.commands import running, serving, steering, deciding, replaying, upkeep  # isort: skip

__all__ = ["app", "deciding", "replaying", "running", "serving", "steering", "upkeep"]
