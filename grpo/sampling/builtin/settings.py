"""The built-in sampler's budgets and fast paths."""

from dataclasses import dataclass

MAX_SEQUENCES = 512  # sequences decoded at once, however large the KV cache: each holds several copies of its logits


@dataclass(frozen=True)
class SamplerSettings:
    """The built-in sampler's settings. Fast paths are off until grpo/fast_paths has checked them and turned them on."""

    cache_tokens: int = 16384
    prefill_tokens: int = 2048
    merges_adapter: bool = False  # for each sampling phase
    max_sequences: int = MAX_SEQUENCES  # that the paged decoder runs at once
    paged: bool = False  # the paged decoder runs, and not the padded one
    left_padding: bool = False  # the padded decoder batches prompts of unequal length
    stock_cache: bool = True  # the padded decoder uses the model's own cache; otherwise it reruns the whole sequence
    decode_kernel: bool = False  # on a GPU, attention reads the KV cache in place
    fused_layers: bool = False
    compiled: bool = False
    cuda_graphs: bool = False
    joined_projections: bool = False
    state_kernel: bool = False  # on a GPU, a hybrid's recurrent states are updated in place
    keeps_addresses: bool = False  # on ZeRO-3, the gathered weights' memory is kept, and with it the CUDA graphs
