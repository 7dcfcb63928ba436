import json
import random
import shlex
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from grpo import cli
from grpo.errors import InputError
from grpo.inference.settings import PROMPTING_CODE, require_naming
from grpo.readers.sources import Reader
from grpo_rewards import lyric_metrics, lyrics
from tests.rewards.words import Words
from tests.support.launch import ROOT, ToyRun, grpo
from tests.support.tiny import make_lm, save_model, write_rows

ROWS = [row for _, row in Reader().rows(ROOT / "data" / "lyrics.jsonl")][:60]


def garble(text, rng):
    pieces = text.split(" ") if " " in text else list(text)
    pieces.insert(rng.randrange(len(pieces)), pieces.pop())
    return (" " if " " in text else "").join(piece for piece in pieces if rng.random() > 0.15)


@pytest.fixture(scope="module")
def compared(tmp_path_factory, tiny_model):
    folder, rng = tmp_path_factory.mktemp("eval"), random.Random(0)
    rough = ["" if index == 3 else garble(row["target_lyric"], rng) for index, row in enumerate(ROWS)]
    (folder / "rough.txt").write_text("".join(text.replace("\n", " ") + "\n" for text in rough), encoding="utf-8")
    write_rows(folder / "exact.jsonl", [{"translation": row["target_lyric"]} for row in ROWS])
    recipe = {
        "model": tiny_model,
        "data": "unused",
        "prepare": "lyrics",
        "rewards": ["chrf"],
        "metrics": ["lyric_metrics"],
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"max_prompt_length": 999}))
    table = grpo(
        folder, "eval", "--translations", folder / "rough.txt", folder / "exact.jsonl",
        "--config", folder / "recipe.yaml", "--data", write_rows(folder / "rows.jsonl", ROWS),
        "--output", folder / "figures.json",
        "--resamples", 200,
    ).out  # fmt: skip
    return folder, rough, table, json.loads((folder / "figures.json").read_text())["systems"]


@pytest.mark.launches
@pytest.mark.parametrize(
    ("direction", "flags"),
    [("zh_to_en", []), ("en_to_zh", ["--tokenize", "zh", "--ter-normalized", "--ter-asian-support"])],
)
def test_corpus_figures_equal_sacrebleus_command_line(compared, direction, flags):
    folder, rough, _, systems = compared
    for name, texts in (("hyp", rough), ("ref", [row["target_lyric"] for row in ROWS])):
        lines = [
            text.replace("\n", " ") + "\n" for text, row in zip(texts, ROWS, strict=True) if row["type"] == direction
        ]
        (folder / name).write_text("".join(lines), encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "sacrebleu",
        "ref",
        "-i",
        "hyp",
        "-m",
        "bleu",
        "chrf",
        "ter",
        "-b",
        "-w",
        "6",
        *flags,
    ]
    expected = json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    figures = next(iter(systems.values()))
    assert [figures[f"{direction}/{name}"]["value"] for name in ("bleu", "chrf", "ter")] == pytest.approx(expected)


@pytest.mark.smoke
@pytest.mark.launches
def test_two_systems_stand_beside_the_baselines_with_intervals(compared):
    *_, table, systems = compared
    rough, exact, copied, fixed, difference = (own["en_to_zh/chrf"] for own in systems.values())
    assert copied["value"] == 0 < fixed["high"] < rough["low"] < rough["value"] < rough["high"] < exact["value"] == 100
    assert 0 < difference["low"] < difference["value"] == pytest.approx(100 - rough["value"])
    assert "source copied" in table and "fixed sentence" in table


