"""Check and decide all that can be settled before the model loads."""

import math
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import xxhash

from grpo.checkpoint import migrate
from grpo.checkpoint.format import RunRecord, starting_model
from grpo.config.recipe import Config, RunConfig
from grpo.config.resolve import Settings
from grpo.config.sections import EvaluationConfig, RewardConfig
from grpo.config.trust import signing_warnings
from grpo.data.chat import COMMON_TAGS, PromptBuilder
from grpo.data.dataset import Data, load_data
from grpo.data.lengths import room_for_prompts
from grpo.data.messages import is_demonstration
from grpo.data.rules import DataRules
from grpo.data.task import NO_REWARD, with_task_defaults
from grpo.engine.layout import Layout, plan_layout
from grpo.errors import InputError
from grpo.memory.advice import memory_warnings, with_choices
from grpo.memory.card import Card
from grpo.memory.estimate import Estimate, TeacherSize
from grpo.memory.model_size import ModelSize, model_size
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
from grpo.objective.adaptive_rate import usual_rate, usual_warm_start_rate
from grpo.objective.loss import try_term
from grpo.objective.schedule import intervals_in_steps, total_steps
from grpo.objective.terms import PolicyTerm, load_term
from grpo.reporting.callback import Callback, load_callback
from grpo.rollout.environments import Environments, load_environments
from grpo.rollout.episodes import written_group
from grpo.rollout.multi_turn import MultiTurn
from grpo.rollout.rewards import Scorer, reward_scorer
from grpo.runtime.hardware import BUDGET_RANGES, unused_gpu_warning
from grpo.runtime.world import World
from grpo.sampling.backend import Backend
from grpo.sampling.choose import backend_for
from grpo.specs import Spec
from grpo.training.rates import LearningRates
from grpo.training.teacher_plan import TeacherPlan, identity_of, plan_teacher, with_teacher_defaults
from grpo.training.warm_start import check_demonstrations
from grpo.types import Example, Group, Ids


@dataclass(frozen=True)
class Plan:
    """All that is settled before the model loads."""

    config: RunConfig
    settings: Settings  # the config in the form that is stored, with the DeepSpeed config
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
    teacher: TeacherPlan | None
    layout: Layout
    total_steps: int
    rates: LearningRates
    memory: Estimate
    memory_warnings: list[str]
    first_prompt_ids: Ids

    @property
    def corrects_sampler(self) -> bool:
        may_differ = self.backend.pauses or not self.backend.runs_the_policy
        return self.config.vllm_importance_sampling_correction and may_differ

    @property
    def may_show_images(self) -> bool:
        return self.data.has_images or self.may_train_on_images

    @property
    def may_train_on_images(self) -> bool:
        """Whether the table holds images, or a tool or a stream may bring some."""
        may_get_more = (self.multi_turn is not None and self.config.agent is None) or not self.data.source.size
        return self.data.table.largest_image is not None or (may_get_more and not self.prompts.image_refusal)

    def describe(self) -> list[str]:
        """Return the lines that a run prints before it starts."""
        config = self.config
        data = self.data
        lines = [f"Model: {config.model}" + (f", with LoRA of rank {config.lora_rank}" if config.lora_rank else "")]
        if self.files.quantization:
            method = self.files.quantization
            lines.append(f"Weights: dequantized from {method}, so final/ will hold them in {config.precision}")
        lines.append(f"Engine: {self._describe_engine()}")
        lines.append(f"Sampler: {self.backend.describe()}")
        trained = " (measured on training rows, not held out)" if data.evaluates_on_trained_rows else ""
        lines.append(
            f"Rows: {data.source.size or 'a stream'} to train on, {len(data.held_out)} to evaluate on{trained}"
        )
        if data.table.largest_image:
            tokens = self.prompts.image_processor.expansion(data.table.largest_image).placeholders
            tower = "trains" if config.train_vision else "is frozen"
            lines.append(f"Images: up to {tokens} tokens each; the tower {tower}")
        lines.append(f"Steps: {self._describe_steps()}")
        lines.append(f"Learning rate: {self._describe_rates()}")
        if self.multi_turn:
            lines.append(f"Episodes: {self.multi_turn.environments.describe()}")
        rewards = [f"{name} x {weight:g}" for name, weight in self.rewards.weights.items()]
        lines.append(f"Rewards: {', '.join(rewards) or 'none'}")
        if self.teacher:
            name = self.teacher.files.name if self.teacher.files else "the starting model"
            own_prompts = ", prompted with teacher_prompt" if self.teacher.longest_prompt else ""
            lines.append(f"Teacher: {name} x {config.teacher_coef:g}{own_prompts}")
            if rewards and config.num_generations == 1:
                lines.append("With one completion a prompt, the rewards are only logged. See num_generations.")
        lines.append(f"Run folder: {config.output_dir}")
        lines += [f"Warning: {warning}" for warning in self._device_warnings() + self.warnings]
        return lines + self.layout.notes + data.notes

    def _describe_engine(self) -> str:
        config = self.config
        target = self.memory.target
        offload = ", optimizer offloaded" if self.layout.offloads_optimizer else ""
        checkpointing = ", gradient checkpointing" if config.gradient_checkpointing else ""
        blocks = len(self.memory.size.activations.blocks)
        if 0 < self.memory.checkpointed_blocks < blocks:
            checkpointing += f" in {self.memory.checkpointed_blocks} of {blocks} blocks"
        return (
            f"{config.precision}, ZeRO stage {self.layout.stage}{offload}, {target.ranks} rank(s) on "
            f"{target.device.type}, micro-batches of {config.micro_batch_tokens} tokens{checkpointing}"
        )

    def _describe_steps(self) -> str:
        config = self.config
        warm = f"{config.warm_start_steps} warm-start steps, then " if config.warm_start_steps else ""
        if not self.total_steps:
            return f"{warm}no GRPO steps"
        rows = self.data.source.size
        prompts = min(config.prompts_per_step, rows or math.inf)
        epoch = f" ({math.ceil(rows / prompts)} to an epoch)" if rows else ""
        updates = f", in {config.num_mini_batches} mini-batches" if config.num_mini_batches > 1 else ""
        each = f"each of {prompts} prompts and {prompts * config.num_generations} completions{updates}"
        return f"{warm}{self.total_steps} GRPO steps{epoch}, {each}"

    def _describe_rates(self) -> str:
        rates = [self.rates.describe()] if self.total_steps else []
        if self.config.warm_start_steps:
            rates.append(f"{self.config.warm_start_learning_rate:g} in the warm start")
        return "; ".join(rates)

    def _device_warnings(self) -> list[str]:
        device = self.memory.target.device
        warnings = []
        if self.config.precision == "fp16" and device.type == "cpu":
            warnings.append("fp16 is very slow on a CPU. It is here to reproduce failures, with small models.")
        unused_gpu = unused_gpu_warning(device)
        if unused_gpu:
            warnings.append(unused_gpu)
        return warnings


