"""Check and decide all that can be settled before the model loads."""

import math
from dataclasses import dataclass, replace
from datetime import datetime

import xxhash

from grpo.checkpoint.format import RunRecord, starting_model
from grpo.config.recipe import Config, RunConfig
from grpo.config.resolve import Settings
from grpo.config.trust import signing_warnings
from grpo.data.chat import COMMON_TAGS, PromptBuilder
from grpo.data.dataset import Data, has_old_rules, load_data
from grpo.data.lengths import room_for_prompts
from grpo.data.messages import is_demonstration
from grpo.data.task import NO_REWARD, with_default_rewards
from grpo.engine.layout import Layout, plan_layout
from grpo.errors import InputError
from grpo.memory.advice import memory_warnings
from grpo.memory.choose import with_choices
from grpo.memory.estimate import Estimate
from grpo.memory.model_size import model_size
from grpo.memory.target import Target
from grpo.memory.workload import Workload
from grpo.model.adapters.settings import (
    adapter_warnings,
    check_adapter_settings,
    refuse_idle_layer_names,
    with_adapter_settings,
)
from grpo.model.experts import aux_loss_coef
from grpo.model.loading import ModelFiles, open_model, read_chat_template
from grpo.objective.loss import try_term
from grpo.objective.schedule import intervals_in_steps, total_steps
from grpo.objective.terms import PolicyTerm, load_term
from grpo.reporting.callback import Callback, load_callback
from grpo.rollout.environments import load_environments
from grpo.rollout.episodes import written_group
from grpo.rollout.multi_turn import MultiTurn
from grpo.rollout.rewards import Scorer, reward_scorer
from grpo.runtime.hardware import unused_gpu_warning
from grpo.runtime.world import World
from grpo.sampling.backend import Backend
from grpo.sampling.choose import backend_for
from grpo.specs import Spec
from grpo.training.warm_start import check_demonstrations
from grpo.types import Example, Group, Ids


@dataclass(frozen=True)
class Plan:
    """All that is settled before the model loads."""

    config: RunConfig
    settings: Settings  # the same as they are stored, with the DeepSpeed config
    backend: Backend
    warnings: list[str]
    files: ModelFiles
    record: RunRecord
    prompts: PromptBuilder
    multi_turn: MultiTurn | None
    data: Data
    rewards: Scorer
    metrics: Scorer
    term: PolicyTerm
    callbacks: list[Callback]  # the user's, on rank 0 only
    layout: Layout
    total_steps: int
    memory: Estimate
    memory_warnings: list[str]
    first_prompt_ids: Ids

    @property
    def corrects_sampler(self) -> bool:
        return self.config.vllm_importance_sampling_correction and not self.backend.runs_the_policy

    @property
    def may_show_images(self) -> bool:
        return self.data.has_images or self.may_train_on_images

    @property
    def may_train_on_images(self) -> bool:
        """Whether the table holds images, or a tool or a stream may bring some."""
        is_open = self.multi_turn is not None or not self.data.source.size
        return self.data.table.largest_image is not None or (is_open and not self.prompts.image_refusal)

    def describe(self) -> list[str]:
        config, rows = self.config, self.data.source.size
        offload = ", optimizer offloaded" if self.layout.offloads_optimizer else ""
        warm = f"{config.warm_start_steps} warm-start steps, then " if config.warm_start_steps else ""
        prompts, device = min(config.prompts_per_step, rows or math.inf), self.memory.target.device
        epoch = f" ({math.ceil(rows / prompts)} to an epoch)" if rows else ""
        updates = f", in {config.num_mini_batches} mini-batches" if config.num_mini_batches > 1 else ""
        checkpointing = ", gradient checkpointing" if config.gradient_checkpointing else ""
        each = f"each of {prompts} prompts and {prompts * config.num_generations} completions{updates}"
        steps = f"{self.total_steps} GRPO steps{epoch}, {each}" if self.total_steps else "no GRPO steps"
        trained = " (measured on training rows, not held out)" if self.data.evaluates_on_trained_rows else ""
        lines = [
            f"Model: {config.model}" + (f", with LoRA of rank {config.lora_rank}" if config.lora_rank else ""),
            f"Engine: {config.precision}, ZeRO stage {self.layout.stage}{offload}, {self.memory.target.ranks} rank(s) "
            f"on {device.type}, micro-batches of {config.micro_batch_tokens} tokens{checkpointing}",
            f"Sampler: {self.backend.describe()}",
            f"Rows: {rows or 'a stream'} to train on, {len(self.data.held_out)} to evaluate on{trained}",
            f"Steps: {warm}{steps}",
            f"Rewards: {', '.join(f'{name} x {weight:g}' for name, weight in self.rewards.weights.items())}",
            f"Run folder: {config.output_dir}",
        ]
        if self.multi_turn:
            lines.insert(-2, f"Episodes: {self.multi_turn.environments.describe()}")
        if image := self.data.table.largest_image:
            tokens = self.prompts.image_processor.expansion(image).placeholders
            lines.insert(
                4, f"Images: up to {tokens} tokens each; the tower {'trains' if config.train_vision else 'is frozen'}"
            )
        if method := self.files.quantization:
            lines.insert(1, f"Weights: dequantized from {method}, so final/ will hold them in {config.precision}")
        if config.precision == "fp16" and device.type == "cpu":
            lines.append("Warning: fp16 is very slow on a CPU. It is here to reproduce failures, with small models.")
        if warning := unused_gpu_warning(device):
            lines.append(f"Warning: {warning}")
        return lines + [f"Warning: {warning}" for warning in self.warnings] + self.layout.notes + self.data.notes


