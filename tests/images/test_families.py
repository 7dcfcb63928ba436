"""Each family's gradient and sampler against transformers' own forward pass."""

from dataclasses import replace

import pytest
import torch

from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of, with_images
from grpo.errors import ImageError
from grpo.fast_paths.choose import PathChooser
from grpo.model.loading import open_model
from grpo.model.packed import pack_attention
from grpo.model.packed.packing import pack_samples
from grpo.model.vision import features as vision
from grpo.sampling.builtin.sampler import decode
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import Request, Sample, SamplingParams
from tests.support.launch import ALONE
from tests.support.vision_models import IDS, MARKS, VLMS, make_processor, make_vlm, picture, stock_logprobs

# Two images of one size behind the same words, no image, and two images of other shapes.
IMAGES = [[picture(0)], [picture(1)], [], [picture(2, (16, 40)), picture(0)]]
COMPLETIONS = [tuple(IDS[letter] for letter in word) for word in ("two", "twelve")]
TWO_WAY = {"gemma3": {0, 1}, "gemma4": {0, 2}}


def messages(images):
    return [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": "how many?"}]}]


def load(folder, trains=False, lm_change=lambda lm: None):
    files = open_model(folder)
    model, prompts = files.load(), PromptBuilder(files)
    lm_change(model.lm)
    paths = PathChooser(model, files.tokenizer, ALONE)
    paths.on_host(max_length=512)
    paths.for_images(prompts, is_needed=True, trains=trains)
    assert model.packed, paths.fallbacks()
    return model, prompts


def prompt_of(prompts, images):
    row = with_images("row", {"prompt": [{"role": "user", "content": "how many?"}], "images": images}, has_tower=True)
    token_ids = prompts.encode_row(row)
    return token_ids, prompts.place_images(token_ids, images_of(row))


def samples_of(prompts):
    placed = [prompt_of(prompts, images) for images in IMAGES]
    return [Sample(ids, own, (True,) * len(own), images=images) for ids, images in placed for own in COMPLETIONS]


@pytest.mark.parametrize("model_type", VLMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_a_model_in_half_precision_passes_the_checks(saved, model_type, dtype):
    model, _ = load(saved(model_type), lm_change=lambda lm: [setattr(w, "data", w.to(dtype)) for w in lm.parameters()])
    assert model.vision


@pytest.mark.parametrize("model_type", VLMS)
@pytest.mark.parametrize(("packed", "trains"), [(True, False), (True, True), (False, True)])
def test_the_gradient_is_that_of_transformers(saved, monkeypatch, model_type, packed, trains):
    monkeypatch.setattr(pack_attention, "CPU_TILE_TOKENS", 5)  # so that tiles end inside images
    (model, prompts), lm, processor = (
        load(saved(model_type), trains),
        make_vlm(model_type),
        make_processor(model_type, saved(model_type)),
    )
    model.use_packs(packed)
    cases = [(images, completion) for images in IMAGES for completion in COMPLETIONS]
    stock = torch.cat([stock_logprobs(lm, processor, messages(images), images, own) for images, own in cases])
    ours = model(samples_of(prompts), 1.0)[0]
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    assert (stock[:9] - stock[9:18]).abs().max() > 0.01, "the two images must matter"

    advantages = torch.randn(len(ours), generator=torch.Generator().manual_seed(0))
    ((ours + stock) @ advantages).backward()
    tower = {name for name, weight in model.lm.named_parameters() if "vis" in name and weight.grad is not None}
    assert bool(tower) == trains
    for name, weight in model.lm.named_parameters():
        if weight.grad is not None or (trains and lm.get_parameter(name).grad is not None):
            torch.testing.assert_close(weight.grad, lm.get_parameter(name).grad, atol=5e-4, rtol=1e-3, msg=name)


SAMPLERS = {
    "paged": SamplerSettings(paged=True),
    "preempted": SamplerSettings(paged=True, cache_tokens=16, prefill_tokens=16),
    "padded": SamplerSettings(left_padding=True),
    "no cache": SamplerSettings(stock_cache=False),
}


@pytest.mark.parametrize("model_type", VLMS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@torch.no_grad()
def test_the_samplers_log_probs_are_those_of_transformers(saved, model_type, sampler):
    (model, prompts), lm, processor = (
        load(saved(model_type)),
        make_vlm(model_type),
        make_processor(model_type, saved(model_type)),
    )
    placed = [prompt_of(prompts, images) for images in IMAGES for _ in range(2)]
    requests = [Request(ids, 4, (index,), images=images) for index, (ids, images) in enumerate(placed)]
    params = SamplingParams(stop_ids=tuple(IDS[mark] for mark in MARKS))  # transformers refuses a sampled placeholder
    for index, sequence in enumerate(decode(model, requests, params, SAMPLERS[sampler])):
        images, length = IMAGES[index // 2], len(sequence.sampled) - sequence.has_stopped
        if length:
            stock = stock_logprobs(lm, processor, messages(images), images, sequence.completion_ids[:length])
            torch.testing.assert_close(torch.tensor(sequence.logprobs[:length]), stock, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", VLMS)
def test_only_gemma_attends_both_ways_inside_an_image(saved, model_type):
    assert load(saved(model_type))[0].vision.two_way_layers == TWO_WAY.get(model_type, set())


def test_a_groups_image_is_shared_and_two_images_are_not(saved):
    first, same, other = samples_of(load(saved("idefics3"))[1])[:3]
    assert first.prompt_ids == other.prompt_ids
    paths, start = pack_samples([first, same, other]).paths, first.images[0].positions[0]
    assert paths[0][: len(first.prompt_ids)] == paths[1][: len(first.prompt_ids)]
    assert set(paths[0]) & set(paths[2]) == set(paths[0][:start])


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl"])
def test_a_sampled_placeholder_is_a_token_like_any_other(saved, model_type):
    model, prompts = load(saved(model_type))
    sample = samples_of(prompts)[0]
    sample = replace(sample, completion_ids=(prompts.image_processor.placeholder_id,) * 3)
    packed = model(samples := [sample], 1.0)[0]
    model.use_packs(False)
    torch.testing.assert_close(packed, model(samples, 1.0)[0])


def test_the_cache_is_bounded_and_keeps_what_was_last_asked_for(saved, monkeypatch):
    model, prompts = load(saved("idefics3"))
    images = [prompt_of(prompts, [picture(seed)])[1][0] for seed in range(8)]
    size = next(iter(model.vision.encode(images[:1]).values())).nbytes
    monkeypatch.setattr(vision, "CACHE_BYTES", 3 * size)
    for image in images:
        model.vision.encode([image])
    assert list(model.vision.cache) == [image.digest for image in images[-3:]]
    model.vision.encode(images[:5])
    model.vision.encode(images[:1])
    assert set(model.vision.cache) == {image.digest for image in images[:5]}


def test_a_model_that_takes_images_in_another_way_is_refused(saved):
    def scale_the_features(lm):
        merge = lm.model.inputs_merger
        lm.model.inputs_merger = lambda **kwargs: 2 * merge(**kwargs)

    with pytest.raises(ImageError, match="cannot be shown images.*log-probs differ"):
        load(saved("idefics3"), lm_change=scale_the_features)
