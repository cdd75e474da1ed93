"""What `doctor` does."""

from rich.text import Text

from perdure._doctor import examine
from perdure._settings import load_settings
from perdure._temporal.connection import configured_target
from perdure._text import printable
from perdure.cli.process import Exit
from perdure.cli.screen import Screen
from perdure.graphs.project import Project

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
