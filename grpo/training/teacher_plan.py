"""Settle whether a run has a teacher, and check that it can read what the student writes, before any weights load."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from grpo.checkpoint.format import RunRecord, starting_model
from grpo.config.recipe import Config
from grpo.config.sections import SELF
from grpo.data.chat import PromptBuilder
from grpo.data.dataset import Data
from grpo.data.lengths import context_length
from grpo.data.teacher_prompts import COLUMN, given_prompt, teacher_prompt_of
from grpo.errors import InputError
from grpo.memory.workload import MEASURED_ROWS
from grpo.model.loading import ModelFiles, open_model
from grpo.runtime.world import World
from grpo.types import Example


@dataclass(frozen=True)
class TeacherPlan:
    files: ModelFiles | None  # None if the teacher is the starting model
    longest_prompt: int  # of the column `teacher_prompt`; 0 without one


def with_teacher_defaults(config: Config, data: Data, *, has_rewards: bool, is_resumed: bool) -> Config:
    """Take the starting model as the teacher of rows with `teacher_prompt`, and fill in what a teacher changes."""
    if config.teacher_model is None and COLUMN in data.table.columns and config.teacher_coef and not is_resumed:
        config = config.replace(teacher_model=SELF)
    if config.num_generations < 2 and not config.is_taught:
        raise InputError("num_generations must be at least 2 without a teacher: GRPO compares a prompt's completions.")
    if config.teacher_model is None:
        if config.teacher_coef not in (0, 1) or config.teacher_model_revision:
            raise InputError(f"The run has no teacher to apply its settings to. Set teacher_model, or add '{COLUMN}'.")
        return config
    defaults: dict[str, object] = {} if config.sync_ref_model else {"beta": 0.0}  # the teacher holds the policy instead
    if not has_rewards:
        _refuse_what_needs_rewards(config)
        defaults["num_generations"] = 1
    return config.replace(**{key: value for key, value in defaults.items() if key not in config.model_fields_set})


def _refuse_what_needs_rewards(config: Config) -> None:
    if not config.teacher_coef:
        raise InputError("teacher_coef is 0 and there are no rewards, so nothing would be trained. Set one of them.")
    if config.dynamic_sampling_rounds:
        raise InputError("Without rewards, dynamic_sampling_rounds would replace every group. Remove it.")


def plan_teacher(
    config: Config,
    data: Data,
    prompts: PromptBuilder,
    resumed: RunRecord | None,
    world: World,
    *,
    needs_weights: bool,
    has_rewards: bool,
) -> TeacherPlan | None:
    if config.teacher_model is None:
        return None
    files = None
    if config.teacher_model != SELF:
        files = _open_teacher(config, resumed, world, needs_weights=needs_weights)
        _refuse_other_tokens(files, prompts.files)
        _refuse_other_images(files, config, data, prompts)
    training = world.together(lambda: _prompted(map(data.table.__getitem__, data.train_indices), data))
    held_out = world.together(lambda: _prompted(data.held_out, data))
    if files is None and not training:
        raise InputError(
            f"The teacher is the starting model, so the rows need the column '{COLUMN}', from which it knows more. No "
            "training row has a value there. Fill the column, or remove it."
        )
    if files is None and data.held_out and not held_out and not has_rewards:
        raise InputError(
            f"No held-out row has a '{COLUMN}', and there are no rewards to score them by. Add the column."
        )
    longest_prompt = world.together(lambda: _longest_prompt(training + held_out, prompts))
    context = context_length(files or prompts.files)
    longest = max(longest_prompt, int(config.max_prompt_length)) + config.max_completion_length
    own_context = context_length(prompts.files)
    if context and longest > context and not (own_context and config.max_length > own_context):
        raise InputError(
            f"The teacher's context holds {context} tokens, and its longest prompt and a completion have {longest}. "
            f"Shorten '{COLUMN}', or lower max_prompt_length or max_completion_length."
        )
    return TeacherPlan(files, longest_prompt)


def _open_teacher(config: Config, resumed: RunRecord | None, world: World, *, needs_weights: bool) -> ModelFiles:
    """Open the teacher. If a resumed run still names the same one, it must have the same weights."""
    asked = (config.teacher_model, config.teacher_model_revision)
    is_same = resumed and asked == (resumed.recipe.get("teacher_model"), resumed.recipe.get("teacher_model_revision"))
    earlier = resumed.teacher_identity if resumed and is_same else None
    name = world.on_rank0(lambda: starting_model(str(config.teacher_model)))
    revision = (earlier or {}).get("commit") or config.teacher_model_revision
    options = {"trust_remote_code": config.trust_remote_code, "needs_weights": needs_weights}
    files = world.together(lambda: open_model(name, revision, **options))
    if earlier and needs_weights and earlier != world.on_rank0(lambda: identity_of(files)):
        raise InputError(
            f"The teacher in {config.teacher_model} has other weights than this run began with. Restore them, or to go "
            "on with another teacher, give another folder as teacher_model."
        )
    return files


def identity_of(files: ModelFiles) -> dict[str, str | None]:
    return {"fingerprint": files.fingerprint(), "commit": files.commit}


def _refuse_other_tokens(teacher: ModelFiles, student: ModelFiles) -> None:
    theirs = _embedded_tokens(teacher)
    ours = _embedded_tokens(student)
    differing = sorted(token for token in theirs.keys() | ours.keys() if theirs.get(token) != ours.get(token))
    if differing:
        raise InputError(
            f"The teacher {teacher.name} has another tokenizer than the model: {len(differing)} tokens differ, such as "
            f"{differing[0]!r}. A teacher scores the student's own tokens, so take one of the same family, or use the "
            "teacher's answers as demonstrations for warm_start_steps."
        )


def _embedded_tokens(files: ModelFiles) -> dict[str, int]:
    """Return the vocabulary, without any token that a tokenizer's class has added beyond the model's embeddings."""
    size = files.config.get_text_config().vocab_size
    return {token: index for token, index in files.tokenizer.get_vocab().items() if index < size}


def _refuse_other_images(teacher: ModelFiles, config: Config, data: Data, prompts: PromptBuilder) -> None:
    image = data.table.largest_image
    if image is None:
        return
    teachers = PromptBuilder(teacher, prompts.date, config)
    if not teachers.has_tower or teachers.image_processor.expansion(image) != prompts.image_processor.expansion(image):
        raise InputError(
            f"The rows have images, and the teacher {teacher.name} does not take them as the same tokens as the model "
            "does. Take a vision-language teacher with the same image processor."
        )


def _prompted(examples: Iterable[Example], data: Data) -> list[Example]:
    """Return the rows that have a teacher's prompt. A malformed one is refused."""
    return list(filter(given_prompt, examples)) if COLUMN in data.table.columns else []


def _longest_prompt(examples: list[Example], prompts: PromptBuilder) -> int:
    """Tokenize only the teacher's prompts that have the most characters."""
    long = heapq.nlargest(MEASURED_ROWS, examples, key=lambda example: len(str(example.row[COLUMN])))
    encoded = [teacher_prompt_of(example, example.row, prompts) for example in long]
    return max((len(token_ids) for token_ids, _ in filter(None, encoded)), default=0)