def make_plan(
    settings: Settings, world: World, ranks: int, resumed: RunRecord | None, card: Card | None = None
) -> Plan:
    """Validate the settings, data and rewards, and plan the run. A resume keeps its original date and model commit.

    With `card`, the plan is for GPUs that this machine may lack, and the model may have no weights.
    """
    config = world.together(lambda: with_task_defaults(settings.config))
    _refuse_idle_staleness(config)

    # The model
    files, config = _open_model(config, resumed, world, needs_weights=not card)
    layout, config = _lay_out_model(settings, config, files, world)

    # The prompts and the user's code
    rules = migrate.data_rules(resumed.data_fingerprint if resumed else None)
    date = resumed.date if resumed and resumed.date else world.gather(datetime.now().isoformat())[0]
    environments = load_environments(config, world)
    prompts = _make_prompts(config, files, date, environments, rules)
    code = _load_user_code(config, files, environments, world)

    # The data, and the run's length
    if resumed:
        config = migrate.with_streaming_as_begun(config, resumed.recipe)
    data = _load_data(config, prompts, rules, resumed, world)
    asked_prompt_length = config.max_prompt_length
    config = config.replace(max_prompt_length=data.max_prompt_length)
    has_rewards = bool(code.rewards.weights)
    config = with_teacher_defaults(config, data, has_rewards=has_rewards, is_resumed=resumed is not None)
    teacher = plan_teacher(config, data, prompts, resumed, world, needs_weights=not card, has_rewards=has_rewards)
    if not has_rewards and not teacher:
        raise InputError(NO_REWARD + " Or give the environment a method get_reward." * bool(environments))
    multi_turn = MultiTurn(environments, prompts, config.max_length) if environments else None
    _require_held_out_rows(config, data)
    steps = _count_steps(config, data)
    _refuse_too_few_positions(config, files)
    config = config.replace(**intervals_in_steps(config, steps))
    code.set_run_length(steps, _steps_per_epoch(config, data, steps))

    # The checks
    warnings = _check_faults(data, prompts, config)
    if config.warm_start_steps and not resumed:  # a resumed run may be past its warm start, which checks rows too
        check_demonstrations(data, prompts, config, world)
    warnings += adapter_warnings(config, files)
    warnings += backend_for(config).warnings()
    warnings += world.together(lambda: _try_scorers(code, data, prompts, multi_turn, config.num_generations))
    if config.metric_for_best_model and not data.held_out:
        warnings.append("metric_for_best_model has no effect, since no rows are held out.")

    # The memory, which settles the remaining `auto` settings
    asked_memory = _estimate_memory(config, layout, data, prompts, code, world, ranks, card)
    if teacher:
        asked_memory = world.together(lambda: _with_teacher(asked_memory, teacher))
    memory = with_choices(asked_memory)
    config = memory.config

    # The learning rates
    is_lora = config.lora_rank > 0
    if config.warm_start_learning_rate == "auto":
        config = config.replace(warm_start_learning_rate=usual_warm_start_rate(memory.size.weights, is_lora=is_lora))
    recipe_rate = usual_rate(memory.size.weights, is_lora=is_lora)
    run_config = RunConfig.of(config, recipe_rate)

    # The record. It keeps `max_prompt_length: auto`, so that a resume on other data works out its own number.
    recipe = config.stored() | {"max_prompt_length": asked_prompt_length}
    record = _make_record(recipe, settings, config, files, data, date, world)
    record = replace(record, auto_budgets=_auto_budgets(asked_memory.config, config, resumed))
    if teacher and teacher.files:
        record = replace(record, teacher_identity=world.on_rank0(partial(identity_of, teacher.files)))
    warnings += world.on_rank0(lambda: signing_warnings(record.recipe))

    plan = Plan(
        config=run_config,
        backend=memory.backend,
        settings=Settings(config, settings.ds, settings.notes),
        warnings=warnings,
        files=files,
        record=record,
        prompts=prompts,
        multi_turn=multi_turn,
        data=data,
        rewards=code.rewards,
        metrics=code.metrics,
        term=code.term,
        callbacks=code.callbacks,
        teacher=teacher,
        layout=layout,
        total_steps=steps,
        rates=LearningRates(run_config, steps, recipe_rate),
        first_prompt_ids=prompts.encode_row(data.example(0).row),
        memory=memory,
        memory_warnings=memory_warnings(asked_memory, files, has_begun=resumed is not None),
    )
    return replace(plan, warnings=warnings + world.together(lambda: _check_image_settings(plan)))


