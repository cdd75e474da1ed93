"""Finding the graph, and the project, that a command is about."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.core.errors import Refused
from perdure.core.settings import load_settings
from perdure.engine.loader.project import Project
from perdure.engine.loader.targets import Target, find_config, resolve

if TYPE_CHECKING:
    from perdure.engine.loader.served import ServedGraph


def apply_project_env() -> None:
    """Take the env of a langgraph.json here. Every command does, so that all use the same database."""
    if project := Project.here():
        project.apply_env()


def one(spec: str | None, ignore: Sequence[str] | None) -> Target:
    """Resolve a TARGET that must name one graph. With none, the project here must have only one."""
    found = resolve([spec] if spec else [], ignore or ())
    if len(found) > 1:
        raise Refused(f"Name the graph to run: {', '.join(target.name for target in found)}.")
    return found[0]


def served(target: Target, graph: object, build: str | None, *, lend: bool = True) -> "ServedGraph":
    """Put a loaded graph under the rules of its perdure.toml. This imports LangGraph."""
    from perdure.engine.loader.served import from_target

    return from_target(target, graph, build, lend=lend)


def stored(source: str) -> Target:
    """Restore the target that a thread was run from, and apply its project's env."""
    target = Target.model_validate_json(source)
    if target.project:
        Project.read(target.project).apply_env()
    if target.config is None:  # one may have been written since
        first_run_in = [folder / "perdure.toml" for folder in target.import_paths[:1]]
        found = find_config(load_settings().config, *first_run_in, target.file)
        return target.model_copy(update={"config": found})
    return target
