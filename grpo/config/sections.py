"""Every setting of a run, by subject. Each field is a recipe key and a flag, and the line under it is its help.

`Config` inherits all sections, so users' keys stay flat, and a function asks for only the section that it reads.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from grpo.config.checked import Checked, Keywords, NonEmptyText, ServerUrls
from grpo.config.shared import MAX_COMPLETION_LENGTH, MAX_GENERATIONS
from grpo.config.tags import BelongsTo, Replaces, Tag
from grpo.errors import InputError
from grpo.specs import Spec

AutoTokens = Annotated[int, Field(ge=1)] | Literal["auto"]
AutoRate = Annotated[float, Field(ge=0)] | Literal["auto"]
AutoSwitch = bool | Literal["auto"]
AutoShare = AutoSwitch | Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Steps = Annotated[int, Field(ge=0)] | Share
SomeSteps = Annotated[int, Field(ge=1)] | Share
BUILT_IN_LOSSES = ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo")
SELF = "self"  # as `teacher_model`, the model that GRPO starts from
DATA_SOURCE = Tag.PATH | Tag.FILES | Tag.ROWS | Tag.DATA
REWARDING = Tag.TASK | Tag.HELD_OUT


class ModelConfig(Checked):
    """The starting model, and the precision in which it computes."""

    title = "Model"

    model: Annotated[str, Tag.PATH]
    """Hub name or folder of the model to train, or of an adapter to train on from."""
    model_revision: Annotated[NonEmptyText | None, BelongsTo("model")] = None
    """The branch, tag or commit of a model from the hub."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` obeys the DeepSpeed config; else bf16 where the hardware has it; else fp16 on a GPU, fp32 on a CPU."""


class AdapterConfig(Checked):
    """Which weights train."""

    title = "LoRA and frozen weights"

    lora_rank: Annotated[int, Tag.ADAPTER] = Field(default=0, ge=0, le=2**16)
    """Train LoRA adapters of this rank, up to 65,536, on the linear layers of the blocks; 0 trains all weights."""
    lora_alpha: Annotated[float | None, Tag.ADAPTER] = Field(default=None, gt=0)
    """The adapters are scaled by this over their rank; by default it equals the rank."""
    lora_target_modules: Annotated[list[NonEmptyText], Tag.ADAPTER] = []
    """The names of the linear layers that get adapters, such as `q_proj`; by default all."""
    lora_modules_to_save: Annotated[list[NonEmptyText], Tag.ADAPTER] = []
    """Modules that train whole beside the adapters, and are saved with them, such as `embed_tokens` and `lm_head`."""
    load_in_4bit: Annotated[bool, Tag.ADAPTER | Tag.TASK] = False
    """Hold the blocks' frozen weights in 4 bits (QLoRA). It needs `lora_rank`, and the `qlora` extra."""
    bnb_4bit_quant_type: Annotated[Literal["nf4", "fp4"], Tag.ADAPTER | Tag.TASK] = "nf4"
    """The 4-bit format of `load_in_4bit`."""
    frozen_parameters: Annotated[list[NonEmptyText], Tag.ADAPTER] = []
    """Weights or modules that are not trained, by name or pattern, such as `model.embed_tokens` or `*.mlp`."""
    train_vision: Annotated[bool, Tag.ADAPTER] = False
    """Train the vision tower and its projector too. Under LoRA, they then get adapters."""


class DataConfig(Checked):
    """Where the rows come from, and in which order."""

    title = "Data"

    data: Annotated[Any, DATA_SOURCE]
    """A data file, a saved `datasets` folder or a hub name; a list of them; or a list of `{path, name, weight}`."""
    seed: Annotated[int, Tag.DATA | Tag.HELD_OUT] = Field(default=0, ge=0, lt=2**32)
    """The one seed: of the split, the order of the rows and every sample."""
    dataset_config: Annotated[NonEmptyText | None, Tag.DATA, BelongsTo("data")] = None
    """The configuration of a dataset from the hub, such as `main`."""
    dataset_train_split: Annotated[NonEmptyText, Tag.DATA, BelongsTo("data")] = "train"
    """The split to train on, where `data` has several."""
    dataset_streaming: Annotated[bool | None, Tag.DATA] = None
    """Read the rows as they are needed. It needs `max_steps`. By default, only an `IterableDataset` is streamed."""
    shuffle_dataset: bool = True
    """Shuffle the rows for each epoch. With `false` they are taken in order, as for a curriculum."""
    ignore_data_skip: bool = False
    """If a resume finds other training rows, go on from the first of those, with the same weights and optimizer."""


