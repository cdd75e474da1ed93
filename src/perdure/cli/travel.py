"""What `history`, `replay`, `export` and `fork` do."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from perdure.cli import flows
from perdure.cli.output import lanes
from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit
from perdure.control import runs
from perdure.core.errors import Refused
from perdure.core.text import brief
from perdure.core.types.replay import Replay
from perdure.engine.loader.project import Project
from perdure.engine.loader.targets import Target, resolve
from perdure.replay import page, wording
from perdure.replay.api import replay_record
from perdure.replay.record import read_file
from perdure.storage.tables import threads


async def history(screen: Screen, thread_id: str, at: str | None) -> int:
    async with await flows.connect() as client:
        thread = client.thread(thread_id)
        found = await (thread.history() if at is None else thread.values(_checkpoint(at)))
    if screen.as_json:
        screen.json(found)
    elif isinstance(found, dict):
        screen.value(found)
    else:
        lanes.history(screen, found)
    return Exit.DONE


async def export(screen: Screen, thread_id: str, output: Path | None) -> int:
    path = output or Path(re.sub(r"[^\w.-]|^[.-]", "_", thread_id) + ".perdure.gz")
    async with await flows.connect() as client:
        await client.thread(thread_id).export(path)
    if screen.as_json:
        screen.json({"id": thread_id, "file": str(path)})
    else:
        screen.say(
            f"Wrote {path} ({wording.size(path.stat().st_size)}). It holds the thread's data, unencrypted."
        )
        screen.hint("Replay it with", f"perdure replay {shlex.quote(str(path))} --graph FILE.py:graph")
    return Exit.DONE


async def replay(
    screen: Screen, source: str, spec: str | None, ignore: Sequence[str], execute: bool, html: str | None
) -> int:
    if execute:
        from perdure.replay.comparing import EXECUTE_WARNING

        screen.note(EXECUTE_WARNING, "yellow")
    if await _is_a_file(source):
        record = read_file(Path(source))
        report = await replay_record(
            record, _served(_target(record.graph, spec, None, ignore), execute), execute
        )
    else:
        async with await flows.connect() as client:
            known = await (thread := client.thread(source))._record()
            await client._backend.warm_up()
            report = await thread.replay(
                _served(_target(known.run.graph, spec, known.code.source, ignore), execute), execute=execute
            )
    _show(screen, report, html)
    return Exit.DONE if report.agree else Exit.FAILED


async def fork(
    screen: Screen, source_id: str, checkpoint: str, options: dict[str, Any], dry_run: bool, wait: bool
) -> int:
    async with await flows.connect() as client:
        source = client.thread(source_id)
        if dry_run:
            ahead = await runs.effects_ahead(client._backend, source_id, _checkpoint(checkpoint))
            lanes.effects_ahead(screen, ahead)
            return Exit.DONE
        fork = await source.fork(_checkpoint(checkpoint), **options)
        return await flows.carry_on(client, fork, screen, wait)


async def _is_a_file(source: str) -> bool:
    """A thread may have the name of some other file that happens to be here."""
    if source.endswith(".gz") or not os.path.isfile(source):
        return source.endswith(".gz")
    with suppress(OSError), open(source, "rb") as file:
        if file.read(11).startswith((b"\x1f\x8b", b'{"format": ')):
            return True
    async with await flows.connect() as client:
        return await client._database.read(lambda session: threads.find(session, brief(source))) is None


def _checkpoint(given: str) -> str | None:
    return None if given == "latest" else given


def _target(name: str, spec: str | None, remembered: str | None, ignore: Sequence[str]) -> Target:
    if spec is None and remembered:
        file = Target.model_validate_json(remembered).file
        if file is None or file.is_file():  # the thread may have run on another machine
            return flows.recalled(remembered).model_copy(update={"name": name})
    if spec is None and not ((project := Project.here()) and name in project.graphs()):
        raise Refused(f"Say where the graph {name!r} is, with --graph FILE.py:attr.")
    return flows.only(resolve([spec or name], ignore)).model_copy(update={"name": name})


def _served(target: Target, execute: bool) -> Any:
    return target.served(target.load(), None, lend=execute)


def _show(screen: Screen, report: Replay, html: str | None) -> None:
    if html == "-":
        screen.raw(page.render(report))
        return
    if html is not None:
        try:
            Path(html).write_text(page.render(report), encoding="utf-8")
        except OSError as error:
            raise Refused(f"Cannot write {html}: {error.strerror}.") from None
    if screen.as_json:
        screen.json(report)
    elif html is None:
        lanes.replay(screen, report)
    else:
        screen.say(f"{wording.verdict(report)} The report is in {html}.")
