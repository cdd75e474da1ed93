"""PostgreSQL, for many machines, on a pool of connections."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row
from psycopg_pool import ConnectionPool

from perdure.core.errors import Refused, Unavailable
from perdure.core.text import brief
from perdure.storage.database import Database, Lazy, News, Row, Session
from perdure.storage.pipeline import Pipeline, Statement

if TYPE_CHECKING:
    from langgraph.checkpoint.base import BaseCheckpointSaver
    from langgraph.checkpoint.serde.base import SerializerProtocol
    from langgraph.store.base import BaseStore

_TRY_MIGRATION_LOCK = f"SELECT 1 WHERE pg_try_advisory_xact_lock({int.from_bytes(b'perdure')})"
_TRUSTED_SECONDS = 1
"""A connection that has been idle for longer is checked before it is lent."""
_APPLICATION = "perdure"
_STATUSES, _EVENTS = "perdure_statuses", "perdure_events"

# A worker frozen inside a transaction keeps its locks. Whoever waits for a lock ends such sessions, and
# tries again. The server's own idle timeout would miss one that froze half-way through a statement.
_END_STALLED = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = %s AND datname = current_database() AND usename = current_user
  AND backend_xid IS NOT NULL AND wait_event_type = 'Client'
  AND state_change < clock_timestamp() - make_interval(secs => %s)
"""


class _Connection(psycopg.Connection[DictRow]):
    statements: Pipeline
    used_at = 0.0


class Postgres(Database):
    def __init__(self, url: str, pool_size: int, lease_seconds: float) -> None:
        self._stall_seconds = lease_seconds / 2
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            # psycopg's own message can quote the password.
            raise Refused(
                "PERDURE_DATABASE_URL is not valid. Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME, "
                "with special characters percent-encoded."
            ) from None
        where = f"{given.get('host', 'localhost')}:{given.get('port', 5432)}"
        self.name = f"{given.get('dbname', '')!r} at {where}"
        options: dict[str, Any] = {
            "autocommit": True,
            "application_name": _APPLICATION,
            "row_factory": dict_row,
            "prepare_threshold": None,  # `Pipeline` prepares its own
            "client_encoding": "UTF8",
            "connect_timeout": given.get("connect_timeout", 5),
        }
        try:
            # A pool would keep trying in the background, and hide the reason.
            psycopg.connect(url, **options).close()
        except psycopg.Error as error:
            cause = brief(str(error).partition("\n")[0])
            raise Unavailable(
                f"Cannot reach the database {self.name}: {cause}. Start it, or correct PERDURE_DATABASE_URL."
            ) from error
        super().__init__(threads=pool_size)
        self._connect: Callable[[], _Connection] = lambda: _Connection.connect(url, **options)
        self._pool: ConnectionPool[_Connection] = ConnectionPool(
            url,
            connection_class=_Connection,
            kwargs=options,
            configure=_configure,
            min_size=1,
            max_size=pool_size,
            check=self._check,
            timeout=5,
            reconnect_timeout=5,
            open=True,
        )

    def close(self) -> None:
        super().close()
        self._pool.close()

    def listen(self, wants_events: Callable[[], bool]) -> Iterator[News | None]:
        try:
            with self._connect() as connection:
                is_direct, heard = _is_direct(connection), set[str]()  # a pooler passes no notification on
                while is_direct:
                    if channels := ({_STATUSES, _EVENTS} if wants_events() else {_STATUSES}) - heard:
                        connection.execute("; ".join(f"LISTEN {each}" for each in channels))
                        heard |= channels
                        yield None
                    news: News = {}
                    for notice in connection.notifies(timeout=0.1, stop_after=1):
                        news[notice.payload] = notice.channel == _STATUSES or news.get(notice.payload, False)
                    yield news
        except psycopg.Error as error:
            raise Unavailable(str(error)) from error
        while True:
            yield None
            time.sleep(0.03)

    def _check(self, connection: _Connection) -> None:
        try:
            if time.monotonic() > connection.used_at + _TRUSTED_SECONDS:
                connection.statements.run(Statement("SELECT 1"))
        except psycopg.OperationalError:
            # The rest are likely dead too, and the pool would wait longer after each one it tried.
            self._pool.drain()
            raise

    @contextmanager
    def _session(self) -> Iterator[Session]:
        with self._pool.connection() as connection:
            try:
                yield _Session(connection, self._connect)
                connection.statements.flush()
            except psycopg.errors.LockNotAvailable:
                connection.execute(_END_STALLED, [_APPLICATION, self._stall_seconds])
                raise
            except psycopg.Error as error:
                if connection.closed or _is_outdated(error):
                    self._pool.drain()
                raise
            finally:
                connection.statements.unsent.clear()
                connection.used_at = time.monotonic()

    def _is_outage(self, error: Exception) -> bool:
        # Class 54 is "program limit exceeded", which no wait will cure.
        is_away = isinstance(error, psycopg.OperationalError) and not (error.sqlstate or "").startswith("54")
        return is_away or _is_outdated(error)


