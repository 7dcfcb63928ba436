import shutil
from functools import partial

import pytest

from grpo.checkpoint.format import Damaged, open_checkpoint
from tests.support import faults
from tests.support.launch import TOY_REWARDS, ToyRun, assert_identical

pytestmark = pytest.mark.launches


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model, toy_data):
    run = ToyRun(tmp_path_factory.mktemp("finished"), tiny_model, toy_data, save_steps=1, warm_start_steps=1)
    run.train(faults=[faults.small_shards_and_slow_saves])
    return run


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = {"truncated": truncate, "missing": lambda path: path.unlink(), "flipped": flip_a_byte}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_file_is_detected(finished, tmp_path, damage):
    names = [path.name for path in (finished.path / "checkpoint-3").iterdir()]
    assert "optimizer-00002.safetensors" in names and all(
        n.endswith((".json", ".safetensors", ".jinja")) for n in names
    )
    for name in names:
        copy = shutil.copytree(finished.path / "checkpoint-3", tmp_path / name)
        DAMAGES[damage](copy / name)
        with pytest.raises(Damaged):
            open_checkpoint(copy)


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_checkpoint_before_a_damaged_one_is_taken(finished, toy, damage):
    run = toy(save_steps=1, warm_start_steps=1)
    shutil.copytree(finished.path, run.path)
    DAMAGES[damage](run.path / "checkpoint-3" / "optimizer-00002.safetensors")
    with (run.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rew')
    assert "is damaged" in run.refusal("--resume", run.path / "checkpoint-3")
    output = run.train("--resume").out
    assert "Warning" in output and "checkpoint-3 is damaged: optimizer-00002.safetensors" in output
    assert_identical(run.tensors(3), finished.tensors(3))
    assert run.log() == finished.log()


def test_a_damaged_reference_is_refused(finished, toy):
    run = toy(warm_start_steps=1)
    shutil.copytree(finished.path, run.path)
    flip_a_byte(run.path / "reference" / "model-00001.safetensors")
    message = run.refusal("--resume")
    assert "reference is damaged" in message and "resume with beta 0" in message
    run.check("--resume", "--beta", 0)


@pytest.mark.parametrize("fault", [partial(faults.fill_disk_after, 1), partial(faults.limit_file_size, 30_000)])
def test_a_full_disk_harms_nothing_saved(toy, fault):
    run = toy(save_total_limit=1)
    run.train()
    error = run.train("--resume", "--max_steps", 4, code=2, ranks=2, faults=[fault]).err
    assert "Cannot write" in error and "Free some disk space" in error and "Traceback" not in error
    assert run.checkpoints() == ["3"] and not list(run.path.glob(".unfinished*"))
    run.train("--resume", "--max_steps", 4)
    assert run.checkpoints() == ["4"] and run.column("step") == [1, 2, 3, 4]


def test_pruning_keeps_the_newest_and_the_best(toy):
    run = toy(rewards=[f"{TOY_REWARDS}:falls_after_step_2"], max_steps=6, eval_fraction=0.3, eval_steps=1)
    run.train("--save_minutes", "1e-9", "--save_total_limit", 3)
    assert run.checkpoints() == ["2", "5", "6"]