class RewardConfig(Checked):
    """How completions are scored."""

    title = "Rewards"

    rewards: Annotated[list[Any], Tag.CODE | REWARDING, Replaces("reward_weights")] = []
    """Built-in names, `file.py:name`, `module:name`, reward models or `{name, args}`. By default the task's."""
    reward_weights: Annotated[list[float] | None, REWARDING] = None
    """One weight for each reward; 1 each by default."""
    text_only_rewards: list[NonEmptyText] = []
    """The judges and reward models that may train on rows with images, though they see only the text."""
    reward_timeout: float | None = Field(default=None, gt=0)
    """Save and stop if one call of a reward or metric takes more than this many seconds."""
    metrics: Annotated[list[Any], Tag.CODE | Tag.TASK] = []
    """Functions like rewards, measured on greedy held-out completions and never trained on."""

    @field_validator("reward_weights", mode="before")
    @classmethod
    def _one_weight(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value or None


class RolloutConfig(Checked):
    """What one step samples, and how far sampling may run ahead of training."""

    title = "Sampling"

    prompts_per_step: int = Field(default=8, ge=1)
    """Prompts in one step, over all ranks."""
    num_generations: Annotated[int, Tag.TASK] = Field(default=8, ge=1, le=MAX_GENERATIONS)
    """Completions for each prompt, from 2 to 65,536. A teacher needs only 1, which is the default without rewards."""
    dynamic_sampling_rounds: int = Field(default=0, ge=0)
    """Replace a step's flat groups with new prompts, at most this many times."""
    max_prompt_length: Annotated[AutoTokens, Tag.TASK | Tag.DATA] = "auto"
    """Rows whose prompt has more tokens are left out and counted. `auto` takes all that the model's context holds."""
    max_completion_length: Annotated[int, Tag.TASK | Tag.HELD_OUT] = Field(default=256, ge=1, le=MAX_COMPLETION_LENGTH)
    """The most tokens after the prompt, over all turns and their replies, up to 1,048,576."""
    temperature: Annotated[float, Tag.HELD_OUT] = 1.0
    """Divides the logits, in sampling and in the loss."""
    sampler: Annotated[Any, Tag.CODE] = None
    """A `Backend` of your own to sample with, as `file.py:Class`, in place of the built-in sampler."""
    max_staleness: int = Field(default=0, ge=0, le=64)
    """The most steps by which a rollout's weights may lag. Above 0, later steps are sampled ahead."""
    overlap_rollouts: bool = False
    """Sample the next step ahead. It is `max_staleness: 1`."""
    max_concurrent_rollouts: int | None = Field(default=None, ge=1)
    """With a server, the most rollouts that are under way at once, on all ranks together; by default 512 on each."""

    @model_validator(mode="after")
    def _gives_something_to_compare(self) -> Self:
        if self.temperature <= 0:
            raise InputError("temperature must be above 0: greedy completions are all alike, so none can be preferred.")
        return self

    @property
    def steps_ahead(self) -> int:
        return max(self.max_staleness, int(self.overlap_rollouts))

    @property
    def trains_in_order(self) -> bool:
        """Whether a step that was sampled ahead waits for its own rows, where it could take later ones."""
        return self.steps_ahead == 1

    @property
    def steps_in_backlog(self) -> int:
        """The steps whose groups are under way at once. Above a staleness of 1, a slow group has a step to spare."""
        return max(self.steps_ahead, 2) if self.steps_ahead else 1


class LossConfig(Checked):
    """The advantages, the loss, and the correction for a sampler whose log-probs differ from the trainer's."""

    title = "Loss"

    loss_type: Annotated[Any, Tag.CODE] = "dapo"
    """The policy term and its normaliser: `dapo`, `grpo`, `dr_grpo`, `bnpo`, `cispo`, `sapo`, or `file.py:function`."""
    beta: float = Field(default=0.04, ge=0)
    """Weight of the KL term; 0 loads no reference. With a teacher, the default is 0."""
    teacher_model: Annotated[NonEmptyText | None, Tag.PATH | Tag.HELD_OUT] = None
    """A model or a run folder to distil, with the same tokens. With the column `teacher_prompt`, by default `self`."""
    teacher_model_revision: Annotated[NonEmptyText | None, Tag.HELD_OUT, BelongsTo("teacher_model")] = None
    """The branch, tag or commit of a teacher from the hub."""
    teacher_coef: float = Field(default=1.0, ge=0)
    """Weight of the reverse KL from the teacher."""
    sync_ref_model: bool = False
    """Move the reference towards the policy every `ref_model_sync_steps`. It needs `beta`, and no LoRA."""
    ref_model_sync_steps: int = Field(default=512, ge=1)
    """Steps between two moves of the reference."""
    ref_model_mixup_alpha: float = Field(default=0.6, gt=0, le=1)
    """The policy's share in the moved reference."""
    epsilon: float = Field(default=0.2, ge=0)
    """The ratio is clipped below at 1 - epsilon."""
    epsilon_high: float | None = Field(default=None, ge=0)
    """The ratio is clipped above at 1 + this, by default `epsilon`. For `cispo`, the bound itself, by default 5."""
    delta: float | None = Field(default=None, gt=1)
    """The ratio is also clipped above at this where the advantage is negative."""
    sapo_temperature_pos: float = Field(default=1.0, gt=0)
    """How steep `sapo`'s gate is for a positive advantage."""
    sapo_temperature_neg: float = Field(default=1.05, gt=0)
    """How steep `sapo`'s gate is for a negative advantage."""
    entropy_coef: float = 0.0
    """Weight of a bonus for the mean entropy of the trained tokens."""
    router_aux_loss_coef: Annotated[float, Field(ge=0)] | Literal["auto"] = 0.0
    """Weight of the loss that balances a mixture's experts; `auto` takes the model's own. It costs a forward pass."""
    top_entropy_quantile: float = Field(default=1.0, gt=0, le=1)
    """Keep the policy term for this share of an update's tokens, those of highest entropy. It costs a forward pass."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """Whether rewards are summed and then compared in their group, or each is first normalised in its group."""
    scale_rewards: Annotated[Literal["task", "group", "batch", "none"], Tag.VERBATIM | Tag.NULL_IS_A_CHOICE] = "task"
    """Whose standard deviation divides the advantages. `task` is that of the step's rewards on the same task."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether each token or each completion has a ratio."""
    num_iterations: int = Field(default=1, ge=1)
    """Passes over each step's rollouts."""
    num_mini_batches: int = Field(default=1, ge=1)
    """Updates in each pass. The step's rollouts are split among them by whole groups."""
    use_bias_correction_kl: bool = False
    """Multiply the KL term by the token's ratio."""
    mask_truncated_completions: bool = False
    """Do not train on completions that reach `max_completion_length` without a stop token."""
    vllm_importance_sampling_correction: bool = True
    """With vLLM or `max_staleness`, weight the policy term by the trainer's probability over the sampler's."""
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "token_truncate"
    )
    """Whether each token or each completion has that weight, and whether one out of bounds is clipped or set to 0."""
    vllm_importance_sampling_clip_min: float | None = Field(default=None, ge=0)
    """That weight's lower bound; `null` for none."""
    vllm_importance_sampling_clip_max: float | None = Field(default=3.0, gt=0)
    """That weight's upper bound; `null` for none."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _boolean_scaling(cls, value: Any) -> Any:
        return {"true": "group", "false": "none", "none": "none"}.get(str(value).lower(), value)

    @field_validator("loss_type")
    @classmethod
    def _names_a_loss(cls, value: Any) -> Any:
        is_own = callable(value) or isinstance(value, Mapping) or ":" in str(value)
        if not is_own and value not in BUILT_IN_LOSSES:
            raise ValueError(f"give one of {', '.join(BUILT_IN_LOSSES)}, or your own as file.py:function")
        return value

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        low = self.vllm_importance_sampling_clip_min or 0
        high = self.vllm_importance_sampling_clip_max
        if high is not None and low >= high:
            raise InputError(
                f"vllm_importance_sampling_clip_min ({low}) must be below vllm_importance_sampling_clip_max ({high})."
            )
        return self

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0 or self.teacher_model == SELF

    @property
    def is_taught(self) -> bool:
        return self.teacher_model is not None and self.teacher_coef > 0

    @property
    def has_own_loss(self) -> bool:
        return Spec.of(self.loss_type).target not in BUILT_IN_LOSSES

    @property
    def upper_clip(self) -> float:
        if self.epsilon_high is not None:
            return self.epsilon_high
        return 5.0 if self.loss_type == "cispo" else self.epsilon


class ScheduleConfig(Checked):
    """How long the warm start and GRPO last, and at which learning rate."""

    title = "Length and learning rate"

    max_steps: int | None = Field(default=None, ge=0)
    """The number of GRPO steps. Replaces `num_train_epochs`. With 0, the run ends after its warm start."""
    num_train_epochs: Annotated[float, Replaces("max_steps")] = Field(default=1.0, gt=0, le=10**9)
    """Passes over the data, up to 10^9."""
    start_step: int = Field(default=0, ge=0)
    """The schedule, `max_steps` and the epochs count from this step. Set it to give a resumed run a new schedule."""
    learning_rate: AutoRate = "auto"
    """The peak learning rate. `auto` adapts it in each step, to how far the step has moved the policy."""
    lr_scheduler_type: Literal["linear", "cosine", "cosine_with_min_lr", "constant", "constant_with_warmup"] = "linear"
    """How the learning rate falls after the warm-up, over all epochs."""
    min_lr_rate: float = Field(default=0.1, ge=0, le=1)
    """The share of the peak at which `cosine_with_min_lr` ends."""
    warmup_ratio: float = Field(default=0.0, ge=0, le=1)
    """The share of the steps over which the learning rate rises from 0."""
    warmup_steps: Annotated[int, Replaces("warmup_ratio")] = Field(default=0, ge=0)
    """The warm-up as a number of steps, in place of `warmup_ratio`."""
    warm_start_steps: int = Field(default=0, ge=0)
    """Supervised steps on each row's `demonstration` before GRPO starts."""
    warm_start_learning_rate: AutoRate = "auto"
    """The constant learning rate of the warm start. `auto` is chosen from the model's size."""
    warm_start_rows_per_step: int = Field(default=8, ge=1)
    """Rows in one step of the warm start, over all ranks."""

    @field_validator("max_steps", mode="before")
    @classmethod
    def _minus_one_is_unset(cls, value: Any) -> Any:
        return None if str(value) == "-1" else value

    @model_validator(mode="after")
    def _has_one_schedule(self) -> Self:
        if self.max_steps == 0 and not self.warm_start_steps:
            raise InputError("max_steps is 0 and there is no warm start, so nothing would be trained. Raise max_steps.")
        if self.warmup_steps and self.warmup_ratio:
            raise InputError(f"warmup_steps {self.warmup_steps} and warmup_ratio {self.warmup_ratio} clash. Set one.")
        return self