def trial_group(example: Example, prompts: PromptBuilder, multi_turn: MultiTurn | None, size: int) -> Group:
    """Build a group from the row's demonstration, to try the rewards on before the model loads."""
    written = example.row.get("demonstration") or "trial"
    group = written_group(example, written if is_demonstration(written) else str(written), prompts, size)
    if multi_turn is None:
        return group
    multi_turn.check(example)
    [(environment, observed)] = multi_turn.environments.start([example])
    rollout = replace(group.rollouts[0], prompt=observed.row["prompt"], environment=environment.instance)
    return Group(example, [rollout] * size)


def _open_model(
    config: Config, resumed: RunRecord | None, world: World, *, needs_weights: bool
) -> tuple[ModelFiles, Config]:
    """Open the model's files. Return them, and the config with the adapter's shape and the chat template's text."""
    config = config.replace(model=world.on_rank0(lambda: starting_model(config.model)))
    revision = config.model_revision
    if resumed and (resumed.recipe["model"], resumed.recipe.get("model_revision")) == (config.model, revision):
        revision = resumed.model_commit or revision
    options = {"trust_remote_code": config.trust_remote_code, "needs_weights": needs_weights}
    files = world.together(lambda: open_model(config.model, revision, **options))
    if template := config.chat_template:
        files.tokenizer.chat_template = world.together(lambda: read_chat_template(template))
        config = config.replace(chat_template=files.tokenizer.chat_template)
    backend_for(config).check_model(files)
    if not resumed:
        refuse_idle_layer_names(config, files)
    return files, with_adapter_settings(config, files)