def _is_outdated(error: Exception) -> bool:
    """Whether a migration has changed the columns that a prepared statement returns."""
    return isinstance(error, psycopg.Error) and error.diag.source_function == "RevalidateCachedQuery"


def _configure(connection: _Connection) -> None:
    """Give a new connection its pipeline. Prepared statements do not survive a transaction pooler."""
    connection.statements = Pipeline(connection, prepares=_is_direct(connection))


def _is_direct(connection: _Connection) -> bool:
    """Whether no pooler is in between. A pooler makes up the process id that it reports."""
    found = connection.execute("SELECT pg_backend_pid() AS pid").fetchall()
    return found == [{"pid": connection.info.backend_pid}]


class _Session(Session):
    lock_row, writes_table = " FOR NO KEY UPDATE", "checkpoint_writes"

    def __init__(self, connection: _Connection, connect: Callable[[], _Connection]) -> None:
        self._connection, self._connect, self._pipeline = connection, connect, connection.statements

    def _execute(self, sql: str, parameters: Sequence[Any]) -> int:
        return self._pipeline.run(Statement(sql, parameters)).changed

    def _send(self, sql: str, parameters: Sequence[Any]) -> Lazy[list[Row]]:
        self._pipeline.unsent.append(statement := Statement(sql, parameters))
        return lambda: self._pipeline.rows_of(statement)

    def require(self, sql: str, parameters: Sequence[Any], error: BaseException) -> None:
        self._pipeline.unsent.append(Statement(f"SELECT 1 / count(*) FROM ({sql}) found", parameters, error))

    def script(self, sql: str) -> None:
        self._pipeline.flush()
        self._connection.execute(sql)

    def describe(self) -> str:
        number = (self._connection.info.parameter_status("server_version") or "").partition(" (")[0]
        version = f"PostgreSQL {number}"
        return version if _is_direct(self._connection) else f"{version}, through a pooler"

    def has_table(self, name: str) -> bool:
        return self.row("SELECT 1 WHERE to_regclass(?) IS NOT NULL", [name]) is not None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.send("BEGIN")
        self.send("SET LOCAL lock_timeout = '500ms'")
        try:
            yield
            for thread_id, of_status in self.news.items():
                self.send("SELECT 1 FROM pg_notify(?, ?)", [_STATUSES if of_status else _EVENTS, thread_id])
            self.execute("COMMIT")
        except BaseException:
            self._pipeline.unsent.clear()
            with suppress(psycopg.OperationalError):
                self._connection.rollback()
            raise

    @contextmanager
    def migration_lock(self) -> Iterator[None]:
        """Hold an advisory lock in a transaction of its own, as a pooler would lose a session's lock.

        LangGraph builds indexes CONCURRENTLY, which waits for every running statement. One that was
        blocked on this lock would deadlock with it, so ask without blocking.
        """
        with self._connect() as holder:
            while True:
                with holder.transaction():
                    holder.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                    if holder.execute(_TRY_MIGRATION_LOCK).fetchall():
                        yield
                        return
                time.sleep(0.05)

    def saver(self, serde: "SerializerProtocol") -> "BaseCheckpointSaver[str]":
        from perdure.storage.langgraph.pipelined_saver import PipelinedSaver

        return PipelinedSaver(self._connection, self._pipeline, serde)

    def store(self) -> "BaseStore":
        from langgraph.store.postgres import PostgresStore

        self._pipeline.flush()
        return PostgresStore(self._connection)

    def set_up_langgraph(self) -> None:
        from langgraph.checkpoint.postgres import PostgresSaver
        from langgraph.store.postgres import PostgresStore

        PostgresSaver(self._connection).setup()
        PostgresStore(self._connection).setup()
