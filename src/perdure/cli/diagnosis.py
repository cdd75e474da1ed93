"""What `doctor` does."""

from rich.text import Text

from perdure.cli.output.screen import Screen
from perdure.cli.process import Exit
from perdure.control.doctor import examine
from perdure.core.settings import load_settings
from perdure.core.text import printable
from perdure.engine.loader.project import Project
from perdure.temporal.connection import configured_target

_MARKS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "failed": ("✗", "red")}


async def doctor(screen: Screen) -> int:
    if project := Project.here():
        project.apply_env()
    checks = await examine(load_settings(), configured_target())
    is_sound = all(each.result != "failed" for each in checks)
    if screen.as_json:
        screen.json({"ok": is_sound, "checks": checks})
    else:
        for each in checks:
            screen.print(
                Text.assemble(_MARKS[each.result], (f" {each.name:<11}", "bold"), printable(each.detail))
            )
    return Exit.DONE if is_sound else Exit.FAILED