def _refuse_idle_staleness(config: Config) -> None:
    if not config.steps_ahead:
        return
    backend = backend_for(config)
    if backend.is_concurrent:
        return
    key, off = ("max_staleness", 0) if config.max_staleness else ("overlap_rollouts", "false")
    advice = f"Set use_vllm to true and vllm_mode to server, or {key} to {off}."
    if not backend.can_pause:
        raise InputError(f"{key} needs a server or the built-in sampler, and {backend.name} is neither. {advice}")
    if config.is_multi_turn:
        raise InputError(f"With tools, an environment or an agent, {key} needs a server. {advice}")


def _open_model(
    config: Config, resumed: RunRecord | None, world: World, *, needs_weights: bool
) -> tuple[ModelFiles, Config]:
    """Open the model's files. Return them, and the config with the adapter's shape and the chat template's text."""
    config = config.replace(model=world.on_rank0(lambda: starting_model(config.model)))
    revision = config.model_revision
    if resumed and resumed.recipe["model"] == config.model and resumed.recipe.get("model_revision") == revision:
        revision = resumed.model_commit or revision
    options = {"trust_remote_code": config.trust_remote_code, "needs_weights": needs_weights}
    files = world.together(lambda: open_model(config.model, revision, **options))
    template = config.chat_template
    if template:
        files.tokenizer.chat_template = world.together(lambda: read_chat_template(template))
        config = config.replace(chat_template=files.tokenizer.chat_template)
    backend_for(config).check_model(files)
    if not resumed:
        refuse_idle_layer_names(config, files)
    return files, with_adapter_settings(config, files)


def _lay_out_model(settings: Settings, config: Config, files: ModelFiles, world: World) -> tuple[Layout, Config]:
    """Settle what depends on the model's layers: the engine's layout, and the weight of the routers' loss."""
    skeleton = files.skeleton()
    config = config.replace(router_aux_loss_coef=aux_loss_coef(config.router_aux_loss_coef, skeleton.lm))
    layout = plan_layout(settings, skeleton.width)
    world.together(lambda: check_adapter_settings(config, files, skeleton, layout.stage))
    return layout, config


