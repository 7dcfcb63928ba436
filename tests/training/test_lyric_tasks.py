import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_rewards import lyrics_singable
from tests.support.launch import ROOT, grpo, slow
from tests.support.tiny import plain_logprobs, write_rows

ROW = {"type": "zh_to_en", "lyric": "回家", "target_lyric": "i am going home"}
SETTINGS = {"prepare": "lyrics_singable", "system_prompt": "sing", "max_prompt_length": 128, "max_steps": 1}
# A random model writes no translation, so this reward has its letters judged as one.
JUDGED_ANYWAY = """
from grpo_rewards import natural_lyric

def meaning(completions, lyric):
    answers = ["<answer>go " + "".join(filter(str.isalpha, text))[:1] + "ome</answer>" for text in completions]
    return [score ** 0.05 for score in natural_lyric(answers, lyric, language_model={!r})]
"""


@pytest.mark.launches
def test_the_warm_start_takes_the_demonstrations_own_prompt(toy, tiny_model, tmp_path):
    run = toy(data=write_rows(tmp_path / "rows.jsonl", [ROW]), max_completion_length=128, **SETTINGS)
    run.train("--warm_start_steps", "1")
    row, tokenizer = lyrics_singable(ROW, "sing"), AutoTokenizer.from_pretrained(tiny_model)
    prompt = tokenizer.apply_chat_template(row["demonstration_prompt"], add_generation_prompt=True)["input_ids"]
    completion = tokenizer.encode(row["demonstration"] + "<|im_end|>")
    expected = -plain_logprobs(AutoModelForCausalLM.from_pretrained(tiny_model), prompt, completion).mean().item()
    assert run.column("loss", "warm_start") == pytest.approx([expected], rel=1e-6)


@pytest.mark.launches
def test_rows_without_translations_train_with_the_coach(toy, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"type": "zh_to_en", "lyric": "回家"}])
    run = toy(data=data, environment_factory="lyric_coach", max_completion_length=400, **SETTINGS)
    assert "need the column 'target_lyric'" in run.refusal("--rewards", "lyric_quality")
    run.train("--rewards", "syllables")
    assert run.column("turns")[0] > 2 and "There is no translation" in run.log("samples")[0]["messages"][1]["content"]


def test_a_row_without_the_translation_that_a_reward_needs_is_named(toy, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [ROW, {"type": "zh_to_en", "lyric": "月光"}])
    error = toy(data=data, **SETTINGS).refusal("--rewards", "lyric_quality")
    assert "line 2: the rewards or metrics need the column 'target_lyric'" in error


@pytest.mark.launches
def test_a_mixture_takes_the_shipped_stanzas_by_their_path(toy, tmp_path):
    stanzas = str(ROOT / "data" / "stanzas.jsonl")
    data = [{"path": write_rows(tmp_path / "rows.jsonl", [ROW]), "weight": 1}, {"path": stanzas, "weight": 1}]
    settings = SETTINGS | {"prepare": "lyrics_lines", "max_prompt_length": 512, "rewards": ["syllables", "rhyme"]}
    run = toy(data=data, lora_rank=2, warm_start_steps=1, max_completion_length=400, **settings)
    run.train()
    assert None not in run.column("data_source=stanzas/reward") + run.column("data_source=rows/reward")


@pytest.mark.launches
@pytest.mark.parametrize("stage", [1, slow(3)])
def test_the_cpu_recipe_trains_resumes_exactly_and_its_model_searches(tiny_model, tmp_path, stage):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    (tmp_path / "rewards.py").write_text(JUDGED_ANYWAY.format(tiny_model))
    flags = ["--config", "lyrics-cpu.yaml", "--model", tiny_model, "--ds", tmp_path / "ds.json", "--precision", "bf16"]
    flags += ["--data", write_rows(tmp_path / "rows.jsonl", [ROW, ROW | {"lyric": "月光"}]), "--eval_fraction", 0]
    flags += ["--rewards", f"{tmp_path}/rewards.py:meaning", "--warm_start_steps", 1, "--warm_start_rows_per_step", 2]
    flags += ["--max_steps", 2, "--prompts_per_step", 2, "--max_completion_length", 32, "--save_steps", 1]
    run = tmp_path / "run"
    grpo(tmp_path, "train", *flags, "--output_dir", run, ranks=2)
    shutil.copytree(run, tmp_path / "whole")
    shutil.rmtree(run / "final")
    shutil.rmtree(run / "checkpoint-2")
    grpo(tmp_path, "train", *flags, "--output_dir", run, "--resume", ranks=2)
    weights = [(folder / "final" / "model.safetensors").read_bytes() for folder in (run, tmp_path / "whole")]
    assert weights[0] == weights[1]
    assert json.loads((run / "final" / "task.json").read_text())["stop_strings"] == ["\n"]
    assert "/2 " in grpo(tmp_path, "generate", "--model", run, "--prompt", "回家", "--best").err
