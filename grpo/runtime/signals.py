"""Turn Ctrl-C, SIGTERM or the launcher's death, seen by any rank, into `Interrupted` on all of them."""

import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import torch.distributed as dist

from grpo.errors import Interrupted
from grpo.runtime.process import launcher_has_died
from grpo.runtime.world import World

POLL_SECONDS = 0.5
_run_numbers = count()


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


class StopSignal:
    """Records the first stop signal. Later ones are ignored, since on Ctrl-C DeepSpeed's launcher sends a second."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.received = 0
        self._interruptible = False
        self._key = f"grpo-stop-{next(_run_numbers)}"

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only the main thread can handle signals
            yield
            return
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        # A handler cannot run while the main thread waits in a collective. This socket tells the watcher at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        wakeup_before = signal.set_wakeup_fd(writer.fileno())
        watcher = threading.Thread(target=self._watch, args=(reader,), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup_before)
            writer.shutdown(socket.SHUT_WR)  # closing would not do: a forked child may hold it open
            watcher.join()
            reader.close()
            writer.close()
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self, *, raises_pending: bool = True) -> Iterator[None]:
        """Let a signal interrupt the block anywhere. The block must change no state, and run in `World.together`."""
        self._interruptible = True
        try:
            if self.received and raises_pending:
                raise Interrupted(self.received)
            yield
        finally:
            self._interruptible = False

    def check(self) -> None:
        """Raise on all ranks if any has been asked to stop."""
        number = max(self.world.gather(self.received))
        if number:
            raise Interrupted(number)

    def _handle(self, number: int, _frame: Any) -> None:
        is_first = not self.received
        self.received = self.received or number
        if self._interruptible and is_first:
            self._interruptible = False
            raise Interrupted(self.received)

    def _watch(self, wakeups: socket.socket) -> None:
        """Relay a stop between ranks. The launcher signals one rank at a time, and its outer process signals none."""
        store = dist.distributed_c10d._get_default_store() if self.world.size > 1 else None
        wakeups.settimeout(POLL_SECONDS)
        while True:
            try:
                numbers = wakeups.recv(64)
                if not numbers:  # `listening` has ended
                    return
            except TimeoutError:
                numbers = b""
            stop_numbers = {signal.SIGINT, signal.SIGTERM} & set(numbers)
            if stop_numbers:
                with suppress(dist.DistError):  # the store dies with the process that hosts it
                    if store:
                        store.set(self._key, "1")
                # The system may hand a signal to any thread, and then a main thread that sleeps is not woken.
                time.sleep(POLL_SECONDS)
                if not self.received:
                    _signal_main_thread(min(stop_numbers))
                return
            if launcher_has_died() or self._others_stop(store):
                _signal_main_thread(signal.SIGTERM)

    def _others_stop(self, store: dist.Store | None) -> bool:
        try:
            return store is not None and store.check([self._key])
        except dist.DistError:
            return True