def _make_prompts(
    config: Config, files: ModelFiles, date: str, environments: Environments | None, rules: DataRules
) -> PromptBuilder:
    schemas = environments.schemas if environments else None
    prompts = PromptBuilder(files, datetime.fromisoformat(date), config, schemas, shows_tags=rules.shows_tags)
    if prompts.has_tower:
        prompts.image_refusal = backend_for(config).image_refusal
    return prompts


@dataclass(frozen=True)
class _UserCode:
    """The functions and classes that the settings name."""

    rewards: Scorer
    metrics: Scorer
    term: PolicyTerm
    callbacks: list[Callback]

    def set_run_length(self, steps: int, steps_per_epoch: int) -> None:
        for scorer in (self.rewards, self.metrics):
            scorer.total_steps = steps
            scorer.steps_per_epoch = steps_per_epoch


def _load_user_code(config: Config, files: ModelFiles, environments: Environments | None, world: World) -> _UserCode:
    rewards = world.together(lambda: reward_scorer(config, files.tokenizer, environments))
    metrics = world.together(lambda: Scorer(config.metrics, None, files.tokenizer, config))
    term = world.together(lambda: load_term(config))
    world.together(lambda: try_term(term, config))
    callbacks = world.together(lambda: list(map(load_callback, config.callbacks)) if world.rank == 0 else [])
    return _UserCode(rewards, metrics, term, callbacks)


def _load_data(
    config: Config, prompts: PromptBuilder, rules: DataRules, resumed: RunRecord | None, world: World
) -> Data:
    data = load_data(config, prompts, world, rules, resumed.data_fingerprint if resumed else None)
    if len(set(world.gather(data.fingerprint))) > 1:
        raise InputError("The ranks read different data. Put the same files on every machine.")
    if resumed and resumed.data_fingerprint != data.fingerprint and not config.ignore_data_skip:
        _refuse_other_fitting_rows(config, data, prompts.files, resumed.recipe["max_completion_length"])
    return data


def _refuse_other_fitting_rows(config: Config, data: Data, files: ModelFiles, earlier_length: int) -> None:
    """Raise if a resumed run's rows differ since max_completion_length, under `auto`, decides which prompts fit."""
    limit = data.table.maker.limit
    if not limit.is_auto:
        return
    earlier_room = room_for_prompts(files, earlier_length)
    if earlier_room == limit.tokens:
        return
    if earlier_room < limit.longest:
        fix = f"Add --max_prompt_length {earlier_room} to keep the run's rows"
    elif limit.too_long:
        fix = f"Restore {earlier_length}"
    else:
        return
    raise InputError(
        f"With max_completion_length {config.max_completion_length}, other rows fit the model's context than the "
        f"run began with. {fix}, or add --ignore_data_skip to go on from the first of the new rows."
    )


def _require_held_out_rows(config: EvaluationConfig, data: Data) -> None:
    for key in ("early_stopping_patience", "load_best_model_at_end"):
        if getattr(config, key) and not data.held_out:
            raise InputError(f"{key} needs held-out rows. Set eval_fraction or eval_data.")


def _count_steps(config: Config, data: Data) -> int:
    steps = total_steps(config, len(data.train_indices))
    if steps == config.start_step and config.max_steps is None:
        raise InputError(f"num_train_epochs {config.num_train_epochs} gives no step. Raise it, or set max_steps.")
    return steps


def _steps_per_epoch(config: Config, data: Data, steps: int) -> int:
    """A stream has no known size, so the whole run counts as one epoch."""
    if data.source.size:
        return math.ceil(data.source.size / config.prompts_per_step)
    return steps or 1


def _refuse_too_few_positions(config: Config, files: ModelFiles) -> None:
    if files.max_positions and config.max_length > files.max_positions:
        raise InputError(
            f"The model has {files.max_positions} positions, fewer than max_prompt_length {config.max_prompt_length} "
            f"plus max_completion_length {config.max_completion_length}. Lower them."
        )


def _check_faults(data: Data, prompts: PromptBuilder, config: Config) -> list[str]:
    """Refuse what would train the model on the wrong thing, or return warnings if the run's rules allow it."""
    faults = data.faults + _unseen_image_faults(data, config)
    if faults and data.rules.refuses_faults:
        raise InputError("\n".join(faults))
    warnings = [f"{fault} The run goes on as it began." for fault in faults]
    tags = sorted(filter(COMMON_TAGS.fullmatch, prompts.content_tags))
    if tags and config.skip_special_tokens and not data.rules.shows_tags:
        warnings.append(
            f"This run began with {', '.join(tags)} hidden from its rewards, and goes on so. To show them, set "
            "skip_special_tokens to false."
        )
    return warnings


