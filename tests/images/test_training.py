"""Whole runs with images, on real ranks."""

import json
import os
import re
import shutil
from functools import partial

import datasets
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

import grpo
from grpo.checkpoint.shards import read_shards
from grpo.fast_paths import image_checks
from grpo.files import read_log
from grpo.model.vision.features import Vision
from grpo.model.vision.towers import tower_weights
from tests.engine.test_layouts import assert_same_gradient
from tests.images.test_families import messages
from tests.support import faults, launch, pretend_gpu
from tests.support.launch import ROOT, Ranks, assert_identical, smoke
from tests.support.tiny import plain_advantages, write_rows
from tests.support.toy_images import brightness
from tests.support.vision_models import IDS, MARKS, VLMS, make_processor, make_vlm, picture, save_vlm, stock_logprobs
from tests.view.conftest import Browser

pytestmark = pytest.mark.launches
TOYS = ROOT / "tests" / "support" / "toy_images.py"
TWO_SHARDS = {"stage": 3, "ranks": 2}
ZERO_3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
LARGER = {"processor_kwargs": {"size": {"longest_edge": 32}}}
# Taken in order by two ranks, the first step's odd rows give rank 1 no image at all.
SEEDS = [[0], [], [1], [], [2, 3], [4], [], [0]]


def images_of(n):
    return [picture(seed, (16, 40) if seed == 2 else (32, 24)) for seed in SEEDS[n]]


@pytest.fixture
def seeing(toy, saved, tmp_path):
    """Makes a ToyRun whose rows have no image, one or two, as files beside the data."""
    rows = []
    for n in range(len(SEEDS)):
        names = [f"{n}-{index}.png" for index in range(len(SEEDS[n]))]
        for name, image in zip(names, images_of(n), strict=True):
            image.save(tmp_path / name)
        rows.append(
            {"prompt": [{"role": "user", "content": "how many?"}], "images": names, "n": n, "demonstration": "two"}
        )
    defaults = {
        "model": saved(), "data": write_rows(tmp_path / "rows.jsonl", rows), "rewards": [f"{TOYS}:brightness"],
        "callbacks": [f"{TOYS}:RecordRollouts"], "shuffle_dataset": False, "prompts_per_step": 4, "max_steps": 2,
        "max_prompt_length": 256, "max_completion_length": 5, "save_steps": 1, "micro_batch_tokens": 40,
    }  # fmt: skip
    return lambda name="toy", **settings: toy(name, **defaults | settings)


def without_marks(lm):
    """Keep the policy from sampling a placeholder, which transformers' own forward pass refuses."""
    lm.lm_head.weight = torch.nn.Parameter(lm.lm_head.weight.detach().clone())
    lm.config.tie_word_embeddings = lm.config.get_text_config().tie_word_embeddings = False
    with torch.no_grad():
        lm.lm_head.weight.mul_(4)[[IDS[mark] for mark in MARKS]] = 0
    return lm


def stock_gradient(run, model_type):
    lm = AutoModelForImageTextToText.from_pretrained(run.settings["model"])
    processor, groups = make_processor(model_type, run.settings["model"]), run.groups(1)
    tokens = sum(len(own["ids"]) for group in groups for own in group)
    advantages = plain_advantages([[own["reward"] for own in group] for group in groups])
    for group, group_advantages in zip(groups, advantages, strict=True):
        images = images_of(group[0]["n"])
        for own, advantage in zip(group, group_advantages, strict=True):
            (-advantage * stock_logprobs(lm, processor, messages(images), images, own["ids"]).sum() / tokens).backward()
    return {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in lm.named_parameters()}


def train_and_resume(runs):
    for run in runs:
        grpo.train(grpo.Config(**run.settings), ds=ZERO_3)
        again = run.settings | {"output_dir": str(run.folder / "resumed")}
        grpo.train(grpo.Config(**again), ds=ZERO_3, resume=run.path / "checkpoint-1")
        row = {"prompt": "how many?", "image": picture(5)}
        for model in ("final", "checkpoint-2"):
            [record] = grpo.generate(run.path / model, [row], max_completion_length=4)
            (run.folder / f"{model}-{os.environ['RANK']}.json").write_text(json.dumps(record["completion_ids"]))


