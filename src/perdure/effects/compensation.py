"""Compensating one effect. The compensation is an effect too, with a key and a ledger entry of its own."""

import asyncio
import inspect
from typing import Any

from perdure.core.codec.decoding import decode
from perdure.core.codec.digest import digest
from perdure.core.task_exits import TaskExit
from perdure.effects import registry
from perdure.effects.decorator import effect
from perdure.storage.database import Session
from perdure.storage.tables import ledger
from perdure.storage.tables.ledger import EffectRecord, Phase
from perdure.tasks.context import Attempt, Here, Scope, being, drain


def to_undo(session: Session, attempt: Attempt) -> tuple[list[EffectRecord], list[EffectRecord]]:
    """The thread's standing effects, latest first: those that declare a compensation, and the rest."""
    done = ledger.sent_by(session, attempt.thread.id, Phase.DONE, compensations=False)
    standing = [entry for entry in done if entry.compensated_at is None]
    able = [bool((found := registry.find(attempt, entry)) and found.compensate) for entry in standing]
    return (
        [entry for entry, can in zip(standing, able, strict=True) if can],
        [entry for entry, can in zip(standing, able, strict=True) if not can],
    )


async def undo(attempt: Attempt, entry: EffectRecord) -> None:
    """Raises a `Halt` if it must wait or ask, and whatever else the compensation raises."""
    declared = registry.find(attempt, entry)
    assert declared is not None and declared.compensate is not None and entry.receipt is not None
    function = declared.compensate
    if not hasattr(function, "_perdure_effect"):
        function = effect(name=f"undo {entry.name}"[:200])(_as_function(function))
    given = await attempt.database.read(lambda session: ledger.typed_arguments(session, entry.id))
    arguments, receipt = _wanted_by(declared.compensate, given), decode(entry.receipt)
    scope = Scope(attempt, digest("undo", entry.id), f"undo {entry.name}", None, [], set())
    attempt.undoing = entry.id
    try:
        with being(Here(scope)):
            if inspect.iscoroutinefunction(function):
                await function(receipt, **arguments)
            else:
                await asyncio.to_thread(function, receipt, **arguments)
    except (Exception, TaskExit):
        if not scope.halted:
            raise
    await drain(scope.in_flight)
    if scope.halted:
        raise scope.halted


def _as_function(compensate: Any) -> Any:
    """A partial or a callable object will do too."""

    async def undo(receipt: Any, **arguments: Any) -> Any:
        if inspect.iscoroutinefunction(compensate):
            return await compensate(receipt, **arguments)
        result = await asyncio.to_thread(compensate, receipt, **arguments)
        return await result if inspect.isawaitable(result) else result

    return undo


def _wanted_by(function: Any, given: dict[str, Any]) -> dict[str, Any]:
    first, *rest = inspect.signature(function).parameters.values()
    takes_all = any(each.kind is each.VAR_KEYWORD for each in rest)
    names = (
        given.keys() - {first.name, "receipt"} if takes_all else given.keys() & {each.name for each in rest}
    )
    return {name: value for name, value in given.items() if name in names}
