"""What each thread, and each agent in it, has used and may use."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from perdure.core.types.limits import KINDS, Budget
from perdure.storage.database import Row, Session

WHOLE = ""
"""In place of an agent's name."""

_ALL = "SELECT * FROM perdure_budgets WHERE thread_id = ? ORDER BY agent"
_ADD = "(thread_id, agent) DO UPDATE SET " + ", ".join(
    f"{kind} = perdure_budgets.{kind} + excluded.{kind}" for kind in KINDS
)


@dataclass(frozen=True)
class Account:
    spent: dict[str, float]
    limits: dict[str, float]
    revision: int

    def is_spent(self, kind: str) -> bool:
        return kind in self.limits and self.spent[kind] >= self.limits[kind]


def accounts(session: Session, thread_id: str) -> dict[str, Account]:
    return _accounts(session.rows(_ALL, [thread_id]))


def ask_for(session: Session, thread_id: str, then: Callable[[dict[str, Account]], object]) -> None:
    """As `accounts`, without waiting."""
    session.send(_ALL, [thread_id], lambda rows: then(_accounts(rows)))


def _accounts(rows: list[Row]) -> dict[str, Account]:
    return {
        row["agent"]: Account(
            {kind: row[kind] for kind in KINDS}, json.loads(row["limits_json"]), row["revision"]
        )
        for row in rows
    }


def charge(session: Session, thread_id: str, agent: str, amounts: Mapping[str, float]) -> None:
    """If a commit's reply is lost this counts twice, which errs on the safe side."""
    every = {kind: float(amounts.get(kind, 0)) for kind in KINDS}
    session.put("perdure_budgets", _ADD, thread_id=thread_id, agent=agent, **every)


def set_limits(session: Session, thread_id: str, agent: str, budget: Budget, *, replace: bool = True) -> None:
    """Kinds that `budget` leaves out stay as they are. Without `replace`, so do all that are set."""
    account = accounts(session, thread_id).get(agent)
    before = account.limits if account else {}
    limits = before | budget._limits() if replace else budget._limits() | before
    session.put(
        "perdure_budgets",
        "(thread_id, agent) DO UPDATE SET limits_json = excluded.limits_json, revision = excluded.revision",
        thread_id=thread_id,
        agent=agent,
        limits_json=json.dumps(limits),
        revision=(account.revision if account else 0) + (limits != before),
    )