@pytest.mark.parametrize("model_type", VLMS)
def test_each_family_trains_resumes_exports_and_generates_on_zero_3(seeing, tmp_path, model_type):
    model = save_vlm(tmp_path / "model", model_type, lm := without_marks(make_vlm(model_type)))
    full = seeing("full", model=model, train_vision=True, max_grad_norm=0, adam_beta1=0, gradient_checkpointing=True)
    lora = seeing("lora", model=model, lora_rank=2, warm_start_steps=1, warm_start_rows_per_step=3)
    assert "slower" not in Ranks(partial(train_and_resume, [full, lora]), tmp_path, size=2).wait(timeout=240).out

    gradient = {key.removesuffix(".exp_avg"): own for key, own in full.tensors(1).items() if key.endswith(".exp_avg")}
    expected = stock_gradient(full, model_type)
    for name in [name for name, own in expected.items() if name.endswith("k_proj.bias") and own.norm() < 1e-7]:
        assert gradient.pop(name).norm() < 1e-7  # the softmax cancels it, so only rounding is left
        del expected[name]
    assert_same_gradient(gradient, expected)
    for run in (full, lora):
        assert max(run.column("sampler_gap")) < 1e-4 and run.column("kl")[0] < 1e-9 < run.column("kl")[1]
        resumed = run.folder / "resumed" / "checkpoint-2"
        assert_identical(dict(read_shards(resumed, "optimizer")), run.tensors(2, ["optimizer"]))
        assert (run.folder / "final-0.json").read_text() == (run.folder / "checkpoint-2-0.json").read_text()
        final = type(lm).from_pretrained(run.path / "final")
        changed = [name for name, own in tower_weights(final).items() if not own.equal(lm.get_parameter(name))]
        assert bool(changed) == (run is full)


def test_partial_rollouts_show_images_and_resume_exactly(seeing, tmp_path):
    run = seeing(model=save_vlm(tmp_path / "model", "qwen3_5"), max_staleness=2, max_steps=3, learning_rate=1e-9)
    run.train(**TWO_SHARDS)
    assert max(run.column("policy_lag")) > 0 and max(run.column("sampler_gap")) < 1e-4
    tensors = run.tensors(3)
    run.train("--resume", run.path / "checkpoint-1", **TWO_SHARDS)
    assert_identical(run.tensors(3), tensors)


def count_tower_runs():
    run_tower = Vision._run_tower

    def counting(self, images):
        print("tower:", *(image.digest for image in images), flush=True)
        return run_tower(self, images)

    Vision._run_tower = counting


@pytest.mark.parametrize("layout", [smoke(TWO_SHARDS), {"stage": 2, "ranks": 2}])
def test_a_frozen_tower_encodes_each_image_once(seeing, layout):
    run = seeing(max_steps=1, prompts_per_step=7, num_iterations=2, num_mini_batches=2, beta=0.1)
    output = run.train(faults=[count_tower_runs], **layout).read("*.out")
    digests = re.findall(r"tower: (\d+)", output)
    probe = digests[0]  # each rank checks itself on it
    assert len(shown := [digest for digest in digests if digest != probe]) == len(set(shown)) == 5
    assert "Images: up to 4 tokens each; the tower is frozen" in output


def test_train_vision_under_lora_adapts_the_tower_on_zero_2(seeing, saved):
    run = seeing(lora_rank=2, train_vision=True, learning_rate=0.01)
    run.train(stage=2, ranks=2)
    log = run.log()
    run.train("--resume", run.path / "checkpoint-1", stage=2, ranks=2)
    assert run.log() == log
    merged = PeftModel.from_pretrained(make_vlm("idefics3"), run.path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), type(merged).from_pretrained(run.path / "final").state_dict())
    start, name = make_vlm("idefics3"), "model.connector.modality_projection.proj.weight"
    assert not merged.get_parameter(name).equal(start.get_parameter(name))
    assert "cannot change its adapters" in run.refusal("--resume", "--train_vision", "false")


@pytest.mark.parametrize("settings", [{}, {"train_vision": True, "warm_start_steps": 1}])
def test_a_tower_that_overflows_fp16_is_upcast_and_the_run_resumes_exactly(seeing, tmp_path, settings):
    lm = make_vlm("idefics3")
    with torch.no_grad():
        mlp = lm.model.vision_model.encoder.layers[0].mlp
        mlp.fc1.weight *= 1e3
        mlp.fc2.weight *= 1e3
    run = seeing(model=save_vlm(tmp_path / "model", lm=lm), precision="fp16", learning_rate=1e-5, **settings)
    assert "From now on, model.vision_model and" in run.train(**TWO_SHARDS).out
    assert run.column("applied") == [True, True] and not run.log("set_aside")
    tensors = run.tensors(2)
    run.train("--resume", run.path / "checkpoint-1", **TWO_SHARDS)
    assert_identical(run.tensors(2), tensors)


