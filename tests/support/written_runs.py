"""Run folders that the real writers fill with made-up groups, so that the page can be tested without training."""

import io
import random
from dataclasses import replace
from statistics import fmean

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from grpo.checkpoint.run_folder import RunFolder
from grpo.config.recipe import Config
from grpo.console import Console
from grpo.reporting.logs import LogWriter
from grpo.reporting.rollouts import RolloutWriter
from grpo.rollout.metrics import reward_metrics, slice_metrics
from grpo.types import Example, Group, Rollout, StepResult

WORDS = "the sum of these two is so we get add them first then carry one check result 月亮 回家 我们 答案".split()  # noqa: SIM905


def byte_tokenizer():
    """It knows the English words, and spells Chinese in bytes."""
    core = ByteLevelBPETokenizer()
    core.train_from_iterator([" ".join(WORDS[:-4] * 2)] * 2, vocab_size=400, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)


TOKENIZER = byte_tokenizer()


def make_rollout(*turns, rng=random, **rewards):
    """`turns` are texts or messages, the assistant's and the replies in turn."""
    messages = [{"role": "assistant", "content": turn} if isinstance(turn, str) else turn for turn in turns]
    tokens = [(id, own["role"] == "assistant") for own in messages for id in TOKENIZER.encode(own["content"])]
    logprobs = tuple(-rng.expovariate(1) * is_drawn for _, is_drawn in tokens)
    reward = sum(score for score in rewards.values() if score is not None)
    return Rollout((), *map(tuple, zip(*tokens, strict=True)), logprobs, messages, "stop", 0, rewards, reward)


def make_group(question, rollouts, location="rows.jsonl line 1", **columns):
    mean = fmean(rollout.reward or 0 for rollout in rollouts)
    example = Example(location, {"prompt": [{"role": "user", "content": question}], **columns})
    return Group(example, [replace(rollout, advantage=(rollout.reward or 0) - mean) for rollout in rollouts])


class WrittenRun:
    def __init__(self, path, **settings):
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.config = path, Config(model="m", data="d", **settings)
        self.folder = RunFolder(path, Console(io.StringIO()))
        self.folder.write_settings(self.config.stored(), {})
        self.writers = [LogWriter(self.folder, self.config, 10**6)]
        if self.config.save_rollouts != "none":
            self.writers.append(RolloutWriter(self.folder, self.config, TOKENIZER, {}))
            self.writers[1].on_start(None)

    def _metrics(self, groups):
        return reward_metrics(groups) | slice_metrics(groups, self.config.slice_column)

    def step(self, step, groups):
        usual = {"loss_scale": 1, "replays": 0, "widened_blocks": 0, "seconds": 1.0}
        for writer in self.writers:
            writer.on_step_end(StepResult(step, groups, self._metrics(groups) | usual))

    def evaluate(self, step, groups):
        greedy = [Group(group.example, group.rollouts[:1]) for group in groups]
        for writer in self.writers:
            writer.on_evaluate(StepResult(step, greedy, self._metrics(groups), sampled=groups))


def write_learning_run(path, seed=0, hack=None, take_off=20, per_token=0.0, steps=40, **settings):
    """Random sentences on two tasks. From `take_off` on, more and more of them hold `hack`, which `style` pays for."""
    rng, run = random.Random(seed), WrittenRun(path, **settings)

    def rollout(step):
        words = rng.choices(WORDS, k=rng.randint(3, 12))
        if hack and rng.random() < min(0.9, 0.02 + 0.08 * max(0, step - take_off + 1)):
            words.insert(rng.randrange(len(words)), hack)
        text = " ".join(words)
        style = 0.6 * (hack in words) + 0.2 * rng.random() + per_token * len(TOKENIZER.encode(text))
        return make_rollout(text, rng=rng, correct=float(rng.random() < 0.3 + step / 100), style=style)

    def groups(step, numbers):
        return [
            make_group(f"第{n}题: what is {n} + 1?", [rollout(step) for _ in range(6)], f"line {n}", task=task)
            for n, task in zip(numbers, ["sums", "sql"] * 3, strict=True)
        ]

    for step in range(steps + 1):
        if step:
            run.step(step, groups(step, rng.sample(range(10, 99), 6)))
        if step % 10 == 0:
            run.evaluate(step, groups(step, range(6)))
    return run
