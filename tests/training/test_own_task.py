"""A task that is not about lyrics, from its data to its evaluation."""

import json
import os
import re
import shlex
from functools import partial
from pathlib import Path

import datasets
import pytest
import torch
import transformers.dynamic_module_utils
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo.errors import InputError
from grpo.evaluation.bootstrap import compare
from grpo.evaluation.pass_at_k import pass_at_k
from grpo.readers.sources import Reader
from grpo.rollout.rewards import Scorer
from grpo.types import Example, Group, Rollout
from tests.engine.test_layouts import assert_same_gradient, first_step, with_advantages
from tests.support.launch import ROOT, grpo
from tests.support.tiny import TEMPLATE, make_lm, make_tokenizer, save_model, toy_rows, write_rows


@pytest.fixture
def hub_layout(tmp_path):
    (folder := tmp_path / "sums").mkdir()
    card = "---\nconfigs:\n"
    for name in ("main", "hard"):
        card += f"- config_name: {name}\n  data_files:\n"
        for split, count in (("train", 5), ("test", 2)):
            write_rows(
                folder / f"{name}-{split}.jsonl",
                [{"question": f"{name} {split} {n}", "answer": f"#### {n}"} for n in range(count)],
            )
            card += f"  - split: {split}\n    path: {name}-{split}.jsonl\n"
    (folder / "README.md").write_text(card + "---\n")
    return folder


@pytest.mark.launches
def test_the_gsm8k_recipe_trains_on_a_dataset_with_configs_and_splits(hub_layout, tiny_model, tmp_path):
    flags = ["--data", hub_layout, "--dataset_config", "main", "--dataset_test_split", "test", "--model", tiny_model]
    flags += ["--max_steps", 1, "--max_completion_length", 8, "--output_dir", tmp_path / "run"]
    assert "5 to train on, 2 to evaluate on" in grpo(tmp_path, "train", "--config", "gsm8k.yaml", *flags).out
    report = (tmp_path / "run" / "report.html").read_text()
    assert "main test 1" in report and "#### 1" in report and f"trained .../{Path(tiny_model).name}" in report
    assert re.search("Not at their defaults: .*dataset_config main", report) and "top_k 0," not in report
    models = ["--model", tiny_model, tmp_path / "run", "--pass_at_k", 1, 4, "--resamples", 20]
    table = grpo(tmp_path, "eval", *models).out
    assert "2 rows" in table and "greedy_rewards/final_number" in table and "pass@4" in table and "lyric" not in table


def test_configs_and_splits_are_named_when_one_must_be_chosen(hub_layout):
    with pytest.raises(InputError, match="Set dataset_config to one of.*hard"):
        list(Reader().rows(hub_layout))
    both = datasets.DatasetDict(a=datasets.Dataset.from_list(toy_rows(2)), b=datasets.Dataset.from_list(toy_rows(3)))
    assert len(list(Reader(split="b").rows(both))) == 3
    with pytest.raises(InputError, match="has the splits a, b and none is 'train'"):
        list(Reader().rows(both))


def test_pass_at_k_is_the_share_of_choices_that_hold_a_pass():
    def group(*scores):
        return Group(Example("", {}), [Rollout((), (), (), (), [], "stop", 0, {"a": own, "b": 9}) for own in scores])

    chances = pass_at_k([group(1, 0, 0.5, None), group(0, 0, 0, 0), group(None, None, None, None)], [1, 2, 4], 1.0)
    assert chances["pass@1"] == pytest.approx([1 / 3, 0, None]) and chances["pass@2"] == pytest.approx([2 / 3, 0, None])
    assert chances["pass@4"] == [1, 0, None] and len(chances) == 3


def test_pass_at_k_of_mixed_data_judges_each_task_by_its_own_reward_and_says_which_rows_count():
    def group(**scores):
        scores = {"sums": None, "format": 1, "sql": None} | scores
        return Group(Example("", {}), [Rollout((), (), (), (), [], "stop", 0, scores)])

    groups = [group(sums=1), group(sql=0), group(sql=0), group()]
    chances = {"m": pass_at_k(groups, [1], 1.0)}
    figures = compare({"m": groups}, ["m"], Scorer([], None, None), 0, 0, chances)["m"]
    expected = {"pass@1": 1 / 3, "pass@1/sums": 1, "pass@1/sql": 0, "unscored/pass@1": 0.25, "unscored/sums": 0.75}
    assert {name: figures[name]["value"] for name in expected} == expected
    assert pass_at_k([group()], [1], 1.0)["pass@1/format"] == [1]  # it is named, since it is not the first


