"""`grpo eval`: compare models or finished translations on the same rows."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from grpo.checkpoint.authorship import has_run_recipe, is_evaluation
from grpo.checkpoint.format import Damaged, RunRecord, list_checkpoints, locate, read_checkpoint
from grpo.checkpoint.migrate import data_rules
from grpo.checkpoint.rollout_files import is_rollout_file, write_rollouts
from grpo.config.commands import EvalOptions
from grpo.config.files import read_settings
from grpo.config.parts import Part, is_mixture
from grpo.config.recipe import Config
from grpo.console import Console, number, printable
from grpo.data.chat import PromptBuilder
from grpo.data.dataset import Data, load_data
from grpo.data.slices import check_slices, slice_of
from grpo.data.split import shuffled
from grpo.data.table import Table
from grpo.data.task import NO_REWARD, load_task, with_task_defaults
from grpo.errors import InputError
from grpo.evaluation.bootstrap import Metrics, compare
from grpo.evaluation.pass_at_k import pass_at_k
from grpo.files import UNFINISHED, check_output, to_json, write_text, writing
from grpo.inference import whole_text
from grpo.inference.model import LoadedModel, inference_world
from grpo.inference.settings import (
    PROMPTING_CODE,
    SCORING_CODE,
    inference_config,
    require_naming,
    stored_weights,
    trusted,
    with_todays_task,
)
from grpo.model.loading import TASK, open_model
from grpo.readers.sources import Reader
from grpo.reporting.rollouts import held_out_records, to_table
from grpo.rollout.environments import Environments, load_environments
from grpo.rollout.episodes import written_group
from grpo.rollout.rewards import Scorer, reward_scorer
from grpo.runtime.world import World
from grpo.types import Example, Group

# The command may replace these settings, and each can change which rows `eval_fraction` holds out.
SPLIT_KEYS = ("max_prompt_length", "max_completion_length", "max_eval_rows", "warm_start_steps")
TRANSLATION_COLUMNS = ("translation", "result")


@dataclass
class Systems:
    """The scored completions of each model, file of translations and baseline, by its name."""

    groups: dict[str, list[Group]] = field(default_factory=dict)  # one completion for each row
    compared: list[str] = field(default_factory=list)  # all but the baselines
    sampled: dict[str, list[Group]] = field(default_factory=dict)  # each model's completions for pass@k


def eval_command(options: EvalOptions) -> None:
    world = inference_world()
    console = Console(sys.stderr, silent=world.rank > 0)
    if whole_text.should_score_whole(options):
        whole_text.score_whole(options, world, console)
    else:
        _evaluate_rows(options, world, console)


def _evaluate_rows(options: EvalOptions, world: World, console: Console) -> None:
    _check_outputs(options, world)
    folders = world.on_rank0(lambda: {name: locate(name) for name in options.model})
    models = {name: LoadedModel(folder, world, console, options) for name, folder in folders.items()}
    trained = next((model.files.folder for model in models.values() if model.task), None)
    config = _config(options, trained, console)
    if not config.rewards and not config.makes_prompts:
        raise InputError(NO_REWARD)
    environments = load_environments(config, world) if models else None
    prompts = _set_up_prompts(models, config, environments, options)

    split = config.dataset_test_split
    table = Table.read(options.data, config, prompts, console.say_once, split) if options.data else None
    task = load_task(config.prepare)
    if table:
        examples = _chosen_rows(table, options, console)
    else:
        examples = _held_out_rows(options, config, prompts, world, console, trained)
    slice_column = _slice_column(options, config, examples, console)
    rewards = reward_scorer(config, prompts.tokenizer, environments)
    metrics = Scorer(config.metrics, None, prompts.tokenizer, config)

    def score_finished(texts: list[str]) -> list[Group]:
        pairs = zip(examples, texts, strict=True)
        groups = [written_group(example, task.completion(text), prompts) for example, text in pairs]
        rollouts = world.on_rank0(lambda: [group.rollouts for group in rewards.score(groups, step=0)])
        return list(map(Group, examples, rollouts))

    systems = Systems()
    if table and options.translations:
        part = Part(path=options.data, config=config.dataset_config, split=split)
        reader = table.maker.reader(part, console.say_once)
        for name in options.translations:
            systems.groups[name] = score_finished(_translations(name, examples, reader, options))
    for name in list(models):
        console.say(f"Generating with {name}")
        # Pop the model, so that its weights are freed before the next model's are loaded.
        evaluator = models.pop(name).evaluator(examples, rewards, config, seed=(options.seed,))
        systems.groups[name] = evaluator.sample(1, options.temperature)
        if options.pass_at_k:
            count = options.num_generations or max(options.pass_at_k)
            systems.sampled[name] = evaluator.sample(count, options.temperature or config.temperature)
    systems.compared = list(systems.groups)
    baselines = [task.baselines(example.row) for example in examples]
    for name in baselines[0]:
        systems.groups[name] = score_finished([texts[name] for texts in baselines])

    if world.rank == 0:
        _report(systems, rewards, metrics, slice_column, options, config)


def _check_outputs(options: EvalOptions, world: World) -> None:
    if options.output:
        world.on_rank0(partial(check_output, Path(options.output), is_evaluation))
    if options.rollouts:
        world.on_rank0(partial(check_output, Path(options.rollouts), is_rollout_file))


def _set_up_prompts(
    models: dict[str, LoadedModel], config: Config, environments: Environments | None, options: EvalOptions
) -> PromptBuilder:
    """Set how each model is prompted. Return the first model's prompt builder, or else one for the recipe's model."""
    if not models:
        files = open_model(config.model, config.model_revision, trust_remote_code=options.trust_remote_code)
        return PromptBuilder(files)
    for model in models.values():
        # A trained model has its own template in its tokenizer, unless a flag replaces that template.
        template = options.chat_template if model.task else config.chat_template
        model.prompt_as(config.replace(chat_template=template), environments)
    return next(iter(models.values())).prompts


def _report(
    systems: Systems, rewards: Scorer, metrics: Scorer, slice_column: str | None, options: EvalOptions, config: Config
) -> None:
    """Print the table of results, and write the files that the flags ask for."""
    chances = {
        name: pass_at_k(groups, options.pass_at_k, options.pass_threshold) for name, groups in systems.sampled.items()
    }
    total = "greedy_reward" if options.model and not options.temperature else "reward"
    results = compare(
        systems.groups, systems.compared, metrics, options.resamples, options.seed, chances, slice_column, total
    )
    rows = len(systems.groups[systems.compared[0]])
    terms = " + ".join(f"{weight:g} x {name}" for name, weight in rewards.weights.items())
    print(printable(f"{_table(results, rows)}\n\n{total} = {terms}"))
    if options.model:
        print(_decoding(options, config))
    if options.output:
        write_text(Path(options.output), to_json({"rows": rows, "systems": results}, indent=1))
    if options.rollouts:
        _write_rollouts(Path(options.rollouts), systems, options)


def _slice_column(options: EvalOptions, config: Config, examples: list[Example], console: Console) -> str | None:
    """Return the column to split by. One that only the recipe names is dropped if these rows cannot be split by it."""
    column = config.slice_column or ("data_source" if is_mixture(options.data) else None)
    if not column or config.group_metrics_by is False:
        return None
    try:
        check_slices(column, {slice_of(example.row, column) for example in examples}, examples[0].row)
    except InputError as error:
        if options.group_metrics_by:
            raise
        console.warn(f"The figures are not split. {error}")
        return None
    return column


def _write_rollouts(path: Path, systems: Systems, options: EvalOptions) -> None:
    """Write each system's completions, and then those that pass@k was measured on, which are numbered from 1."""
    records = []
    for name in systems.compared:
        greedy = not options.temperature if name in options.model else None
        common = {"step": None, "system": name, "greedy": greedy}
        records += held_out_records(systems.groups[name], common, with_tokens=True)
        more = held_out_records(systems.sampled.get(name, []), common | {"greedy": False}, with_tokens=True)
        records += [record | {"sample": record["sample"] + 1} for record in more]
    with writing(path):
        write_rollouts(to_table(records), path, path.with_name(UNFINISHED + path.name))


