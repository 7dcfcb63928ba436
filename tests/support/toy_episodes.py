"""A random model that calls tools by chance, and what it plays against. Tests name these as `file.py:name`."""

import json
import string
import time
from pathlib import Path

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import grpo

TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>a{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def save_caller(folder, family="llama", **settings):
    """Some of its tokens spell a whole call, and several end a turn."""
    from tests.support.tiny import make_lm

    calls = [call("add", a=a, b=1) for a in range(5)] + [call("other"), "<tool_call>{</tool_call>"]
    stops = ["</s>", *(f"</s{n}>" for n in range(19))]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate([*stops, "<s>", *string.printable, *calls])}, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens([*stops, "<s>"])
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE).save_pretrained(folder)
    lm = make_lm(family, vocab_size=core.get_vocab_size(), initializer_range=0.1, **settings)
    lm.generation_config.eos_token_id = list(range(len(stops)))
    lm.save_pretrained(folder)
    return str(folder)


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: The other.
    """
    time.sleep(0.003 * (4 - a % 5))  # so that calls end in another order than they began
    return a + b


class Chatty:
    """It replies until the model has had from 1 to 4 turns."""

    def reset(self, n, **_):
        self.replies, self.most = 0, n % 4
        return f"({n})"

    def user_turn(self, messages):
        self.replies += 1
        return f"no{len(messages[-1]['content'])}" if self.replies <= self.most else None

    def get_reward(self):
        return self.replies / 10


class BreaksAtTheThirdReset(Chatty):
    resets = 0

    def reset(self, **row):
        self.resets += 1
        if self.resets > 2:
            raise OSError("the container is gone")
        return super().reset(**row)


def drawn_sum(completion_ids, completion_mask, environments, prompts):
    assert all(prompt[-1]["content"].endswith(")") for prompt in prompts)
    rows = zip(completion_ids, completion_mask, environments, strict=True)
    return [sum(map(int.__mul__, ids, mask)) % 11 + own.most for ids, mask, own in rows]


class RecordEpisodes(grpo.Callback):
    def on_start(self, info):
        self.folder = Path(info.config.output_dir)

    def on_step_end(self, result):
        groups = [[vars(rollout) for rollout in group.rollouts] for group in result.groups]
        (self.folder / "groups.json").write_text(json.dumps(groups))