@pytest.mark.launches
def test_a_base_model_takes_a_template_and_remembers_how_it_was_prompted(toy, tmp_path):
    model = save_model(tmp_path / "base", make_lm(), make_tokenizer(template=None))
    (tmp_path / "chat.jinja").write_text(TEMPLATE + "{{ opening }}")
    rows = [{"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "it is"}]}] * 3
    run = toy(model=model, data=write_rows(tmp_path / "rows.jsonl", rows), stop_strings=["a", "b", "c"], max_steps=1)
    assert "Set chat_template" in run.refusal()
    run.train("--chat_template", tmp_path / "chat.jinja", "--chat_template_kwargs", "opening=so")
    assert AutoTokenizer.from_pretrained(run.path / "final").chat_template.endswith("{{ opening }}")
    records = tmp_path / "out.jsonl"
    flags = ["--model", run.path, "--prompt", "a", "--num_generations", 8, "--output", records]
    grpo(tmp_path, "generate", *flags)
    texts = [json.loads(line)["completion"] for line in records.read_text().splitlines()]
    assert any(text[-1:] in ("a", "b", "c") for text in texts) and not any(
        set(text[:-1]) & set("abc") for text in texts
    )
    assert (
        "something else than this job"
        in grpo(tmp_path, "generate", *flags, "--chat_template_kwargs", "opening=x", code=2).err
    )


REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def keep_modules_in(folder):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder)


@pytest.mark.launches
def test_a_models_own_code_runs_only_when_the_user_says_so(toy, tmp_path):
    model, marker = Path(save_model(tmp_path / "model")), tmp_path / "ran"
    (model / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    run, cache = toy(model=str(model), max_steps=1), [partial(keep_modules_in, tmp_path / "modules")]
    assert "set trust_remote_code" in run.train(code=2).err and not marker.exists()
    run.train("--trust_remote_code", faults=cache)
    marker.unlink()
    for command in (["generate", "--model", run.path, "--prompt", "a"], ["train", "--resume", run.path]):
        assert "set trust_remote_code" in grpo(tmp_path, *command, code=2).err and not marker.exists()
    grpo(tmp_path, "generate", "--model", run.path, "--prompt", "a", "--trust_remote_code", faults=cache)


@pytest.mark.launches
def test_saving_by_epoch_or_by_a_share_of_the_run(toy):
    by_epoch, by_share = toy("epoch", save_strategy="epoch", max_steps=4), toy("share", save_steps=0.5, max_steps=4)
    by_epoch.train()
    by_share.train()
    assert (by_epoch.checkpoints(), by_share.checkpoints()) == (["3", "4"], ["2", "4"])


@pytest.mark.launches
@pytest.mark.parametrize("family", ["soft-capping", "alibi"])
def test_the_entropy_options_give_plain_pytorchs_gradient_on_two_ranks(toy, tmp_path, family):
    model = save_model(tmp_path / "model", make_lm(family))
    run = toy(model=model, entropy_coef=0.3, top_entropy_quantile=0.4, beta=0, temperature=0.8)
    groups, gradient = first_step(run, ranks=2, stage=3)
    lm, terms, entropies = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager"), [], []
    for prompt, completion, advantage in (rollout for group in with_advantages(groups) for rollout in group):
        logits = lm(torch.tensor([prompt + completion[:-1]])).logits[0, len(prompt) - 1 :]
        policy = torch.distributions.Categorical(logits=logits / 0.8)
        terms.append(-advantage * policy.log_prob(torch.tensor(completion)))
        entropies.append(policy.entropy())
    terms, entropies = torch.cat(terms), torch.cat(entropies)
    kept = entropies >= entropies.quantile(0.6) - 1e-6
    (terms[kept].sum() / len(terms) - 0.3 * entropies[kept].mean()).backward()
    assert_same_gradient(gradient, {name: weight.grad for name, weight in lm.named_parameters()})


def run_in(folder):
    os.chdir(folder)


@pytest.mark.launches
def test_the_commands_of_the_page_run(tmp_path, tiny_model):
    page = (ROOT / "docs" / "own-task.md").read_text(encoding="utf-8").partition("## GSM8K")[0]
    blocks = {kind: re.findall(f"```{kind}\\n(.*?)```", page, re.S) for kind in ("csv", "python", "sh")}
    (tmp_path / "sums.csv").write_text(blocks["csv"][0])
    (tmp_path / "my_rewards.py").write_text(blocks["python"][0])
    commands = "".join(blocks["sh"]).replace("\\\n", "").replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)
    for command in commands.splitlines():
        grpo(tmp_path, *shlex.split(command)[1:], faults=[partial(run_in, tmp_path)])
    assert (tmp_path / "runs" / "sums" / "final").is_dir()
