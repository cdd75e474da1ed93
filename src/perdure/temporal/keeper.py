"""Keeps the embedded server up for as long as any process uses it, and no longer.

Run as a script, with only the standard library: `keeper.py FOLDER SERVER_LOCK_FD COMMAND...`.
The kernel releases a killed user's lock, so the server stops then too.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

_QUICK_DEATHS = 3


def main(folder: Path, server_lock: int, command: list[str]) -> None:
    ready, announce = os.pipe()
    if os.fork():
        os.close(announce)
        os.read(ready, 1)
        return
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    (folder / "keeper.pid").write_text(str(os.getpid()))
    os.close(announce)
    threading.Thread(target=_stop_when_unused, args=[folder], daemon=True).start()
    deaths = 0
    while deaths < _QUICK_DEATHS:
        started = time.monotonic()
        server = subprocess.Popen(command, pass_fds=[server_lock])
        try:
            server.wait()
        finally:
            # Its database is synced at every commit, and a graceful stop takes seconds.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            server.kill()
            server.wait()
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        deaths = deaths + 1 if time.monotonic() - started < 5 else 0


def _stop_when_unused(folder: Path) -> None:
    # Held until this process ends, so a newcomer waits and then starts a server of its own.
    fcntl.flock(os.open(folder / "users.lock", os.O_RDWR), fcntl.LOCK_EX)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