def test_unspaced_chinese_ranks_identical_near_unrelated():
    texts = ["我想要一些新鲜的鸡蛋", "我想要一些好的鸡蛋", "今天外面下着很大雨"]
    same, near, unrelated = (lyric_metrics([lyrics.completion(text)], texts[:1], tokenizer=Words()) for text in texts)
    assert same["en_to_zh/ter"] == 0 < near["en_to_zh/ter"] == 20 < unrelated["en_to_zh/ter"]
    assert same["en_to_zh/bleu"] > near["en_to_zh/bleu"] > unrelated["en_to_zh/bleu"]
    assert (same["en_to_zh/exact_syllables"], near["en_to_zh/exact_syllables"], same["en_to_zh/rhyme"]) == (1, 0, None)


@pytest.mark.launches
def test_the_3b_recipe_runs_on_a_tiny_model_and_eval_repeats_its_figures(tmp_path, tiny_model):
    run = ToyRun(tmp_path, tiny_model, None)
    grpo(
        tmp_path, "train", "--config", "lyrics-qwen2.5-3b.yaml", "--ds", "ds_zero3_fp16.json", "--model", tiny_model,
        "--data", write_rows(tmp_path / "rows.jsonl", ROWS[:20]), "--output_dir", run.path, "--num_train_epochs", 2,
        "--max_completion_length", 8, ranks=2,
    )  # fmt: skip
    assert run.column("applied") == [True] * 4 and run.column("step", "eval") == [0, 2, 4]
    assert {"rewards/xmlcount", "rewards/bleu"} < run.log()[0].keys()
    grpo(tmp_path, "eval", "--model", run.path, run.path / "checkpoint-4", "--output", tmp_path / "out.json", ranks=2)
    figures, logged = json.loads((tmp_path / "out.json").read_text())["systems"][str(run.path)], run.log("eval")[-1]
    shared = [key for key in logged if "_to_" in key]
    assert len(shared) >= 10 and {key: figures[key]["value"] for key in shared} == {key: logged[key] for key in shared}


def length_if_asked_nicely(prompts, completions):
    assert {tuple(message["content"] for message in prompt) for prompt in prompts} == {("be brief", "why")}
    assert not any(set(completion[-1]["content"][:-1]) & set("abcde") for completion in completions)
    return [len(completion[-1]["content"]) for completion in completions]


def test_eval_prompts_and_stops_as_its_flags_say(tmp_path, tiny_model):
    flags = ["--dataset_prompt_column", "question", "--system_prompt", "be brief", "--stop_strings", *"abcde"]
    flags += ["--data", write_rows(tmp_path / "rows.jsonl", [{"question": "why"}] * 8), "--temperature", 1]
    flags += ["--rewards", f"{__file__}:length_if_asked_nicely", "--resamples", 0, "--output", tmp_path / "out.json"]
    cli._run(*cli.parse(["eval", "--model", tiny_model, *map(str, flags)]))
    assert 1 <= json.loads((tmp_path / "out.json").read_text())["systems"][tiny_model]["reward"]["value"] < 30


OWN_CODE = """
import pathlib
pathlib.Path(__file__).with_suffix(".ran").touch()
def ask(row): return {"prompt": "say " + row["prompt"]}
def asked(prompts): return [float(str(prompt).count("say ")) for prompt in prompts]
def worth(completions, points, label): return [points * len(label)] * len(completions)
def seven(completions): return [7] * len(completions)
"""


@pytest.fixture
def evaluate(tmp_path):
    """Evaluates a model that remembers code of its own, and returns its figures."""
    (code := tmp_path / "my task.py").write_text(OWN_CODE)
    model = save_model(tmp_path / "model")
    task = {
        "prepare": f"{code}:ask",
        "rewards": [f"{code}:asked", {"name": f"{code}:worth", "args": {"points": 2, "label": "it's"}}],
        "reward_weights": [3, -0.5],
        "metrics": [f"{code}:seven"],
        "max_prompt_length": 8,
        "max_completion_length": 2,
    }
    (tmp_path / "model" / "task.json").write_text(json.dumps(task))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "b" * 40}])

    def run(*flags):
        common = ["--model", model, "--data", data, "--resamples", 0, "--output", tmp_path / "out.json"]
        cli._run(*cli.parse(["eval", *map(str, [*common, *flags])]))
        written = json.loads((tmp_path / "out.json").read_text())
        assert written["rows"] == 2
        return {name: figure["value"] for name, figure in written["systems"][model].items()}

    return run


