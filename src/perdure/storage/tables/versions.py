"""`perdure_versions`: every graph version that has run a thread."""

from perdure.core.types.graph_version import GraphVersion
from perdure.storage.database import Session


def save(session: Session, graph: GraphVersion) -> None:
    session.put("perdure_versions", version=graph.version, outline_json=graph.model_dump_json())


def load(session: Session, version: str | None) -> GraphVersion | None:
    stored = session.value("SELECT outline_json FROM perdure_versions WHERE version = ?", [version or ""])
    return GraphVersion.model_validate_json(stored) if stored else None
