"""Putting a thread's failure into words."""

import traceback

from perdure.core.errors import BadValue, Expired, Refused, Rejected
from perdure.engine.pregel.inputs import describe

_NOT_THE_USERS = ("perdure", "langgraph", "langchain_core", "asyncio", "concurrent", "contextlib")


def explain(node: str | None, error: Exception, attempts: int) -> tuple[str, str]:
    """The failure in one line, and in full."""
    if isinstance(error, BadValue | Expired | Refused | Rejected) and not error.__cause__:
        reason = f"At node {node!r}: {error}" if node else str(error)
        return reason, reason
    tries = f" on each of {attempts} attempts" if attempts > 1 else ""
    headline = f"Node {node!r} failed{tries}" if node else f"The graph failed{tries}"
    return f"{headline}: {describe(error)}", f"{headline}:\n{_traceback(error)}"


def _traceback(error: Exception) -> str:
    """Without the frames of Perdure and LangGraph that lead up to the user's own code."""
    frames = error.__traceback__
    while (
        frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS)
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
