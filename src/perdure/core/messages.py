"""What travels through Temporal: between clients, the workflow and its activities.

These are stored in the histories of open threads. Add fields with defaults; never rename or remove one.
"""

from datetime import timedelta
from enum import StrEnum

from pydantic import BaseModel, ConfigDict

from perdure.core.types.status import State

WORKFLOW = "PerdureThread"
ANSWER_SIGNAL = "answer"
RESUME_SIGNAL = "resume"
TIMER_FIRED = "perdure.ring"
CANCELLED = "perdure.cancelled"
"""These two are signals that the workflow gives itself: a timer has fired; Temporal has cancelled it."""

PRUNE_WORKFLOW = "PerdurePrune"
STATE_ATTRIBUTE, GRAPH_ATTRIBUTE = "PerdureState", "PerdureGraph"

REGISTER = "perdure.register"
PLAN = "perdure.plan"
DECIDE = "perdure.decide"
SUSPEND = "perdure.park"
FINISH = "perdure.finish"
REJOIN = "perdure.rejoin"
NOTIFY = "perdure.notify"
PRUNE = "perdure.prune"

TOO_LARGE = '"(too large to show here: see `perdure status`)"'


def graph_queue(task_queue: str, graph: str) -> str:
    """Each graph has its own queue, so that a worker is only handed graphs that it has loaded."""
    return f"{task_queue}/{graph}"


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Execution(Message):
    """One go at a thread, from a start, a retry or a new turn to its end, across continue-as-new."""

    thread: str
    number: int
    """Grows with each one. What a superseded execution writes to the thread is dropped."""


class Signal(Message):
    """A signal as it arrived. It is read in an activity, so no content can hurt the workflow."""

    id: str
    name: str
    body: str | None
    """The one JSON argument as text: "" if there was none, None if it was anything else."""
    pauses: tuple[str, ...] = ()
    """The breakpoints that were holding the thread when the signal arrived."""
    now: float = 0
    """RING: Temporal's time."""


class Agenda(Message):
    """What the database wants of the workflow, beside running the graph."""

    alarm: float | None = None
    """When to ring next, on Temporal's clock."""
    has_notices: bool = False


class OpenInterrupt(Message):
    id: str
    node: str
    value: str | None
    """As JSON text. None when it is too large for Temporal's history."""


class Start(Message):
    """The workflow's input once the thread is in the database."""

    graph: str
    execution: Execution
    lease_seconds: float
    show_result: bool = False
    """Put a small result in the workflow's own, for a caller who may have only Temporal's CLI."""
    sequence: int = 0
    """The latest `Advance.sequence`, carried across continue-as-new."""
    inbox: tuple[Signal, ...] = ()
    parked: "Suspended | None" = None
    agenda: Agenda = Agenda()
    signals: int = 0
    """How many have come from outside, in this run and those that it continues."""

    @property
    def task_timeout(self) -> timedelta:
        """A worker can also die holding a workflow task, and that should cost no more than a lease."""
        return timedelta(seconds=min(max(self.lease_seconds, 3), 10))


class Register(Message):
    id: str
    """The same if the workflow is reset."""
    execution: Execution
    task_queue: str
    body: str | None
    """As `Signal.body`."""


class Registered(Message):
    start: Start
    ended: "Ended | None" = None
    """Set if the same request has already run to its end."""


class Work(Message):
    """The part of a step that one activity does."""

    node: str
    checkpoint: str
    task: str | None = None
    """The one task to run. If None, every `of`-th task of the step, counting from `share`."""
    share: int = 0
    of: int = 1
    whole: bool = False
    """No other activity has a part in this step, so this one may close it and plan the next."""


class Advance(Message):
    execution: Execution
    sequence: int
    """Grows with each activity of the execution. It is the middle part of the lease's token."""
    work: Work | None = None
    """None: close the step if all its tasks have finished, and plan the next."""
    faults: int = 0
    """How often this work has already met a passing fault."""


class Kind(StrEnum):
    DONE = "done"
    """This part of a parallel step has finished."""
    NEXT = "next"
    STOPPED = "stopped"
    AGAIN = "again"
    FAILED = "failed"
    COMPLETED = "completed"
    HALTED = "halted"
    """The step is off. Once its other parts have stopped, plan again from the database."""
    CANCELLED = "cancelled"
    ADRIFT = "adrift"
    """The thread has moved on without this run, which is how a workflow that was reset finds it."""


class Outcome(Message):
    kind: Kind
    next: tuple[Work, ...] = ()
    concurrency: int | None = None
    awaiting: tuple[str, ...] = ()
    """STOPPED: an answer to any of these lets the work go on. With none, only a `wake` does."""
    delay: float = 0
    """AGAIN: the seconds to wait first."""
    is_fault: bool = True
    """AGAIN: False for an effect's wait, which has bounds of its own."""
    lease_seconds: float | None = None
    """The worker's own setting, which holds from here on."""
    moved: bool = False
    """The thread has left the checkpoint that the work was for."""
    reached: Work | None = None
    """If it has moved: the later work that a burst had taken up, and has not finished."""
    is_indexed: bool = False
    """Whether the namespace has Perdure's search attributes."""
    reason: str | None = None
    agenda: Agenda = Agenda()
    checkpoint: str | None = None
    """Where the visit left the graph. Only `perdure replay` reads it."""


class Decide(Message):
    execution: Execution
    signal: Signal


class Decided(Message):
    answered: tuple[str, ...] = ()
    refused: str | None = None
    """Why. A signal has no reply, so this is where a sender with only Temporal's CLI can read it."""
    stop: bool = False
    """The thread has been told to stop. Running activities see that for themselves."""
    wake: bool = False
    """Something has changed that a thread at rest should plan again for."""
    agenda: Agenda = Agenda()
    next: Execution | None = None
    """The thread had ended, and this signal began a turn, which is this workflow's to run."""


class Suspend(Message):
    execution: Execution
    awaiting: tuple[str, ...]


class Suspended(Message):
    state: State
    reason: str | None = None
    questions: tuple[OpenInterrupt, ...] = ()
    answered: tuple[str, ...] = ()
    """Awaited questions that turned out to be answered. If there are any, the thread runs on."""
    wake: bool = False


class Finish(Message):
    execution: Execution
    state: State
    reason: str | None = None
    show_result: bool = False


class Rejoin(Message):
    execution: Execution
    show_result: bool = False


class Ended(Message):
    state: State
    reason: str | None = None
    result: str | None = None
    """As JSON text, when it was asked for and is small."""
    next: Execution | None = None
    """The thread goes on, as with a queued turn, and this workflow is to run it."""