def make_plan(
    settings: Settings, world: World, ranks: int, resumed: RunRecord | None, device_memory: float | None = None
) -> Plan:
    """Validate the settings, data and rewards, and plan the run. A resume keeps its original date and model commit.

    With `device_memory`, in GB, the plan is for GPUs that this machine may lack, and the model may have no weights.
    """
    config = world.together(lambda: with_default_rewards(settings.config))
    _refuse_idle_staleness(config)
    files, config = _open_model(config, resumed, world, needs_weights=not device_memory)
    skeleton = files.skeleton()
    coefficient = aux_loss_coef(config.router_aux_loss_coef, skeleton.lm)
    config = config.replace(router_aux_loss_coef=coefficient)
    layout = plan_layout(settings, skeleton.width)
    world.together(lambda: check_adapter_settings(config, files, skeleton, layout.stage))
    date = resumed.date if resumed and resumed.date else world.gather(datetime.now().isoformat())[0]
    environments = load_environments(config, world)
    schemas = environments.schemas if environments else None
    old_rules = has_old_rules(resumed.data_fingerprint if resumed else None)
    prompts = PromptBuilder(files, datetime.fromisoformat(date), config, schemas, hides_tags=old_rules)
    if prompts.has_tower:
        prompts.image_refusal = backend_for(config).image_refusal
    rewards = world.together(lambda: reward_scorer(config, files.tokenizer, environments))
    if not rewards.weights:
        raise InputError(f"{NO_REWARD} Or give the environment a method get_reward.")
    metrics = world.together(lambda: Scorer(config.metrics, None, files.tokenizer, config))
    term = world.together(lambda: load_term(config))
    world.together(lambda: try_term(term, config))
    callbacks = world.together(lambda: list(map(load_callback, config.callbacks)) if world.rank == 0 else [])
    if resumed and resumed.recipe.get("dataset_streaming", False) is False and not config.ignore_data_skip:
        config = config.replace(dataset_streaming=False)  # an earlier release read all rows first
    data = _load_data(config, prompts, resumed, world)
    asked_prompt_length = config.max_prompt_length  # it is stored as it is, so that other data gets a number of its own
    config = config.replace(max_prompt_length=data.max_prompt_length)
    multi_turn = MultiTurn(environments, prompts, config.max_length) if environments else None
    for key in () if data.held_out else ("early_stopping_patience", "load_best_model_at_end"):
        if getattr(config, key):
            raise InputError(f"{key} needs held-out rows. Set eval_fraction or eval_data.")
    if (steps := total_steps(config, len(data.train_indices))) == config.start_step and config.max_steps is None:
        raise InputError(f"num_train_epochs {config.num_train_epochs} gives no step. Raise it, or set max_steps.")
    if files.max_positions and config.max_length > files.max_positions:
        raise InputError(
            f"The model has {files.max_positions} positions, fewer than max_prompt_length {config.max_prompt_length} "
            f"plus max_completion_length {config.max_completion_length}. Lower them."
        )

    config = config.replace(**intervals_in_steps(config, steps))
    for scorer in (rewards, metrics):
        scorer.total_steps = steps
        scorer.steps_per_epoch = math.ceil(rows / config.prompts_per_step) if (rows := data.source.size) else steps or 1

    def trial_call_warnings() -> list[str]:
        [tried] = rewards.score([trial_group(data.example(0), prompts, multi_turn, config.num_generations)], step=0)
        if data.held_out:
            [held] = rewards.score([trial_group(data.held_out[0], prompts, multi_turn, config.num_generations)], step=0)
            metrics.measure([Group(held.example, held.rollouts[:2])], step=0)
        return [
            f"The reward '{name}' failed its trial call: {why}." for name, why in tried.rollouts[0].failures.items()
        ]

    warnings = _refuse_faults(data, prompts, config, old_rules=old_rules)
    if config.warm_start_steps and not resumed:  # a resumed run may be past its warm start, which checks rows too
        check_demonstrations(data, prompts, config, world)
    warnings += adapter_warnings(config, files) + backend_for(config).warnings() + world.together(trial_call_warnings)
    if config.metric_for_best_model and not data.held_out:
        warnings.append("metric_for_best_model has no effect, since no rows are held out.")
    reward_models = rewards.models + metrics.models
    for reward_model in reward_models:  # otherwise they would count twice: as used memory, and in the estimate
        reward_model.offload()
    target = Target.of_cards(ranks, device_memory) if device_memory else Target.here(world, ranks)
    size, workload = world.together(lambda: (model_size(files, config, target), Workload.of(data, prompts, config)))
    asked = Estimate(config, size, layout, target, workload, sum(model.device_bytes for model in reward_models))
    memory = with_choices(asked)
    config = memory.config
    model_fingerprint = world.on_rank0(files.fingerprint)  # now, since the files may be replaced during the run
    stored = config.stored() | {"max_prompt_length": asked_prompt_length}, settings.stored_ds_config()
    sources = [Spec.of(reward).source() for reward in config.rewards]  # an edited reward keeps its name
    held_out = xxhash.xxh3_128_hexdigest(ascii([data.held_out_fingerprint, sources]).encode())
    record = RunRecord(*stored, data.fingerprint, model_fingerprint, files.commit, date, held_out)
    warnings += world.on_rank0(lambda: signing_warnings(record.recipe))
    plan = Plan(
        config=RunConfig.of(config),
        backend=memory.backend,
        settings=Settings(config, settings.ds, settings.notes),
        warnings=warnings,
        files=files,
        record=record,
        prompts=prompts,
        multi_turn=multi_turn,
        data=data,
        rewards=rewards,
        metrics=metrics,
        term=term,
        callbacks=callbacks,
        layout=layout,
        total_steps=steps,
        first_prompt_ids=prompts.encode_row(data.example(0).row),
        memory=memory,
        memory_warnings=memory_warnings(asked, files, has_begun=resumed is not None),
    )
    return replace(plan, warnings=warnings + world.together(lambda: _checked_image_settings(plan)))


