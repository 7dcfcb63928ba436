"""`grpo eval`: models or finished translations, side by side on the same rows."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from grpo.config.arguments import has_own_prompts
from grpo.config.commands import EvalOptions
from grpo.config.episodes import EPISODE_KEYS
from grpo.config.files import find_config, read_settings
from grpo.config.recipe import Config
from grpo.config.translate import translate
from grpo.console import Console, number, printable
from grpo.data.chat import PromptBuilder
from grpo.data.dataset import Table, load_data
from grpo.data.prepare import task_columns
from grpo.data.split import shuffled
from grpo.data.task import load_task, with_default_rewards
from grpo.errors import InputError
from grpo.files import to_json, write_text
from grpo.inference.bootstrap import Metrics, compare
from grpo.inference.model import LoadedModel, inference_world
from grpo.inference.pass_at_k import pass_at_k
from grpo.inference.task import trusted
from grpo.model.loading import open_model
from grpo.readers.sources import Reader
from grpo.rollout.environments import Environments
from grpo.rollout.episodes import RolloutSpec, written_group
from grpo.rollout.rewards import Scorer
from grpo.types import Example, Group

TRANSLATION_COLUMNS = ("translation", "result")


def eval_command(options: EvalOptions) -> None:
    world = inference_world()
    console = Console(sys.stderr, silent=world.rank > 0)
    models = {name: LoadedModel(name, world, console, options) for name in options.model}
    trained = next((model.files.folder for model in models.values() if model.task), None)
    config = _config(options, trained, console)
    environments = world.together(lambda: Environments(config) if config.is_multi_turn and models else None)
    for model in models.values():  # a trained model has its own template in its tokenizer
        model.prompt_as(dict(config) | ({"chat_template": None} if model.task else {}), environments)
    if models:
        prompts = next(iter(models.values())).prompts
    else:
        prompts = PromptBuilder(
            open_model(config.model, config.model_revision, trust_remote_code=options.trust_remote_code)
        )
    task, examples = load_task(config.prepare), _examples(options, config, prompts, console)
    own_rewards = environments.reward_names if environments else []
    rewards = Scorer(config.rewards, config.reward_weights, prompts.tokenizer, config, own_rewards)
    metrics = Scorer(config.metrics, None, prompts.tokenizer, config)
    score = partial(rewards.score, step=0)
    columns = task_columns(task, config.columns, config.fill_columns)
    reader = Reader(columns.known, config.data_encoding, console.say_once, columns.needed)

    def finished(texts: list[str]) -> list[Group]:
        pairs = zip(examples, texts, strict=True)
        groups = [written_group(example, task.completion(text), prompts) for example, text in pairs]
        return list(map(Group, examples, world.on_rank0(lambda: [group.rollouts for group in score(groups)])))

    systems = {name: finished(_translations(name, examples, reader, options.data)) for name in options.translations}
    sampled = {}
    for name in list(models):
        console.say(f"Generating with {name}")
        model = models.pop(name)  # so that its weights are freed before the next are loaded
        params = model.prompts.sampling_params(options.temperature, config.top_k, config.top_p, config.min_p)
        spec = RolloutSpec(1, config.max_completion_length, (options.seed,), params)
        systems[name] = model.complete(dict(enumerate(examples)), spec, score)
        if options.pass_at_k:
            count = options.num_generations or max(options.pass_at_k)
            spec = replace(
                spec,
                num_generations=count,
                params=replace(params, temperature=options.temperature or config.temperature),
            )
            sampled[name] = model.complete(dict(enumerate(examples)), spec, score)
    compared = list(systems)
    baselines = [task.baselines(example.row) for example in examples]
    systems |= {name: finished([texts[name] for texts in baselines]) for name in baselines[0]}
    if world.rank == 0:
        chances = {
            name: pass_at_k(groups, options.pass_at_k, options.pass_threshold) for name, groups in sampled.items()
        }
        results = compare(systems, compared, metrics, options.resamples, options.seed, chances)
        print(printable(_table(results, len(examples))))
        if options.output:
            write_text(Path(options.output), to_json({"rows": len(examples), "systems": results}, indent=1))


def _config(options: EvalOptions, folder: Path | None, console: Console) -> Config:
    """The recipe that was named; else that of the model in `folder`, or what it remembers; else the quickstart."""
    recipe = translate(read_settings(find_config(options.config or "quickstart.yaml")))
    recipe.problems.raise_if_any()
    settings = recipe.settings
    given = options.given(
        "prepare", "rewards", "metrics", "max_completion_length", "columns", "fill_columns", *EPISODE_KEYS
    )
    if folder and not options.config:
        run_recipe = folder.parent / "recipe.yaml"
        stored = trusted(read_settings(run_recipe if run_recipe.exists() else folder / "task.json"), given, console)
        for key in ("rewards", "metrics"):
            if dropped := stored.get(f"dropped_{key}"):
                console.warn(f"The run's {key} {', '.join(dropped)} are left out. Name all that you want with --{key}.")
        if stored.get("prepare") != settings["prepare"]:  # the quickstart's data is for its own task
            settings = {"model": str(folder), "data": None}
        settings |= {key: value for key, value in stored.items() if key in Config.model_fields}
    elif not options.config and has_own_prompts(given | options.given("data", "data_encoding"), settings["prepare"]):
        settings = {"model": settings["model"], "data": None}
    settings |= given | ({"reward_weights": options.reward_weights or None} if options.rewards else {})
    if options.data or options.data_encoding:  # the recipe's is that of other files
        settings["data_encoding"] = options.data_encoding
    if options.data and options.data != settings.get("data"):
        settings |= {"dataset_config": None, "dataset_test_split": None}
    settings |= {
        "warm_start_steps": 0,
        "max_eval_rows": options.max_rows,
        "trust_remote_code": options.trust_remote_code,
    }
    return with_default_rewards(Config(**settings))


def _examples(options: EvalOptions, config: Config, prompts: PromptBuilder, console: Console) -> list[Example]:
    if options.data:
        table = Table(options.data, config, prompts, console.say_once, config.dataset_test_split)
        if table.left_out:
            console.warn(f"Rows not used: {table.describe_left_out()}.")
        return [table[index] for index in sorted(shuffled(len(table), options.seed)[: options.max_rows])]
    if options.translations:
        raise InputError("Give the rows that were translated with --data.")
    if config.data is None or not (examples := load_data(config, prompts).held_out):
        raise InputError("The recipe holds no rows out. Give the rows to evaluate on with --data.")
    console.say(f"Evaluating on the {len(examples)} held-out rows of {config.eval_data or config.data}")
    return examples


def _translations(name: str, examples: list[Example], reader: Reader, data: Any) -> list[str]:
    """One for each row of --data, in order: lines of text, or rows with a `translation` or `result`."""
    locations = [location for location, _ in reader.rows(data)]
    texts = []
    for location, row in replace(reader, known=TRANSLATION_COLUMNS, needed=TRANSLATION_COLUMNS).prompts(
        name, keep_empty_lines=True
    ):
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
    """Markdown, which reads well as plain text too."""

    def cell(result: dict[str, Any]) -> str:
        interval = "" if result.get("low") is None else f" [{result['low']:.3g}, {result['high']:.3g}]"
        return number(result.get("value")) + interval

    names = list(dict.fromkeys(name for system in results.values() for name in system))
    lines = [[f"{rows} rows, 95% intervals", *results]]
    lines += [[name, *(cell(system.get(name, {})) for system in results.values())] for name in names]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