@pytest.mark.parametrize(
    ("model_type", "device"), [("qwen3_5", []), ("gemma3", []), ("qwen3_vl", [pretend_gpu.install])]
)
def test_tools_and_environments_may_show_images(seeing, saved, tmp_path, model_type, device):
    lm = make_vlm(model_type)
    with torch.no_grad():  # it then samples at random, and so calls tools now and then
        lm.get_decoder().norm.weight.add_(-0.8)
    tools = [f"{TOYS}:look", f"{TOYS}:name"] * (model_type != "qwen3_5")  # its tokenizer has no tokens for calls
    run = seeing(
        model=save_vlm(tmp_path / "model", model_type, lm), tools=tools, environment_factory=f"{TOYS}:Screen",
        max_completion_length=120, max_steps=1, micro_batch_tokens=400, num_generations=6,
    )  # fmt: skip
    run.train(faults=device, **{} if device else TWO_SHARDS)
    [line], rollouts = run.log(), [own for group in run.groups(1) for own in group]
    assert line["sampler_gap"] < 1e-5 and line["turns"] > 1.5 and bool(line["tool_calls"]) == bool(tools)
    assert max(own["images"] - len(SEEDS[own["n"]]) for own in rollouts) >= 2 + bool(tools)
    stored = pq.read_table(run.path / "rollouts").to_pylist()
    names = {name for row in stored for own in (row["prompt_images"], *row["message_images"]) for name in own}
    assert names == {path.name for path in (run.path / "rollout_images").iterdir()}


def test_a_tools_image_stops_a_model_without_a_tower_and_saves(toy, tmp_path):
    from tests.support.toy_episodes import save_caller

    run = toy(model=save_caller(tmp_path / "model"), environment_factory=f"{TOYS}:Screen")
    assert "has no vision tower" in run.train(code=2).err


def lose_files(paths, _engines):
    for path in paths:
        path.rename(path.with_suffix(".lost"))


def test_a_file_that_goes_missing_stops_the_run_and_nothing_is_lost(seeing, tmp_path):
    run, lost = seeing(save_steps=0), [tmp_path / "0-0.png", tmp_path / "5-0.png"]  # of steps 1 and 2
    error = run.train(code=2, faults=[partial(faults.before_step, 1, partial(lose_files, lost))]).err
    assert "rows.jsonl line 6: There is no image file" in error and run.checkpoints() == ["1"]
    for path in lost:
        picture(9).save(path)
    assert "The training data has changed" in run.refusal("--resume")
    for path in lost:
        path.with_suffix(".lost").replace(path)
    run.train("--resume")


def test_eval_generate_and_the_view_take_images(seeing, tmp_path, tmp_path_factory):
    run = seeing(eval_fraction=0.3, processor_kwargs={"size": {"longest_edge": 32}}, max_steps=1)
    assert "Images: up to 20 tokens each" in run.train().out
    assert AutoProcessor.from_pretrained(run.path / "final").image_processor.size.longest_edge == 32
    rewards, output = ["--rewards", f"{TOYS}:brightness"], tmp_path / "out.jsonl"
    launch.grpo(tmp_path, "eval", "--model", run.path, *rewards, "--output", output)
    assert json.loads(output.read_text())["systems"][str(run.path)]["greedy_reward"]["value"] == pytest.approx(
        run.column("greedy_reward", "eval")[-1]
    )
    output.unlink()
    launch.grpo(tmp_path, "generate", "--model", run.path, "--input", run.settings["data"], "--output", output)
    first, without, *_ = read_log(output)
    shown = ["--model", run.path, "--prompt", "how many?", "--image", tmp_path / "0-0.png"]
    launch.grpo(tmp_path, "generate", *shown, "--output", tmp_path / "one.jsonl")
    assert (
        next(read_log(tmp_path / "one.jsonl"))["completion_ids"] == first["completion_ids"] != without["completion_ids"]
    )
    assert first["images"] == ["0-0.png"]

    browser, stored = Browser([run.path], tmp_path_factory.mktemp("scratch")), pq.read_table(run.path / "rollouts")
    for row in stored.to_pylist()[::4]:
        assert browser.html("group", step=1, group=row["group"]).count("<img") == len(SEEDS[row["n"]])
    assert "data:image/jpeg" in browser.html("step") and "data:image/jpeg" in browser.html("step", rows="held-out")