def _refuse_idle_staleness(config: Config) -> None:
    if config.steps_ahead and not backend_for(config).is_concurrent:
        key, off = ("max_staleness", 0) if config.max_staleness else ("overlap_rollouts", "false")
        raise InputError(
            f"{key} needs a server, which samples while the ranks train. Set use_vllm to true and vllm_mode to "
            f"server, or {key} to {off}."
        )


def _load_data(config: Config, prompts: PromptBuilder, resumed: RunRecord | None, world: World) -> Data:
    data = load_data(config, prompts, world, resumed.data_fingerprint if resumed else None)
    if len(set(world.gather(data.fingerprint))) > 1:
        raise InputError("The ranks read different data. Put the same files on every machine.")
    if not resumed or resumed.data_fingerprint == data.fingerprint or config.ignore_data_skip:
        return data
    # Under `auto`, max_completion_length decides which rows fit the context.
    limit, earlier_length = data.table.maker.limit, resumed.recipe["max_completion_length"]
    if limit.is_auto and (earlier_room := room_for_prompts(prompts.files, earlier_length)) != limit.tokens:
        if earlier_room < limit.longest:
            fix = f"Add --max_prompt_length {earlier_room} to keep the run's rows"
        elif limit.too_long:
            fix = f"Restore {earlier_length}"
        else:
            return data
        raise InputError(
            f"With max_completion_length {config.max_completion_length}, other rows fit the model's context than the "
            f"run began with. {fix}, or add --ignore_data_skip to go on from the first of the new rows."
        )
    return data


def _refuse_faults(data: Data, prompts: PromptBuilder, config: Config, *, old_rules: bool) -> list[str]:
    """Refuse what would train the model on the wrong thing. A run of an earlier release gets warnings, and goes on."""
    faults = list(data.faults)
    blind = [spec.name for spec in map(Spec.of, config.rewards) if spec.is_model or spec.target == "judge"]
    if unknown := [name for name in config.text_only_rewards if name not in blind]:
        raise InputError(
            f"text_only_rewards names '{unknown[0]}', which is none of the run's judges and reward models "
            f"({', '.join(blind) or 'it has none'}). Remove it."
        )
    if data.has_images and not set(blind) <= set(config.text_only_rewards):
        faults.append(
            f"The rows have images, and the reward {', '.join(map(repr, blind))} sees only their text. Write a reward "
            f"function that reads the images, or if the text is enough, set `text_only_rewards: [{', '.join(blind)}]`."
        )
    if not old_rules:
        if faults:
            raise InputError("\n".join(faults))
        return []
    warnings = [f"{fault} The run goes on as it began." for fault in faults]
    if config.skip_special_tokens and (tags := sorted(filter(COMMON_TAGS.fullmatch, prompts.content_tags))):
        warnings.append(
            f"This run began with {', '.join(tags)} hidden from its rewards, and goes on so. To show them, set "
            "skip_special_tokens to false."
        )
    return warnings


def _checked_image_settings(plan: Plan) -> list[str]:
    """Raise if a setting for images cannot be honoured, and return warnings about those that have no effect."""
    config = plan.config
    if config.train_vision and not plan.may_train_on_images:
        cause = plan.prompts.image_refusal or "No training row has one. Add a column 'image', or turn train_vision off."
        raise InputError(f"train_vision needs images. {cause}")
    if not plan.may_show_images:
        return ["processor_kwargs has no effect, since no usable row has an image."] if config.processor_kwargs else []
    if config.processor_kwargs or config.train_vision:
        plan.prompts.image_processor.probe()
    return []