def _config(options: EvalOptions, folder: Path | None, console: Console) -> Config:
    """Resolve the flags over the recipe that was named, or else that of the trained model in `folder`."""
    flags = options.recipe_flags() | {"warm_start_steps": 0, "max_eval_rows": options.max_rows}
    if options.data:  # the recipe's data_encoding describes the recipe's files, not these
        flags["data_encoding"] = options.data_encoding
    if options.config or not folder:
        return with_task_defaults(inference_config(flags, options.config))
    # Outside its run folder, a model has only the task that it remembers.
    recipe = folder.parent / "recipe.yaml" if has_run_recipe(folder.parent) else folder / TASK
    stored = with_todays_task(read_settings(recipe), console)
    require_naming(stored, (*PROMPTING_CODE, *SCORING_CODE), flags)
    if options.data:  # the run's limit chose its own rows, and must not thin out these
        flags.setdefault("max_prompt_length", "auto")
    if str(stored.get("max_steps")) == "0":  # a run with neither steps nor a warm start would be refused
        flags["max_steps"] = 1
    config = with_task_defaults(inference_config(flags, trusted(stored)))
    weights = stored_weights(stored, config.rewards)
    if weights is None and stored.get("rewards"):
        console.say("These are not the run's rewards, so their total cannot be compared with the run's.")
    return config if options.reward_weights else config.replace(reward_weights=weights)


