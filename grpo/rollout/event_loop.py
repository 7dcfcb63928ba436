"""The one event loop for async rewards, tools and agents, since the clients that they keep are bound to a loop."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any

from grpo.runtime.hardware import local_device, use_device

Started = Future[tuple[Any, BaseException | None]]

MAX_THREADS = 4096  # for `asyncio.to_thread`. Every running agent may be waiting for the model in one

_starting = threading.Lock()  # otherwise two threads could each make a loop


def start(coroutine: Coroutine[Any, Any, Any]) -> Started:
    with _starting:
        return asyncio.run_coroutine_threadsafe(_outcome(coroutine), _event_loop())


def finish(started: Started) -> Any:
    """Wait for a coroutine, and return its result or raise its exception. An interrupted wait cancels it."""
    try:
        value, error = started.result()
    finally:
        started.cancel()
    if error:
        raise error
    return value


def result_of(call: Callable[[], Any]) -> Any:
    """Call the function, and await its result if it is a coroutine."""
    result = call()
    return finish(start(result)) if inspect.iscoroutine(result) else result


def is_blocked(seconds: float) -> bool:
    """Return whether the loop runs nothing else for this long, as when a coroutine makes a blocking call."""
    started = start(asyncio.sleep(0))
    return not wait([started], seconds).done


async def _outcome(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """Await the coroutine, and return (result, error). An uncaught SystemExit would end the loop and hang callers."""
    try:
        return await coroutine, None
    except BaseException as error:
        return None, error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    device = local_device()  # each thread has its own current GPU, which is GPU 0 unless it is set
    loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS, initializer=use_device, initargs=(device,)))

    def run() -> None:
        use_device(device)
        while True:
            # A task that a reward has started may raise these. Whatever awaits that task gets them too.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
