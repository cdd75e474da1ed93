"""The activities that keep the database in step with the workflow. None runs a node."""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from perdure import _messages as m
from perdure._errors import Refused
from perdure._settings import Settings
from perdure._status import ENDED, State
from perdure._text import brief
from perdure.activities.envelopes import read_signal, read_start
from perdure.approvals.authority import Authority
from perdure.storage import answers, questions, threads, untracked
from perdure.storage.answers import Verdict
from perdure.storage.database import Database, Session
from perdure.storage.threads import Stage

MAX_SHOWN_BYTES = 4096
"""A question or result over this size stays out of Temporal's history."""
MAX_SHOWN_QUESTIONS = 100


class Bookkeeping:
    def __init__(
        self, database: Database, settings: Settings, authority: Authority, latest: deque[str]
    ) -> None:
        self._database, self._settings, self._authority = database, settings, authority
        self.latest = latest
        """The threads that this worker last kept books for."""

    def all(self) -> list[Callable[..., Any]]:
        return [self.register, self.decide, self.park, self.finish]

    @activity.defn(name=m.REGISTER)
    async def register(self, request: m.Register) -> m.Registered:
        def change(session: Session) -> m.Registered:
            wanted = read_start(request.execution.thread, request.body, self._settings.signing_key)
            thread = threads.register(
                session, wanted, request.task_queue, request.execution.number, Stage.LAUNCHED
            )
            lease = self._settings.lease_seconds
            start = m.Start(
                graph=thread.graph, execution=thread.execution, lease_seconds=lease, show_result=True
            )
            ended = (
                _ending(session, thread.id, thread.state, thread.reason, True)
                if thread.state in ENDED
                else None
            )
            return m.Registered(start=start, ended=ended)

        try:
            return await self._database.write(change)
        except Refused as refusal:
            raise ApplicationError(brief(refusal.reason, 1000), type="Refused", non_retryable=True) from None

    @activity.defn(name=m.DECIDE)
    async def decide(self, request: m.Decide) -> m.Decided:
        thread_id, key = request.execution.thread, self._settings.signing_key
        self.latest.append(thread_id)
        try:
            sent = await self._database.write(
                lambda session: read_signal(session, thread_id, request.signal, key)
            )
            verdicts = [await self._judge(thread_id, answer_id) for answer_id in sent]
        except Refused as refusal:
            return m.Decided(refused=brief(refusal.reason, 1000))
        return m.Decided(
            answered=tuple(verdict.question_id for verdict in verdicts if verdict.settles),
            refused=next((verdict.reason for verdict in verdicts if verdict.reason), None),
        )

    async def _judge(self, thread_id: str, answer_id: str) -> Verdict:
        if verdict := await self._database.write(
            lambda session: answers.decide(session, thread_id, answer_id)
        ):
            return verdict
        asked = await self._database.read(
            lambda session: answers.for_authorizer(session, thread_id, answer_id)
        )
        objection = await asyncio.to_thread(self._authority.objection, asked)
        return await self._database.write(
            lambda session: answers.conclude(session, thread_id, answer_id, objection)
        )

    @activity.defn(name=m.PARK)
    async def park(self, request: m.Park) -> m.Parked:
        self.latest.append(request.execution.thread)
        return await self._database.write(lambda session: _park(session, request))

    @activity.defn(name=m.FINISH)
    async def finish(self, request: m.Finish) -> m.Ended:
        self.latest.append(request.execution.thread)

        def change(session: Session) -> m.Ended:
            threads.end(session, request.execution, request.state, request.reason)
            return _ending(
                session, request.execution.thread, request.state, request.reason, request.show_result
            )

        return await self._database.write(change)


def _park(session: Session, request: m.Park) -> m.Parked:
    """Mark the thread as waiting, unless an answer got in first."""
    thread = threads.live(session, request.execution, lock=True)
    if thread is None:
        return m.Parked(state=State.RUNNING, answered=request.awaiting)  # the next activity will say why
    awaited = set(request.awaiting)
    open_now = [question for question in questions.unanswered(session, thread.id) if question.id in awaited]
    shown = tuple(
        m.OpenQuestion(id=each.id, node=each.node, value=_if_small(each.value_json))
        for each in open_now[:MAX_SHOWN_QUESTIONS]
    )
    if answered := awaited.difference(question.id for question in open_now):
        return m.Parked(state=State.RUNNING, questions=shown, answered=tuple(sorted(answered)))
    if blocks := [question for question in open_now if question.is_block]:
        state, reason = State.BLOCKED, json.loads(blocks[0].value_json)["why"]
    elif asking := [question for question in open_now if not question.is_pause]:
        count = "an answer" if len(asking) == 1 else f"{len(asking)} answers"
        state, reason = (
            State.WAITING,
            f"Waiting for {count} at {', '.join(dict.fromkeys(q.node for q in asking))}.",
        )
    else:
        state, reason = State.PAUSED, f"At a breakpoint {', '.join(dict.fromkeys(q.node for q in open_now))}."
    questions.close_all_but(session, thread.id, awaited)
    untracked.drop(session, thread.id)
    threads.set_state(session, request.execution, state, reason)
    return m.Parked(state=state, reason=brief(reason), questions=shown)


def _ending(session: Session, thread_id: str, state: State, reason: str | None, show_result: bool) -> m.Ended:
    if state is State.COMPLETED and show_result:
        result = _if_small(json.dumps(threads.read_json(session, thread_id, "result")))
        return m.Ended(state=state, result=result or m.TOO_LARGE)
    return m.Ended(state=state, reason=reason)


def _if_small(text: str) -> str | None:
    return text if len(text) <= MAX_SHOWN_BYTES else None
