"""Handle a rank that dies or cannot continue, on the ranks that remain."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any

import psutil
import torch.distributed as dist

from grpo.errors import RankLost
from grpo.runtime.world import World

# gloo and the store report a lost peer as a plain RuntimeError.
LOST_PEER_WORDS = ("closed by peer", "reset by peer", "Broken pipe", "Timed out waiting")
MEETING_SECONDS = 20
_meetings = count()


@contextmanager
def explaining_lost_ranks(world: World) -> Iterator[None]:
    """Turn the network error that a dead or silent rank causes into `RankLost`."""
    peers = world.gather((socket.gethostname(), os.getpid()))
    try:
        yield
    except RuntimeError as error:
        is_network_error = isinstance(error, dist.DistError) or "gloo" in str(error)
        if not is_network_error or not any(words in str(error) for words in LOST_PEER_WORDS):
            raise
        local = {rank: pid for rank, (host, pid) in enumerate(peers) if host == socket.gethostname()}
        dead = [rank for rank, pid in local.items() if not _is_running(pid)]
        who = f"Rank {dead[0]} has ended" if len(dead) == 1 else "Another rank has ended or does not answer"
        raise RankLost(
            f"{who}, so the run cannot go on or save. If that rank printed no error, it was killed, most often by the "
            "system for lack of host memory. Go on from the newest checkpoint with `--resume auto`.",
            is_first_survivor=world.rank == min(local.keys() - set(dead)),
        ) from None


def all_ranks_arrive(world: World) -> bool:
    """Return whether the ranks can use collectives again, after a failure that each met on its own.

    All ranks must get here within MEETING_SECONDS. They must also have run equally many collectives, or the next ones
    would not pair up.
    """
    if world.size == 1:
        return True
    store = dist.distributed_c10d._get_default_store()
    meeting = next(_meetings)
    keys = [f"grpo-meeting-{meeting}-{rank}" for rank in range(world.size)]
    groups: list[Any] = [dist.group.WORLD, world.group]
    calls = [group._get_sequence_number_for_group() for group in groups]
    with suppress(dist.DistError):
        store.set(keys[world.rank], str(calls))
        store.wait(keys, timedelta(seconds=MEETING_SECONDS))
        return len({store.get(key) for key in keys}) == 1
    return False


def _is_running(pid: int) -> bool:
    """Return whether the process is alive. Wait a little, since a killed one closes its sockets before it is gone."""
    if pid == os.getpid():
        return True
    deadline = time.monotonic() + 0.2
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.02)
    return False
