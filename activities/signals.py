"""The activity that gives each signal, and each timer that fires, its verdict."""

import asyncio
from collections import deque

from temporalio import activity

from perdure.activities import payloads
from perdure.activities.tasks import clock_lead
from perdure.core import messages as m
from perdure.core.errors import Refused
from perdure.core.text import brief
from perdure.core.types.status import ENDED, State
from perdure.storage.database import Database, Session
from perdure.storage.tables import interrupts, notices, threads
from perdure.storage.tables import timers as timer_table
from perdure.storage.tables.answers import Verdict
from perdure.threads import answers, requests, runs, timers
from perdure.threads.authorizer import AuthorizerCaller

_WAKING = ("pause", "resume", "update", "wake")


class Deciding:
    def __init__(
        self,
        database: Database,
        signing_key: str | None,
        authorizer: AuthorizerCaller,
        notify: bool,
        latest: deque[str],
    ) -> None:
        self._database, self._key, self._authorizer = database, signing_key, authorizer
        self._notify, self._latest = notify, latest

    @activity.defn(name=m.DECIDE)
    async def decide(self, request: m.Decide) -> m.Decided:
        thread_id, lead = request.execution.thread, clock_lead()
        self._latest.append(thread_id)
        try:
            read = await self._database.write(self._read, request, lead)
            if isinstance(read, m.Decided):
                return read
            verdicts = [await self._decide_answer(thread_id, answer_id) for answer_id in read]
        except Refused as refusal:
            return m.Decided(refused=brief(refusal.reason, 1000))
        return m.Decided(
            answered=tuple(verdict.interrupt_id for verdict in verdicts if verdict.has_won),
            refused=next((verdict.reason for verdict in verdicts if verdict.reason), None),
        )

    def _read(self, session: Session, request: m.Decide, lead: float) -> m.Decided | list[str]:
        """Decide a timer or a request. Answers may need the authorizer: store them and return their ids."""
        signal, thread = request.signal, threads.get(session, request.execution.thread, lock=True)
        is_ours = thread.execution in (request.execution, runs.following(session, request.execution))
        refused, wake = None, False
        if signal.name == m.TIMER_FIRED:
            if is_ours and thread.state not in ENDED:
                timers.fire_due(session, thread, signal.now, self._notify)
                wake = thread.lifecycle.blocker is not None
        elif signal.name == m.CANCELLED:
            if is_ours:
                requests.take_cancellation(session, thread.id, signal.id)
        elif payloads.is_request(session, thread, signal):
            decided = requests.decide(
                session, thread.id, payloads.store_request(session, thread.id, signal, self._key)
            )
            refused, wake = decided.refusal, decided.kind in _WAKING and not decided.refusal
            timer_table.move_to_temporals_clock(session, thread.id, lead)
        else:
            return payloads.store_answers(session, thread.id, signal, self._key)
        thread = threads.get(session, thread.id)
        return m.Decided(
            answered=interrupts.answered_and_unused(session, thread.id),
            refused=refused,
            stop=thread.lifecycle.stopping is not None and thread.state is State.RUNNING,
            wake=wake,
            agenda=m.Agenda() if thread.state in ENDED else notices.agenda(session, thread.id),
            next=runs.following(session, request.execution),
        )

    async def _decide_answer(self, thread_id: str, answer_id: str) -> Verdict:
        if verdict := await self._database.write(answers.decide, thread_id, answer_id):
            return verdict
        asked = await self._database.read(answers.authorization_for, thread_id, answer_id)
        objection = await asyncio.to_thread(self._authorizer.objection, asked)
        return await self._database.write(answers.decide_authorized, thread_id, answer_id, objection)
