"""Whatever a reward does, the run ends in bounded time: with its model, or with a checkpoint and a message."""

import json
import os
import random
import signal
import socket
from functools import partial

import pytest

from grpo.rollout import watchdog
from grpo.runtime import children
from tests.support.launch import ROOT, ToyRun, start_program
from tests.support.unruly_rewards import FATAL, HARMLESS

pytestmark = pytest.mark.launches

SETTINGS = {
    "rewards": [f"{ROOT}/tests/support/unruly_rewards.py:scripted"], "system_prompt": "hi", "eval_fraction": 0.3,
    "prompts_per_step": 2, "max_completion_length": 4,
}  # fmt: skip


def follow(path):
    os.environ["SCRIPT"] = str(path)
    watchdog.FIRST_NOTICE_SECONDS, watchdog.GIVE_UP_SECONDS, children.EXIT_GRACE_SECONDS = 0.4, 2, 0.5


def start(run, script, *flags, **options):
    (run.folder / "script.json").write_text(json.dumps(script))
    return run.start(*flags, faults=[partial(follow, run.folder / "script.json")], **options)


def results(run):
    return run.log(), run.log("eval"), run.log("samples"), run.log("eval_samples")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, tiny_model, toy_data):
    found = {}
    for ranks in (1, 2):
        run = ToyRun(tmp_path_factory.mktemp("undisturbed"), tiny_model, toy_data, **SETTINGS)
        start(run, [], ranks=ranks).wait()
        found[ranks] = results(run)
    return found


@pytest.mark.parametrize("ranks", [1, 2])
def test_rewards_that_start_processes_or_edit_their_input_change_nothing(toy, undisturbed, ranks):
    run = toy(**SETTINGS)
    often = [(step, rank, action) for step in range(4) for rank in range(2) for action in ("forked pool", "edit")]
    start(run, [*often, *((2, 0, action) for action in HARMLESS)], ranks=ranks).wait(timeout=60)
    assert results(run) == undisturbed[ranks]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("exit", "'scripted' raised on toy.jsonl line"),
        ("keyboard interrupt", "KeyboardInterrupt"),
        ("hang", "did not return within reward_timeout (1 s), on rank 1 at step 2"),
        ("hang in a regex", "did not return within reward_timeout (1 s), on rank 1 at step 2"),
    ],
)
def test_a_reward_that_ends_or_hangs_on_one_rank_saves_and_stops(toy, action, message):
    run = toy(reward_timeout=1, **SETTINGS)
    result = start(run, [(2, 1, action)], ranks=2).wait(code=2, timeout=60)
    assert message in result.err and run.checkpoints() == ["1"]
    if "hang" in action:
        assert "Rank 1 has been in the function 'scripted'" in result.read("1.err")


def test_a_reward_that_catches_even_the_time_limit_ends_the_run(toy):
    result = start(toy(reward_timeout=1, **SETTINGS), [(2, 0, "hang for good")], ranks=2).wait(code=2, timeout=60)
    assert "Rank 0 cannot leave the function 'scripted'" in result.err and "Traceback" not in result.read("*")


def test_a_stop_signal_wakes_a_sleeping_reward_whichever_thread_takes_it(toy):
    run = toy(**SETTINGS)
    start(run, [(2, 0, "signal to another thread")]).wait(code=143, timeout=20)
    assert run.checkpoints() == ["1"]


def test_native_code_that_keeps_the_interpreter_lock_ends_the_run_with_its_stack(toy):
    result = start(toy(reward_timeout=1, **SETTINGS), [(2, 0, "hang in native code")]).wait(code=1, timeout=18)
    assert "Timeout" in result.err and "unruly_rewards.py" in result.err


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_ends_with_a_model_or_with_a_checkpoint_that_resumes(toy, undisturbed, seed):
    rng, ranks = random.Random(seed), 1 + seed % 2
    actions = rng.choices(list(HARMLESS), k=4) + rng.choices(list(FATAL), k=seed % 3)
    script = [(rng.randint(1, 3), rng.randrange(ranks), action) for action in actions]
    is_fatal = seed % 3 > 0
    run = toy(reward_timeout=3 if any("hang" in action for action in actions) else None, **SETTINGS)
    start(run, script, ranks=ranks).wait(code=2 if is_fatal else 0, timeout=60)
    if is_fatal:
        assert run.checkpoints() and not (run.path / "final").exists()
        start(run, [], "--resume", ranks=ranks).wait()
    assert (run.path / "final").is_dir() and results(run) == undisturbed[ranks]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_gives_one_message_even_if_it_leaves_a_pool(toy, victim):
    result = start(toy(**SETTINGS), [(1, victim, "kept pool"), (2, victim, "killed")], ranks=2).wait(None, timeout=60)
    assert result.processes[victim].exitcode == -signal.SIGKILL and result.processes[1 - victim].exitcode == 2
    errors = result.read("*.err")
    assert errors.count(f"Rank {victim} has ended") == errors.count("--resume") == 1 and "Traceback" not in errors


def meet_on(port):
    """Be the first of two ranks, since one alone needs no port."""
    os.environ.update(MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_SIZE="2")


def test_a_port_that_is_in_use(toy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = toy().train(code=2, faults=[partial(meet_on, taken.getsockname()[1])]).err
    assert "is in use" in error and "--master_port" in error and "Traceback" not in error


def test_the_real_program_exits_although_a_reward_keeps_a_pool(toy, tmp_path):
    """Python ends a forked rank of the other tests in another way than it ends a program."""
    run = toy(**SETTINGS)
    (tmp_path / "script.json").write_text(json.dumps([(1, 0, action) for action in HARMLESS]))
    environment = os.environ | {"SCRIPT": str(tmp_path / "script.json")}
    program = start_program("grpo", "train", *run.arguments(), log=tmp_path / "log", env=environment)
    try:
        assert program.wait(120) == 0, (tmp_path / "log").read_text()
    finally:
        program.kill()