def suggested_flags(evaluate, *flags):
    with pytest.raises(InputError, match="trained with its own") as refusal:
        evaluate(*flags)
    return shlex.split(str(refusal.value).splitlines()[1])


def test_eval_refuses_to_leave_out_a_runs_code_and_its_flags_give_the_runs_reward(evaluate, tmp_path, capsys):
    flags = suggested_flags(evaluate)
    assert not (tmp_path / "my task.ran").exists()
    parts = {"greedy_rewards/asked": 1, "greedy_rewards/worth": 8}
    assert evaluate(*flags) == {"greedy_reward": 3 * 1 - 0.5 * 8, "seven": 7} | parts
    assert "greedy_reward = 3 x asked + -0.5 x worth\nCompletions are greedy" in capsys.readouterr().out
    assert suggested_flags(evaluate, *flags[2:]) == flags[:2] == ["--prepare", f"{tmp_path}/my task.py:ask"]


def test_the_runs_rewards_keep_their_weights_and_others_may_be_named(evaluate, tmp_path, capsys):
    _, prepare, _, asked, worth, *_ = suggested_flags(evaluate)
    flags = ["--prepare", prepare, "--metrics", "none", "--rewards"]
    assert evaluate(*flags, worth, asked)["greedy_reward"] == -1
    assert evaluate(*flags, worth, asked, "--reward_weights", 1, 2)["greedy_reward"] == 10
    assert "not the run's rewards" not in capsys.readouterr().err
    assert evaluate(*flags, asked, "--temperature", 0.5) == {"reward": 1, "rewards/asked": 1}
    output = capsys.readouterr()
    assert "not the run's rewards" in output.err and "sampled at temperature 0.5" in output.out
    assert evaluate("--prepare", "none", *flags[2:], asked)["greedy_reward"] == 0


@pytest.mark.launches
def test_eval_takes_the_rows_that_the_run_held_out_or_refuses(toy, tmp_path):
    rows = [{"prompt": f"say {n}"} for n in range(40)] + [{"prompt": "a" * 50}]
    model = save_model(tmp_path / "short", make_lm(max_position_embeddings=64))
    run = toy(model=model, data=write_rows(tmp_path / "rows.jsonl", rows), eval_fraction=0.25, max_steps=1)
    run.train("--max_prompt_length", "auto")
    command = ["eval", "--model", run.path, "--rewards", *run.settings["rewards"], "--resamples", 0]
    grpo(tmp_path, *command, "--max_completion_length", 20, "--rollouts", tmp_path / "out.parquet")
    evaluated, held_out = (
        set(pq.read_table(path)["row"].to_pylist()) for path in (tmp_path / "out.parquet", run.path / "eval_rollouts")
    )
    assert evaluated == held_out and len(held_out) == 10

    write_rows(tmp_path / "rows.jsonl", [*rows, {"prompt": "new"}])
    assert "are not those that the run has split" in grpo(tmp_path, *command, code=2).err
    limited = grpo(tmp_path, *command, "--data", tmp_path / "rows.jsonl", "--max_prompt_length", 20)
    assert "1 over max_prompt_length (20)" in limited.err


def test_the_suggested_flags_name_tools_and_environments():
    stored = {"tools": ["a.py:add", "a.py:sub"], "environment_factory": {"sql": "a.py:Sql"}, "prepare": "lyrics"}
    with pytest.raises(InputError) as refusal:
        require_naming(stored, PROMPTING_CODE, flags=())
    flags = cli.parse(["eval", *shlex.split(str(refusal.value).splitlines()[1])])[1]
    assert flags | {"prepare": "lyrics"} == stored