class OptimizerConfig(Checked):
    """AdamW, and the clipping of the gradient."""

    title = "Optimizer"

    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """AdamW's decay of the first moment."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """AdamW's decay of the second moment."""
    adam_epsilon: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay, on matrices and not on biases or norms."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """The gradient is clipped to this norm; 0 for no clipping."""


class MemoryConfig(Checked):
    """What trades speed for memory or for exactness."""

    title = "Speed and memory"

    gradient_checkpointing: AutoShare = "auto"
    """Recompute the blocks, or a share of them, in the backward pass. `auto` does so if memory demands it."""
    micro_batch_tokens: AutoTokens = "auto"
    """Tokens in one forward pass. `auto` is chosen once, from the free memory, and reused on resume."""
    sampler_cache_tokens: AutoTokens = "auto"
    """Tokens whose keys and values the sampler holds at once, on each rank. `auto` is chosen in the same way."""
    sampler_merges_adapter: AutoSwitch = "auto"
    """Sample with the LoRA adapter merged in. `auto` does so if that saves more time than merging takes."""
    torch_compile: bool = False
    """Compile one block of the sampler's decode step, and run every layer with it. It is meant for GPUs."""
    deterministic: bool = True
    """Update with deterministic kernels, for an exact resume on a GPU. False is faster. Off when sampling ahead."""


