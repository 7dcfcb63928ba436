"""Kill a two-rank run at seeded random moments, and require every resume to end at the unbroken run's weights.

python -m tests.kill_at_random 30
"""

import random
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.support import faults
from tests.support.launch import ToyRun, assert_identical, wait_until
from tests.support.tiny import save_model, toy_rows, write_rows

SETTINGS = {
    "max_steps": 4, "warm_start_steps": 2, "eval_fraction": 0.3, "save_steps": 1, "save_total_limit": 2,
    "precision": "bf16", "micro_batch_tokens": 100,
}  # fmt: skip
LAYOUT = {"stage": 3, "ranks": 2, "faults": [partial(faults.small_shards_and_slow_saves, 0.05)]}


def kill_and_resume(folder, kills, **settings):
    """Returns, for each kill, whether it fell inside a save."""
    files = {"model": save_model(folder / "model"), "data": write_rows(folder / "rows.jsonl", toy_rows())}
    make = partial(ToyRun, **files | SETTINGS | settings)

    def start(run, *more_faults):
        ranks = run.start(**LAYOUT | {"faults": [*LAYOUT["faults"], *more_faults]})
        wait_until((run.path / "recipe.yaml").exists)
        return ranks, time.monotonic()

    ranks, began = start(unbroken := make(folder / "unbroken"))
    wait_until((unbroken.path / "checkpoint-4").exists)
    duration, inside_a_save = time.monotonic() - began, []
    ranks.wait()
    for seed in range(kills):
        run, rng = make(folder / f"killed-{seed}"), random.Random(seed)
        if seed % 3 == 0:
            ranks, _ = start(run, partial(faults.kill_before_writing_shard, rng.randint(1, 30)))
            ranks.processes[0].join(120)
        else:
            ranks, _ = start(run)
            time.sleep(0.9 * duration * rng.random())
        ranks.kill()
        inside_a_save.append(any(run.path.glob(".unfinished-*/")))
        run.train("--resume", "auto", **LAYOUT)
        assert_identical(run.tensors(4), unbroken.tensors(4))
        assert (run.log(), run.log("eval")) == (unbroken.log(), unbroken.log("eval"))
        shutil.rmtree(run.folder)
    return inside_a_save


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = kill_and_resume(Path(scratch), int(sys.argv[1]))
    print(f"{len(outcomes)} kills, {sum(outcomes)} inside a save: every resume ended at the unbroken run's weights.")
