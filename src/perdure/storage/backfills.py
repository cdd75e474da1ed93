"""The parts of migrations that SQL cannot do, because they read encoded or encrypted columns."""

import json
from collections.abc import Callable

from perdure.core.messages import APPROVAL_PREFIX, is_interrupt
from perdure.core.types.status import ENDED
from perdure.storage.database import Session
from perdure.storage.tables import audiences, events, interrupts, labels


def _begin_logs(session: Session) -> None:
    """Each thread's log starts with its open questions and its status. Its next activity adds the state."""
    for each in session.rows("SELECT id FROM perdure_threads"):
        sql = "SELECT id, options, state, reason, turn FROM perdure_threads WHERE id = ?"
        row = session.rows(sql, [each["id"]])[0]
        labels.attach(session, row["id"], labels.metadata(row["options"]))
        asked = [q for q in interrupts.unanswered(session, row["id"]) if is_interrupt(q.id)]
        for question in asked:
            if question.id.startswith(APPROVAL_PREFIX):
                audience = audiences.of_policy(json.loads(question.value_json)["policy"])
                interrupts.change(session, row["id"], question.id, audience=audience)
            interrupts.emit(session, row["id"], question.id)
        status = {name: row[name] for name in ("state", "reason", "turn")}
        ids = [] if row["state"] in ENDED else [question.id for question in asked]
        events.add(session, row["id"], events.STATUS, **status, questions=ids)


AFTER: dict[int, Callable[[Session], None]] = {5: _begin_logs}
"""By the number of the migration whose transaction they run in."""