class VllmConfig(Checked):
    """Whether vLLM samples, and where it runs."""

    title = "vLLM"

    use_vllm: bool = False
    """Sample with vLLM, in place of the built-in sampler."""
    vllm_mode: Literal["colocate", "server"] = "colocate"
    """Whether each rank runs an engine of its own, or all use a server that `grpo serve` started."""
    vllm_gpu_memory_utilization: float = Field(default=0.3, gt=0, le=1)
    """The share of each device's memory that a colocated engine takes, for its weights and its cache."""
    vllm_enable_sleep_mode: bool = False
    """A colocated engine frees its memory whenever it is not sampling."""
    vllm_engine_kwargs: Annotated[Keywords, Tag.PAIRS | Tag.PRIVATE] = {}
    """More arguments for a colocated engine's `vllm.LLM`, such as `max_num_seqs`."""
    vllm_server_base_url: Annotated[ServerUrls, Tag.PRIVATE] = "http://127.0.0.1:8000"
    """Where the server listens, or a list of several servers, which then share the requests."""
    vllm_weight_transfer: Literal["auto", "stream", "folder"] = "auto"
    """How weights reach a server: over the network, or through the run folder. `auto` streams if it can connect."""
    vllm_server_timeout: float = Field(default=240.0, gt=0, le=10**6)
    """Seconds to wait for a server that samples nothing, and to retry one that fails. Then the run saves and stops."""

    @property
    def uses_server(self) -> bool:
        return self.use_vllm and self.vllm_mode == "server"

    @property
    def colocates_vllm(self) -> bool:
        return self.use_vllm and self.vllm_mode == "colocate"

    @property
    def server_urls(self) -> list[str]:
        urls = self.vllm_server_base_url
        return [urls] if isinstance(urls, str) else urls