def _decoding(options: EvalOptions, config: Config) -> str:
    """Say how the models' completions were drawn."""
    if options.temperature:
        text = (
            f"Completions are sampled at temperature {options.temperature:g}. A run's `reward` is sampled at its own."
        )
    else:
        text = "Completions are greedy. Compare them with a run's `greedy_reward`, and not with its sampled `reward`."
    if options.pass_at_k:
        text += f" pass@k is sampled at temperature {options.temperature or config.temperature:g}."
    return text


def _chosen_rows(table: Table, options: EvalOptions, console: Console) -> list[Example]:
    if table.maker.left_out:
        console.warn(f"Rows not used: {table.maker.describe_left_out()}.")
    return [table[index] for index in sorted(shuffled(len(table), options.seed)[: options.max_rows])]


def _held_out_rows(
    options: EvalOptions, config: Config, prompts: PromptBuilder, world: World, console: Console, trained: Path | None
) -> list[Example]:
    if options.translations:
        raise InputError("Give the rows that were translated with --data.")
    record = _newest_record(trained.parent) if trained and not options.config else None
    data = None if config.data is None else _split_as_in_run(config, prompts, world, record)
    if not data or not data.held_out:
        raise InputError("No held-out rows are known. Give the rows to evaluate on with --data.")
    examples = data.held_out if data.sets else data.held_out[: options.max_rows]
    kind = "rows, some of which were trained on," if data.evaluates_on_trained_rows else "held-out rows"
    console.say(f"Evaluating on the {len(examples)} {kind} of {config.eval_data or config.data}")
    return examples


def _newest_record(run: Path) -> RunRecord | None:
    with suppress(Damaged, IndexError):
        return read_checkpoint(list_checkpoints(run)[-1]).record
    return None


def _split_as_in_run(config: Config, prompts: PromptBuilder, world: World, record: RunRecord | None) -> Data:
    """Load the data. Raise if `eval_fraction` now holds out other rows, since the run has trained on those."""
    fingerprint = record.data_fingerprint if record else None
    rules = data_rules(fingerprint)
    data = load_data(config, prompts, world, rules, fingerprint)
    if not record or data.fingerprint == fingerprint or config.eval_data or config.dataset_test_split:
        return data
    as_in_run = config.replace(**{key: record.recipe[key] for key in SPLIT_KEYS})
    data = load_data(as_in_run, prompts, world, rules, fingerprint)
    if data.held_out and data.fingerprint != fingerprint:
        raise InputError(
            f"The rows of {config.data} are not those that the run has split, so its held-out rows are unknown. "
            "Restore the data and the run's task, or give the rows to evaluate on with --data."
        )
    return data


def _translations(name: str, examples: list[Example], data_reader: Reader, options: EvalOptions) -> list[str]:
    """Read the examples' translations: for each row of --data, a line, or a row with `translation` or `result`."""
    locations = [location for location, _ in data_reader.rows(options.data)]
    texts = []
    reader = Reader(TRANSLATION_COLUMNS, data_reader.encoding, data_reader.say, TRANSLATION_COLUMNS)
    for location, row in reader.prompts(name, keep_empty_lines=True):
        column = next((key for key in TRANSLATION_COLUMNS if key in row), None)
        if column is None and row.keys() != {"prompt"}:
            raise InputError(f"{location} has no 'translation' column, only {list(row)}.")
        texts.append(str(row[column or "prompt"] or ""))
    if len(texts) != len(locations):
        raise InputError(
            f"{name} holds {len(texts)} translations, and the data {len(locations)} rows. They must pair up."
        )
    by_location = dict(zip(locations, texts, strict=True))
    return [by_location[example.location] for example in examples]


def _table(results: dict[str, Metrics], rows: int) -> str:
    """Format the results as a Markdown table, aligned so that it also reads well as plain text."""

    def cell(result: dict[str, Any]) -> str:
        interval = "" if result.get("low") is None else f" [{result['low']:.3g}, {result['high']:.3g}]"
        return number(result.get("value")) + interval

    names = list(dict.fromkeys(name for system in results.values() for name in system))
    lines = [[f"{rows} rows, 95% intervals", *results]]
    lines += [[name, *(cell(system.get(name, {})) for system in results.values())] for name in names]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
