"""Sharing out a step's tasks among activities."""

from perdure.core.messages import Kind, Outcome, Work
from perdure.core.text import brief
from perdure.engine.pregel.loop import Loop

MAX_WIDTH = 32
"""Past this many tasks in one step they share activities, because each activity loads the whole step."""


def plan(loop: Loop, *, together: bool) -> Outcome:
    """The work that is left in this step. Activities are named for their node."""
    due, limit = loop.due, loop.max_concurrency
    # Shared activities could not hold a limit between them, so a wide step with one stays whole.
    shares = 1 if together or (limit and len(due) > MAX_WIDTH) else min(len(due), MAX_WIDTH)
    work = [
        Work(
            node=brief("+".join(dict.fromkeys(map(loop.name_of, tasks))), 60),
            checkpoint=loop.checkpoint,
            task=tasks[0].id if len(tasks) == 1 else None,
            share=share,
            of=shares,
            whole=shares == 1,
        )
        for share in range(shares)
        if not all(map(loop.is_finished, tasks := due[share::shares]))
    ]
    return Outcome(kind=Kind.NEXT, next=tuple(work), concurrency=limit)
