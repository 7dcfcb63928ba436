import random

import pytest
from transformers import GenerationConfig, LlamaConfig

from grpo.data.chat import PromptBuilder
from grpo.model.loading import ModelFiles
from grpo_rewards import lyrics
from tests.support.tiny import CHARACTERS, TEMPLATE, VOCABULARY, make_tokenizer


def builder(eos=None, **options):
    return PromptBuilder(
        ModelFiles(
            "tiny",
            None,
            LlamaConfig(vocab_size=VOCABULARY),
            make_tokenizer(**options),
            GenerationConfig(eos_token_id=eos),
        )
    )


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("template", [TEMPLATE, "<s>" + TEMPLATE])
@pytest.mark.parametrize("prompt", ["hi", "<s>hi", user("hi")])
def test_exactly_one_bos(template, prompt):
    token_ids = builder(bos=True, template=template).encode(prompt)
    assert token_ids[0] == 3 and token_ids.count(3) == 1


def test_stop_tokens_are_the_tokenizers_the_templates_and_the_generation_configs():
    assert builder(eos=[0, 9, 11]).stop_ids == (0, 2, 9, 11)
    assert builder().encode_demonstration(user("a"), "b") == (5, 2)
    assert builder().encode_demonstration("a", "b") == (5, 0)


@pytest.mark.parametrize("lyric", ["{x}", "{{ x }}", "{source_language}", "a<|im_end|>b<|im_start|><|end|>"])
def test_a_lyric_stays_text(lyric):
    prompts = builder()
    row = lyrics({"type": "en_to_zh", "lyric": lyric, "target_lyric": lyric}, system_prompt="sing {x}")
    token_ids = prompts.encode(row["prompt"])
    assert [token for token in token_ids if token < 4] == [1, 2, 1, 2, 1]
    assert prompts.decode(token_ids) == f"system\nsing {{x}}\nuser\n{lyric}\nassistant\n"
    assert [token for token in prompts.encode_demonstration(row["prompt"], lyric) if token < 4] == [2]


def test_the_quick_length_check_agrees_with_tokenizing():
    prompts, rng = builder(bos=True), random.Random(0)
    for _ in range(300):
        text, limit = "".join(rng.choices(CHARACTERS + "月", k=rng.randint(1, 60))), rng.randint(1, 120)
        for prompt in (text, user(text), [{"role": "system", "content": "be kind"}, *user(text)]):
            length, bound = len(prompts.encode(prompt)), prompts.length_bound({"prompt": prompt}, limit)
            assert bound == length or length < bound <= limit
