"""Calling a user's function, sync or async, from blocking code."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any


def call_back(
    function: Callable[[Any], Any], argument: Any, loop: asyncio.AbstractEventLoop, seconds: float
) -> Any:
    """Call `function`, or raise `TimeoutError`. A coroutine runs on `loop`, unless the caller blocks it."""
    try:
        is_blocking_it = asyncio.get_running_loop() is loop
    except RuntimeError:
        is_blocking_it = False
    outcome: Future[Any] = Future()

    async def finish(pending: Awaitable[Any]) -> Any:
        return await asyncio.wait_for(pending, seconds)

    def run() -> None:
        try:
            value = function(argument)
            if inspect.isawaitable(value) and is_blocking_it:
                value = asyncio.run(finish(value))
            elif inspect.isawaitable(value):
                value = asyncio.run_coroutine_threadsafe(finish(value), loop).result()
            outcome.set_result(value)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.Context().run, args=[run], daemon=True).start()
    return outcome.result(seconds)
