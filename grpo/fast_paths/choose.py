"""The one place that turns fast paths on. All ranks take the same ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from grpo.data.chat import PromptBuilder
from grpo.errors import ImageError, InputError, first_line
from grpo.fast_paths import checks, image_checks
from grpo.model.excerpt import Excerpt
from grpo.model.language_model import LanguageModel
from grpo.model.packed import flash_attention
from grpo.model.packed.mixers import DELTA_RULE, avoid_recurrence_kernels
from grpo.model.vision.features import Vision
from grpo.runtime.triton_support import triton_problem
from grpo.runtime.world import World
from grpo.sampling.builtin.settings import SamplerSettings

# The paths, and what a run does without each.
FALLBACKS = {
    "packs": "This model takes the plain padded path, which is slower",
    "flash": "Training computes attention in tiles, which is slower for long sequences",
    "fused_update": "Training does not fuse its norms, RoPE and SwiGLU, which is slower",
    "recurrence_kernels": "Recurrent layers train in plain PyTorch, which is slow and takes more memory than planned",
    "chunked_head": "It holds whole logits, which takes more memory",
    "left_padding": "Only prompts of equal length are sampled together",
    "stock_cache": "The sampler reads each sequence again for every token, which is far slower",
    "paged": "This model takes the padded sampler, which is slower",
    "decode_kernel": "The sampler copies its KV cache for every token, which is slower for long sequences",
    "fused_layers": "The sampler does not fuse its norms, RoPE and SwiGLU, which is slower",
    "joined_projections": "The sampler does not join its projections",
    "state_kernel": "The sampler copies its recurrent states for every token, which is slower",
    "compiled": "The sampler is not compiled",
    "cuda_graphs": "The sampler runs without CUDA graphs, which is slower",
    "deterministic": "Updates are not deterministic, so a resumed run may differ by rounding",
}
TRITON_PATHS = ("fused_update", "decode_kernel", "state_kernel", "fused_layers")
NO_IMAGES = "cannot be shown images. Its processor's settings do not fit it, or it takes them in an unknown way"
LACKS_FLA = (
    "Warning: this model's linear attention runs in plain PyTorch, which is much slower on a GPU. Install its kernels "
    "with `pip install flash-linear-attention`."
)


class PathChooser:
    """The chooser of a model's fast paths. Call `on_host` before the model is changed or moved, then `on_device`.

    The sampler's checks run the whole model, as the sampler will. All others run only its `excerpt`.
    """

    def __init__(self, model: LanguageModel, tokenizer: Any, world: World) -> None:
        self.model = model
        self.ids = checks.probe_ids(tokenizer)
        self.world = world
        self.excerpt = Excerpt(model)
        self.failures: dict[str, str] = {}  # by path, why it is not taken

    def on_host(self, max_length: int) -> None:
        """Choose the excerpt, and check in fp32 whether packs and the chunked output layer compute this model."""
        model = self.model
        excerpt_runs = False
        with suppress(Exception):  # a kept block may need what a block that is left out makes
            excerpt = Excerpt.of(model)
            with excerpt.alone():
                checks.check_forward(model, self.ids)
                excerpt_runs = True
        if all(self.world.gather(excerpt_runs)):
            self.excerpt = excerpt
        with self.excerpt.alone():
            model.use_packs(self._passes("packs", checks.check_architecture, max_length))
            model.chunks_head = model.packed or self._passes("chunked_head", checks.check_chunked_head)

    def on_device(
        self, settings: SamplerSettings, *, compiled: bool, cuda_graphs: bool, trains: bool
    ) -> SamplerSettings:
        """Choose all remaining paths, for a model that is unsharded and in the run's precision."""
        self.for_forward_passes(trains=trains)
        return self.for_sampling(settings, compiled=compiled, cuda_graphs=cuda_graphs)

    def for_forward_passes(self, *, trains: bool) -> None:
        """Choose how log-probs are computed. Only the excerpt's weights need to be unsharded."""
        model = self.model
        with self.excerpt.alone():
            if trains:
                self.check_recurrence_kernels()
            if model.packed and trains:  # the sampler's check covers the packs of its prefill
                self.check_packs()
            if model.packed:
                self.check_flash()
                self.check_fused_update(trains=trains)
                return
            # These checks run on the device, since a model's own kernels may run nowhere else.
            self._require("does not run as a causal language model on text", checks.check_causal)
            if trains:
                self._require("cannot be trained, since its backward pass fails", checks.check_backward)

    def for_images(self, prompts: PromptBuilder, *, is_needed: bool, trains: bool = False) -> None:
        """Let the model see images. The tower and the excerpt must be unsharded.

        Unless `is_needed`, a failed check raises only once an image arrives, from a tool or a stream.
        """
        model = self.model
        self._prompts = prompts
        self._needs_images = is_needed
        with self._or_without_images():
            vision = self.world.together(lambda: Vision(model.lm, prompts.image_processor, trains=trains))
            model.vision = vision
            with self.excerpt.alone():
                self._require(NO_IMAGES, image_checks.check_images, vision)
                if model.packed:
                    model.use_packs(self._passes("packs", image_checks.check_packed_images, vision))

    def check_sampled_images(self, settings: SamplerSettings) -> None:
        vision = self.model.vision
        if vision:
            with self._or_without_images():
                self._require(NO_IMAGES, image_checks.check_sampled_images, vision, settings)

    @contextmanager
    def _or_without_images(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self._needs_images:
                raise ImageError(str(error)) from None
            self.model.vision = None
            self._prompts.image_refusal = str(error)

    def for_sampling(self, settings: SamplerSettings, *, compiled: bool, cuda_graphs: bool) -> SamplerSettings:
        """Try each of the sampler's paths on top of those that passed. The whole model must be unsharded."""
        on_gpu = self.model.device.type != "cpu"
        if self.model.packed:
            settings = self.with_path("paged", settings)
        if not settings.paged:
            return self.with_left_padding(settings)
        if on_gpu:
            for path in self.gpu_paths():
                settings = self.with_path(path, settings)
        if compiled:
            settings = self.with_path("compiled", settings)
        if cuda_graphs and on_gpu:
            settings = self.with_path("cuda_graphs", settings)
        return settings

    def gpu_paths(self) -> list[str]:
        """Return the paged sampler's paths that a GPU tries before graphs."""
        return ["decode_kernel", *["state_kernel"] * self.model.has_states, "fused_layers", "joined_projections"]

    def check_recurrence_kernels(self) -> None:
        model = self.model
        may_run_kernels = model.recurrences and model.device.type != "cpu"
        if may_run_kernels and not self._passes("recurrence_kernels", checks.check_backward):
            avoid_recurrence_kernels(model.lm)

    def check_packs(self) -> None:
        self.model.use_packs(self._passes("packs", checks.check_packs))

    def check_flash(self) -> None:
        has_kernel = flash_attention.has_flash(self.model.device)
        self.model.uses_flash = has_kernel and self._passes("flash", checks.check_flash)

    def check_fused_update(self, *, trains: bool) -> None:
        model = self.model
        if model.device.type == "cpu":
            return
        model.fuse_layers(is_on=trains)
        if trains:
            model.fusion.is_on = self._passes("fused_update", checks.check_packs)

    def with_left_padding(self, settings: SamplerSettings) -> SamplerSettings:
        """Return the padded sampler's settings: with left padding, or else without, or else without a cache too."""
        left_padded = replace(settings, left_padding=True)
        if self._passes("left_padding", checks.check_padded_sampler, left_padded):
            return left_padded
        if self._passes("stock_cache", checks.check_padded_sampler, settings):
            return settings
        return replace(settings, stock_cache=False)

    def with_path(self, path: str, settings: SamplerSettings) -> SamplerSettings:
        """Return `settings` with one more of the sampler's paths on, if it passes its check."""
        faster = replace(settings, **{path: True})
        return faster if self._passes(path, checks.check_sampler, faster) else settings

    def can_be_deterministic(self) -> bool:
        with self.excerpt.alone():
            return self.model.device.type == "cpu" or self._passes("deterministic", checks.check_deterministic)

    def fallbacks(self) -> list[str]:
        """Return a line for the log about each path that is not taken."""
        lines = [f"{FALLBACKS[path]}: {failure}." for path, failure in self.failures.items()]
        if DELTA_RULE in self.model.recurrences and self.model.device.type != "cpu" and not find_spec("fla"):
            lines.append(LACKS_FLA)
        return lines

    def _require(self, complaint: str, check: Callable[..., None], *arguments: Any) -> None:
        if not self._passes(complaint, check, *arguments):
            raise InputError(f"{type(self.model.lm).__name__} {complaint}: {self.failures.pop(complaint)}.")

    def _passes(self, path: str, check: Callable[..., None], *arguments: Any) -> bool:
        """Run a check on every rank. If it fails on any, record the reason under `path`."""
        failure = None
        try:
            check(self.model, self.ids, *arguments)
        except Exception as error:  # model code and kernels may fail in any way on what they were not written for
            failure = first_line(error).rstrip(".")
            if path in TRITON_PATHS:  # Triton's own error may only quote the compiler's command
                failure = triton_problem() or failure
        failure = self.world.first(failure)
        if failure:
            self.failures[path] = failure
        return not failure
