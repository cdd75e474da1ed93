"""Leases with fencing: which attempt may write to a thread.

Temporal's heartbeat decides when a lease is over, by starting another attempt. The database only keeps
the highest token that it has seen. These hold:

- Tokens only grow: by execution, then activity, then attempt. A stale attempt that starts late is refused.
- Parallel activities hold different slots. `WHOLE` overlaps them all.
- A lease is good while its thread is open and no overlapping slot has a higher token.
- `claim` and `check` lock the thread's row until the transaction ends. So a write that passed the check
  is committed before any successor's claim, and the successor reads it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from perdure._halts import LeaseLost
from perdure._messages import Execution
from perdure.storage import threads
from perdure.storage.database import Session

WHOLE = -1


class Token(NamedTuple):
    execution: int
    activity: int
    attempt: int


@dataclass(frozen=True)
class Lease:
    thread_id: str
    slot: int
    token: Token

    def claim(self, session: Session) -> None:
        self.check(session)
        session.execute(
            "INSERT INTO perdure_leases VALUES (?, ?, ?, ?, ?) ON CONFLICT (thread_id, slot) DO UPDATE SET "
            "execution = excluded.execution, activity = excluded.activity, attempt = excluded.attempt",
            [self.thread_id, self.slot, *self.token],
        )

    def check(self, session: Session) -> None:
        if not self.is_good(session, lock=True):
            raise LeaseLost(f"A later attempt has taken over thread {self.thread_id!r}, or it has ended.")

    def is_good(self, session: Session, *, lock: bool = False) -> bool:
        execution = Execution(thread=self.thread_id, number=self.token.execution)
        return threads.live(session, execution, lock=lock) is not None and not session.row(
            "SELECT 1 FROM perdure_leases WHERE thread_id = ? AND (? OR slot IN (?, ?)) "
            "AND (execution, activity, attempt) > (?, ?, ?)",
            [self.thread_id, self.slot == WHOLE, self.slot, WHOLE, *self.token],
        )
