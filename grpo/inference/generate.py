"""Complete a prompt, greedily."""

from grpo.data.prompts import PromptBuilder
from grpo.hardware import local_device
from grpo.model.loading import cast_weights, load_weights, open_model
from grpo.model.probe import choose_path
from grpo.sampling.rollout import Request, SamplingOptions
from grpo.sampling.sampler import sample
from grpo.ui.console import printable


def generate_command(model: str, prompt: str, max_completion_length: int) -> None:
    files = open_model(model)
    prompts, loaded = PromptBuilder(files), load_weights(files.folder)
    request = Request(prompts.encode([{"role": "user", "content": prompt}]), draw=0)
    choose_path(loaded, files.tokenizer, len(request.prompt_ids) + max_completion_length)
    cast_weights(loaded, loaded.head.weight.dtype, local_device())
    options = SamplingOptions(1, max_completion_length, prompts.stop_ids, temperature=0)
    print(printable(prompts.decode(sample(loaded, [request], options)[0][0].completion_ids)))