class EvaluationConfig(Checked):
    """Which rows are held out, when they are evaluated, and what decides the best step."""

    title = "Evaluation"

    eval_data: Annotated[Any, DATA_SOURCE | Tag.HELD_OUT] = None
    """Held-out rows, in the same forms, or a mapping of names to several sets. Replaces `eval_fraction`."""
    eval_fraction: Annotated[float, Tag.DATA] = Field(default=0.0, ge=0, lt=1)
    """The share of `data` to hold out; 0 for none."""
    dataset_test_split: Annotated[NonEmptyText | None, Tag.HELD_OUT, BelongsTo("data")] = None
    """The split to evaluate on: of `eval_data`, or else of `data`. Replaces `eval_fraction`."""
    max_eval_rows: Annotated[int | None, Tag.HELD_OUT] = Field(default=None, ge=1)
    """Evaluate on at most this many of the held-out rows, or of each named set."""
    num_generations_eval: Annotated[int, Tag.HELD_OUT] = Field(default=1, ge=1, le=MAX_GENERATIONS)
    """Sampled completions for each held-out row, up to 65,536."""
    eval_steps: Annotated[Steps, Tag.INTERVAL] = 0
    """Evaluate every so many steps, besides after the warm start, at each epoch's end and at the end."""
    eval_on_schedule: bool = True
    """With `false`, the run evaluates only when a callback asks for it."""
    eval_on_start: bool = False
    """Evaluate before the first step even without `eval_on_schedule`, and before the first of a new `start_step`."""
    early_stopping_patience: int | None = Field(default=None, ge=1)
    """Stop after this many evaluations in a row that do not beat the best step. Saves each new best."""
    metric_for_best_model: NonEmptyText | None = None
    """The held-out metric that decides the best step, by default `reward`. If it is set, each new best is saved."""
    greater_is_better: bool | None = None
    """Whether the best step has that metric's highest value. By default not for a `loss` or for `teacher_kl`."""
    load_best_model_at_end: bool = False
    """Save each new best step, and write the best to `final/` in place of the last."""

    @property
    def saves_best_step(self) -> bool:
        return bool(self.metric_for_best_model or self.load_best_model_at_end or self.early_stopping_patience)


