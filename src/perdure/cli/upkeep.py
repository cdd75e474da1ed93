"""What the commands for deploys and retention do."""

import dataclasses
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from perdure.cli.flows import connect, only
from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit
from perdure.control.retention import policy_of
from perdure.core.durations import in_words
from perdure.core.errors import Refused
from perdure.core.text import counted
from perdure.core.types.migration import Finding, Migration
from perdure.engine.loader.targets import load_reference, resolve

_COLOURS = {"breaks": "red", "refused": "red", "skips": "yellow", "migrated": "green"}


@dataclass(frozen=True)
class Wanted:
    """A migration, as flags give it."""

    reference: str | None
    renames: Sequence[str]
    answers: str | None

    def load(self) -> Migration:
        if not (self.reference or self.renames or self.answers):
            raise Refused("Say what to do: --rename OLD=NEW, --with FILE.py:attr, or --answers.")
        if not all(old and new for old, _, new in (each.partition("=") for each in self.renames)):
            raise Refused("--rename takes OLD=NEW.")
        if self.answers not in (None, "keep", "ask-again"):
            raise Refused("--answers takes keep or ask-again.")
        found = load_reference(self.reference, Path.cwd()) if self.reference else None
        if not isinstance(found, Migration):
            if self.reference and not callable(found):
                raise Refused(f"{self.reference} is neither a perdure.Migration nor a function of the state.")
            # A transform must not run twice, whatever path it is named by. The rest can.
            name = (
                f"{found.__module__}.{getattr(found, '__name__', '')}"
                if found
                else f"flags-{uuid.uuid4().hex[:8]}"
            )
            found = Migration(name=name, transform=found)
        renames = {**found.rename_nodes, **dict(each.split("=", 1) for each in self.renames)}
        answers: Any = (self.answers or found.answers).replace("-", "_")
        return dataclasses.replace(found, rename_nodes=renames, answers=answers)


async def check(screen: Screen, specs: Sequence[str], ignore: Sequence[str]) -> int:
    graphs = [target.served(target.load(), None, lend=False) for target in resolve(specs, ignore)]
    async with await connect(apply_env=False) as client:
        found = [finding for graph in graphs for finding in await client.check(graph.name, graph)]
    _show(screen, found, "fits", "open thread")
    return Exit.DONE if all(each.verdict == "fits" for each in found) else Exit.FAILED


async def migrate(
    screen: Screen,
    spec: str | None,
    ignore: Sequence[str],
    wanted: Wanted,
    ids: Sequence[str],
    dry_run: bool,
    by: str | None,
) -> int:
    target = only(resolve([spec] if spec else [], ignore))
    graph, migration = target.served(target.load(), None, lend=False), wanted.load()
    async with await connect(apply_env=False) as client:
        found = await client.migrate(graph.name, graph, migration, ids=ids, dry_run=dry_run, by=by)
    _show(screen, found, "unchanged", "thread")
    if dry_run:
        screen.note("This was a dry run. Nothing has changed.")
    return Exit.FAILED if any(each.verdict == "refused" for each in found) else Exit.DONE


async def retention(screen: Screen, period: str | None, keys: str | None) -> int:
    if keys is not None and period in (None, "off"):
        raise Refused("--keys goes with a period for threads, as in `perdure retention 7d --keys 90d`.")
    async with await connect() as client:
        if period is not None:
            await client.set_retention(None if period == "off" else period, keys=keys)
        policy = await policy_of(client._backend)
    if screen.as_json:
        screen.json(policy or {"threads": None, "keys": None})
    elif policy:
        threads, keys = in_words(policy.threads), in_words(policy.keys)
        screen.say(f"Finished threads are kept for {threads}, and business keys for {keys}.")
    else:
        screen.say("Retention is off: finished threads are kept until you delete them.")
    return Exit.DONE


async def prune(screen: Screen, older_than: str | None, only_checkpoints: bool, dry_run: bool) -> int:
    async with await connect() as client:
        pruned = await client.prune(older_than, only_checkpoints=only_checkpoints, dry_run=dry_run)
    if screen.as_json:
        screen.json(pruned)
        return Exit.DONE
    for line in [*pruned.threads, *pruned.kept.values()]:
        screen.say(line)
    what = f"{counted(len(pruned.threads), 'thread')} and {counted(pruned.keys, 'business key')}"
    what = counted(pruned.checkpoints, "checkpoint") if only_checkpoints else what
    screen.say(f"Would remove {what}." if dry_run else f"Removed {what}.")
    return Exit.DONE


async def delete(screen: Screen, thread_id: str) -> int:
    async with await connect() as client:
        await client.thread(thread_id).delete()
    if screen.as_json:
        screen.json({"id": thread_id, "deleted": True})
    else:
        screen.say(f"Thread {thread_id} is deleted.")
    return Exit.DONE


def _show(screen: Screen, found: Sequence[Finding], dull: str, noun: str) -> None:
    if screen.as_json:
        screen.json(found)
        return
    if notable := [each for each in found if each.verdict != dull]:
        rows: list[list[str | Text]] = [
            [each.thread, Text(each.verdict, _COLOURS[each.verdict]), each.detail] for each in notable
        ]
        screen.table(["ID", "VERDICT", "DETAIL"], rows)
    counts = ", ".join(
        f"{count} {verdict}" for verdict, count in Counter(each.verdict for each in found).items()
    )
    screen.say(f"{counted(len(found), noun)}: {counts}." if found else f"There are no {noun}s.")
