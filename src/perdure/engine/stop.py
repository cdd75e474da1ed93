"""The visits that run no node: bringing a thread to a stop, and compensating its effects."""

import asyncio
import time

from perdure.core.lifecycle import Stop, Trigger
from perdure.core.messages import Kind, Outcome, Work
from perdure.core.task_exits import AwaitAnswer, Backoff
from perdure.core.text import brief
from perdure.effects import settling
from perdure.effects.compensation import to_undo, undo
from perdure.engine.progress import Happened, Observer, Progress
from perdure.engine.results import Changes
from perdure.engine.runner import Ending
from perdure.storage.database import Session
from perdure.storage.tables import interrupts, ledger, results
from perdure.storage.tables.interrupts import NewInterrupt
from perdure.storage.tables.ledger import EffectRecord, Phase
from perdure.tasks.context import Attempt
from perdure.threads import transitions


async def wind_down(attempt: Attempt) -> Outcome | Ending:
    thread = attempt.thread
    if wait := await asyncio.to_thread(settling.settle, attempt):
        return Ending("stopping", wait=wait)
    left = await attempt.awrite(lambda session: settling.committed(session, thread.id))
    kind = Kind.FAILED if thread.lifecycle.stopping is Stop.FAIL else Kind.CANCELLED
    return Outcome(kind=kind, reason=brief(f"{thread.lifecycle.stop_reason} {left}", 1000))


async def compensate(
    attempt: Attempt, work: Work | None, changes: Changes, observe: Observer
) -> Outcome | Ending:
    """One effect for each activity, the latest first."""
    thread = attempt.thread
    able, _ = await attempt.awrite(lambda session: to_undo(session, attempt))
    if able and work and work.task == able[0].id:
        observe(Progress(thread.id, Happened.STARTED, work.node, able[0].id))
        began = time.monotonic()
        ending = await _undo(attempt, able[0], work.node, changes)
        what = Happened.CUT_SHORT if ending else Happened.FINISHED
        observe(Progress(thread.id, what, work.node, able[0].id, seconds=time.monotonic() - began))
        if ending:
            return ending
        await attempt.awrite(lambda session: _mark_undone(session, thread.id, able[0]))
    return await attempt.awrite(lambda session: _next(session, attempt))


async def _undo(attempt: Attempt, entry: EffectRecord, node: str, changes: Changes) -> Ending | None:
    try:
        await undo(attempt, entry)
    except Backoff as wait:
        return Ending(node, wait=wait)
    except AwaitAnswer as hold:
        asks = [
            NewInterrupt(hold.interrupt_id, node, hold.value, timers=attempt.timers.get(hold.interrupt_id))
        ]
        changes.ask("", entry.id, 0, asks, "")
        return Ending(node, asks)
    except Exception as error:
        changes.release(error)
        changes.add(results.drop, "error")
        return Ending(node, error=error)
    return None


def _mark_undone(session: Session, thread_id: str, entry: EffectRecord) -> None:
    ledger.mark_compensated(session, entry.id)
    interrupts.close_all_but(session, thread_id, ())


def _next(session: Session, attempt: Attempt) -> Outcome:
    thread, (able, unable) = attempt.thread, to_undo(session, attempt)
    if able:
        transitions.apply(session, thread.execution, Trigger.COMPENSATION_BEGUN)
        work = Work(node=brief(f"undo {able[0].name}", 60), checkpoint="", task=able[0].id, whole=True)
        return Outcome(kind=Kind.NEXT, next=(work,))
    undone = [each for each in ledger.sent_by(session, thread.id, Phase.DONE) if each.compensated_at]
    reason = f"Compensated: {settling.names(undone)}." if undone else "There was nothing to compensate."
    if unable:
        reason += f" Not undone, as no compensation is declared: {settling.names(unable)}."
    return Outcome(kind=Kind.COMPLETED, reason=brief(reason, 1000))