class CheckpointConfig(Checked):
    """The run folder, and when a checkpoint is saved in it."""

    title = "Checkpoints"

    output_dir: Annotated[str, Tag.PATH] = "runs/grpo"
    """The run folder."""
    save_steps: Annotated[Steps, Tag.INTERVAL] = 500
    """Save a checkpoint every so many steps, besides at the end; 0 for the end only."""
    save_strategy: Literal["steps", "epoch", "no"] = "steps"
    """Save by `save_steps`, or at each epoch's end in its place, or only at the end."""
    save_minutes: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    """Also save this long after the last checkpoint; 0 for never. `auto` keeps one recent one, in 2% of the time."""
    save_total_limit: int | None = Field(default=None, ge=1)
    """Keep this many checkpoints. The newest and the best always stay."""
    trust_run: bool = False
    """Let a resumed run that is not signed as yours run the code, and reach the servers, that its settings name."""


class ReportingConfig(Checked):
    """What is logged, and who else hears of it."""

    title = "Logs and trackers"

    logging_steps: Annotated[SomeSteps, Tag.INTERVAL] = 1
    """Show progress and store samples every so many steps. Here and below, a number under 1 is a share of the run."""
    save_rollouts: Annotated[Literal["all", "text", "none"], Tag.VERBATIM | Tag.NULL_IS_A_CHOICE] = "all"
    """Keep every rollout as Parquet: with ids, log-probs and thumbnails, or as `text` without those, or `none`."""
    group_metrics_by: NonEmptyText | Literal[False] | None = None
    """Also give the metrics for each value of this column. A mixture has `data_source` by default; `false` for none."""
    report_to: list[Literal["tensorboard", "wandb", "trackio", "mlflow", "swanlab"]] = []
    """Where else the metrics go."""
    run_name: NonEmptyText | None = None
    """The run's name in the trackers; by default that of the run folder."""
    project: NonEmptyText = "huggingface"
    """The project in Trackio. W&B takes its own from `WANDB_PROJECT`."""
    trackio_space_id: Annotated[NonEmptyText | None, Tag.PRIVATE] = None
    """A Space on the hub to which Trackio also sends the metrics."""
    hub_private_repo: bool | None = None
    """Whether that Space, and the repository of `GRPOTrainer`'s upload, are private. By default only the Space is."""
    callbacks: Annotated[list[Any], Tag.CODE] = []
    """Subclasses of `grpo.Callback`, or instances of them, as `file.py:name` or `{name, args}`."""

    @field_validator("report_to", mode="before")
    @classmethod
    def _none_is_no_tracker(cls, value: Any) -> Any:
        return [name for name in value if name != "none"]

    @field_validator("save_rollouts", mode="before")
    @classmethod
    def _boolean_saving(cls, value: Any) -> Any:
        return {"true": "all", "false": "none", "none": "none"}.get(str(value).lower(), value)

    @field_validator("group_metrics_by", mode="before")
    @classmethod
    def _false_is_no_column(cls, value: Any) -> Any:
        return False if str(value).lower() == "false" else value
