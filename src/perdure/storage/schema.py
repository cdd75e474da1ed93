"""Opening the database, and bringing its tables up to date."""

import time
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from perdure.core.codec.cipher import cipher_for, missing_key
from perdure.core.errors import PerdureError, Refused, Unavailable
from perdure.core.settings import Settings
from perdure.core.text import brief
from perdure.storage import backfills
from perdure.storage.database import Database, Session
from perdure.storage.tables import facts


def connect(settings: Settings) -> Database:
    """Connect to the configured database, without migrating it. Only its own driver is imported."""
    if settings.database_url:
        from perdure.storage.postgres import Postgres

        return Postgres(settings.database_url, settings.pool_size, settings.lease_seconds)
    from perdure.storage.sqlite import Sqlite

    settings.made_home()
    return Sqlite(sqlite_path(settings))


def sqlite_path(settings: Settings) -> Path:
    return settings.home / "perdure.sqlite"


def open_database(settings: Settings) -> Database:
    """Connect to the configured database, migrate it, and check the encryption key."""
    database = connect(settings)
    try:
        database.cipher = cipher_for(settings.encryption_key)
        database.read_sync(lambda session: _migrate(session, database.name))
        _match_keys(database)
    except Exception as error:
        database.close()
        if isinstance(error, PerdureError):
            raise
        raise Unavailable(
            f"Cannot set up the database {database.name}: {brief(str(error))}. "
            "Perdure needs the right to create and change its tables."
        ) from error
    return database


def set_up_langgraph(session: Session) -> None:
    """Create or update LangGraph's tables. Only workers need them."""
    with session.migration_lock():
        session.set_up_langgraph()


def _match_keys(database: Database) -> None:
    """Turn away a process that could not read what the others write, or would write in the clear."""
    in_use, held = database.read_sync(lambda session: facts.get(session, "key")), database.cipher.key_ids
    if in_use and in_use not in held:
        raise missing_key(in_use)
    if held and in_use != held[0]:
        database.write_sync(lambda session: facts.put(session, "key", held[0]))


def _migrate(session: Session, name: str) -> None:
    known = scripts()
    if version(session) == len(known):
        return
    with session.migration_lock():
        if (applied := version(session)) > len(known):
            raise too_new(name, applied)
        for number, script in enumerate(known[applied:], start=applied + 1):
            with session.transaction():
                session.execute(
                    "CREATE TABLE IF NOT EXISTS perdure_migrations "
                    "(version INTEGER PRIMARY KEY, applied_at DOUBLE PRECISION)"
                )
                session.script(script.read_text(encoding="utf-8"))
                if backfill := backfills.AFTER.get(number):
                    backfill(session)
                session.execute("INSERT INTO perdure_migrations VALUES (?, ?)", [number, time.time()])


def scripts() -> list[Traversable]:
    return sorted(files("perdure.storage").joinpath("migrations").iterdir(), key=lambda path: path.name)


def too_new(name: str, applied: int) -> Refused:
    return Refused(
        f"The database {name} was written by a newer Perdure (schema {applied}; this one knows "
        f"{len(scripts())}). Upgrade Perdure."
    )


def version(session: Session) -> int:
    if not session.has_table("perdure_migrations"):
        return 0
    return int(session.rows("SELECT max(version) AS version FROM perdure_migrations")[0]["version"] or 0)
