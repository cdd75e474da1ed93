"""Asking the user's authorizer. Only a plain True allows: an error or any other reply refuses."""

import asyncio
from dataclasses import dataclass

from perdure.core.callbacks import call_back
from perdure.core.text import brief
from perdure.core.types.approval import Authorization, Authorizer

AUTHORIZER_SECONDS = 4
"""Within the shortest timeout of the activity that judges an answer."""


@dataclass(frozen=True)
class AuthorizerCaller:
    authorizer: Authorizer | None
    loop: asyncio.AbstractEventLoop
    """Where an async authorizer runs: the loop of the user's nodes."""

    def objection(self, asked: Authorization) -> str | None:
        """Ask the authorizer, and return why it does not allow this, or None. Blocks."""
        if self.authorizer is None:
            return (
                "This approval needs the authorizer, and this worker has none. Give all workers the same one."
            )
        try:
            allowed = call_back(self.authorizer, asked, self.loop, AUTHORIZER_SECONDS)
        except Exception as error:
            return f"The authorizer could not say whether {asked.by} may decide: {brief(repr(error))}."
        refusal = f"The authorizer does not allow {asked.by} to decide on {asked.action}."
        return None if allowed is True else refusal
