"""LangGraph's SQLite saver and store, changed to leave transactions to Perdure's session."""

import sqlite3
from contextlib import closing

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.store.sqlite import SqliteStore


class SessionSaver(SqliteSaver):
    def cursor(self, transaction: bool = True) -> closing[sqlite3.Cursor]:  # type: ignore[override]
        return closing(self.conn.cursor())


class SessionStore(SqliteStore):
    def _cursor(self, transaction: bool = True) -> closing[sqlite3.Cursor]:  # type: ignore[override]
        return closing(self.conn.cursor())