def use_the_trainer(model, folder):
    rows = datasets.Dataset.from_list([{"prompt": messages(images_of(n)), "images": images_of(n)} for n in range(4)])
    sizes = {"max_steps": 1, "per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 4}
    processor = AutoProcessor.from_pretrained(model, size={"longest_edge": 32})
    cases = {
        "object": (make_vlm("idefics3"), {"processing_class": processor}, {"train_vision": True}),
        "resized": (model, {"processing_class": AutoProcessor.from_pretrained(model)}, LARGER),
        "name": (model, {"peft_config": LoraConfig(r=2, target_modules=["q_proj"])}, {}),
        "adapted tower": (model, {"peft_config": LoraConfig(r=2, target_modules=["q_proj"])}, {"train_vision": True}),
    }
    for name, (given, arguments, settings) in cases.items():
        config = grpo.GRPOConfig(output_dir=str(folder / name), learning_rate=1e-2, bf16=False, **sizes, **settings)
        trainer = grpo.GRPOTrainer(given, brightness, config, rows, **arguments)
        before = {key: own.clone() for key, own in trainer.model.state_dict().items()}
        trainer.train()
        changed = [key for key, own in trainer.model.state_dict().items() if not own.equal(before[key])]
        assert changed and any("vision_model" in key for key in changed) == ("train_vision" in settings)
        assert 0 < trainer.evaluate(rows)["eval_reward"] < 1
        shutil.rmtree(folder / name / "checkpoint-1")
        trainer.save_model(saved := folder / name / "saved")
        assert AutoProcessor.from_pretrained(saved).image_processor.size.longest_edge == (
            32 if name in ("object", "resized") else 16
        )
        assert (trainer.processing_class is processor) == (name == "object")


def test_grpo_trainer_takes_a_processor_or_a_name(saved, tmp_path):
    model = shutil.copytree(saved(), tmp_path / "model")
    make_processor("idefics3").save_pretrained(model)
    output = Ranks(partial(use_the_trainer, str(model), tmp_path), tmp_path).wait().out
    assert "up to 20 tokens each; the tower trains" in output and output.count("other image settings") == 1


def fail_to_sample_images():
    image_checks.check_sampled_images = lambda *_: 1 / 0


def test_a_model_that_fails_an_image_check_still_trains_on_a_stream_of_text(toy, seeing, saved):
    toy("text", model=saved(), dataset_streaming=True, max_steps=1).train(faults=[fail_to_sample_images])
    assert "cannot be shown images" in seeing().train(code=2, faults=[fail_to_sample_images]).err


@pytest.mark.parametrize("is_own", [True, False])
def test_a_teacher_sees_the_images_beside_its_own_prompt(seeing, tmp_path, is_own):
    model = save_vlm(tmp_path / "model", "qwen3_5", without_marks(make_vlm("qwen3_5")))
    other = without_marks(make_vlm("qwen3_5"))
    for weight in tower_weights(other).values():
        weight.data *= 1.5
    teacher = model if is_own else save_vlm(tmp_path / "teacher", "qwen3_5", other)
    run = seeing(model=model, teacher_model=None if is_own else teacher, max_steps=1)
    rows = [row | {"teacher_prompt": "say two"} for row in read_log(tmp_path / "rows.jsonl")]
    write_rows(tmp_path / "rows.jsonl", rows)
    run.train(**TWO_SHARDS)

    processor = make_processor("qwen3_5", model)

    def distributions(name, question, own):
        images = images_of(own["n"])
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
        lm = AutoModelForImageTextToText.from_pretrained(name)
        logits = []
        lm.lm_head.register_forward_hook(lambda _module, _inputs, output: logits.append(output[0]))
        stock_logprobs(lm, processor, [{"role": "user", "content": content}], images, own["ids"])
        return logits[0][-len(own["ids"]) - 1 : -1].log_softmax(-1)

    rollouts = [own for group in run.groups(1) for own in group]
    student = torch.cat([distributions(model, "how many?", own) for own in rollouts])
    theirs = torch.cat([distributions(teacher, "say two", own) for own in rollouts])
    expected = (student.exp() * (student - theirs)).sum(1).mean().item()
    assert run.column("teacher_kl") == pytest.approx([expected], rel=1e-3) and expected > 1e-4
