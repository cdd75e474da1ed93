"""The gateway: AG-UI, the REST API and the console. These two names are public, and its modules are not."""

from perdure.gateway.app import create_app
from perdure.gateway.auth.callers import Caller

__all__ = ["Caller", "create_app"]