def _unseen_image_faults(data: Data, config: RewardConfig) -> list[str]:
    """Describe the rewards that would miss the rows' images. Raise if `text_only_rewards` names any other reward."""
    text_only = [spec.name for spec in map(Spec.of, config.rewards) if spec.is_model or spec.target == "judge"]
    unknown = [name for name in config.text_only_rewards if name not in text_only]
    if unknown:
        raise InputError(
            f"text_only_rewards names '{unknown[0]}', which is none of the run's judges and reward models "
            f"({', '.join(text_only) or 'it has none'}). Remove it."
        )
    if not data.has_images or set(text_only) <= set(config.text_only_rewards):
        return []
    return [
        f"The rows have images, and the reward {', '.join(map(repr, text_only))} sees only their text. Write a reward "
        f"function that reads the images, or if the text is enough, set `text_only_rewards: [{', '.join(text_only)}]`."
    ]


def _try_scorers(
    code: _UserCode, data: Data, prompts: PromptBuilder, multi_turn: MultiTurn | None, group_size: int
) -> list[str]:
    """Call the rewards and the metrics on a first row, and return a warning for each reward that failed."""
    if multi_turn and multi_turn.environments.agent:  # only a real rollout has what the agent returns
        trial = trial_group(data.example(0), prompts, multi_turn, group_size)
        code.rewards.check_keywords([trial])
        code.metrics.check_keywords([trial])
        return []
    [tried] = code.rewards.score([trial_group(data.example(0), prompts, multi_turn, group_size)], step=0)
    if data.held_out:
        [held] = code.rewards.score([trial_group(data.held_out[0], prompts, multi_turn, group_size)], step=0)
        code.metrics.measure([Group(held.example, held.rollouts[:2])], step=0)
    failures = tried.rollouts[0].failures
    return [f"The reward '{name}' failed its trial call: {why}." for name, why in failures.items()]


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


def _estimate_memory(
    config: Config,
    layout: Layout,
    data: Data,
    prompts: PromptBuilder,
    code: _UserCode,
    world: World,
    ranks: int,
    card: Card | None,
) -> Estimate:
    reward_models = code.rewards.models + code.metrics.models
    for reward_model in reward_models:  # otherwise they would count twice: as used memory, and in the estimate
        reward_model.offload()
    target = Target.of_cards(ranks, *card) if card else Target.here(world, ranks)

    def measure() -> tuple[ModelSize, Workload]:
        return model_size(prompts.files, config, target), Workload.of(data, prompts, config)

    size, workload = world.together(measure)
    return Estimate(config, size, layout, target, workload, sum(model.device_bytes for model in reward_models))


def _with_teacher(estimate: Estimate, teacher: TeacherPlan) -> Estimate:
    whole = estimate.config.replace(lora_rank=0, frozen_parameters=[], train_vision=False)
    size = model_size(teacher.files, whole, estimate.target) if teacher.files else estimate.size
    return replace(estimate, teacher=TeacherSize(size, teacher.longest_prompt))


def _auto_budgets(asked: Config, chosen: Config, resumed: RunRecord | None) -> dict[str, int]:
    """Return the token budgets that are not the user's. A resume has the numbers that were stored for those."""
    inherited = {key: resumed.recipe[key] for key in resumed.auto_budgets or ()} if resumed else {}
    return {key: getattr(chosen, key) for key in BUDGET_RANGES if getattr(asked, key) in ("auto", inherited.get(key))}


def _make_record(
    recipe: dict[str, Any], settings: Settings, config: Config, files: ModelFiles, data: Data, date: str, world: World
) -> RunRecord:
    model_fingerprint = world.on_rank0(files.fingerprint)  # now, since the files may be replaced during the run
    reward_sources = [Spec.of(reward).source() for reward in config.rewards]  # an edited reward keeps its name
    return RunRecord(
        recipe=recipe,
        ds_config=settings.stored_ds_config(),
        data_fingerprint=data.fingerprint,
        model_fingerprint=model_fingerprint,
        model_commit=files.commit,
        date=date,
        held_out_fingerprint=xxhash.xxh3_128_hexdigest(ascii([data.held_out_fingerprint, reward_sources]).encode()),
    )


def _check_image_settings(plan: Plan) -> list[str]:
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
