"""Keeps the manual true. Run as a module, it rewrites the generated pages."""

import ast
import itertools
import json
import os
import re
from functools import partial

import pytest

from grpo.config.commands import EvalOptions, GenerateOptions, ServeOptions
from grpo.config.dialects import trl_keys
from grpo.config.recipe import Config
from grpo.config.shared import SamplingConfig, SharedSettings
from grpo.flags import describe_choices
from tests.support.families import MATRIX
from tests.support.launch import ROOT, Ranks

DOCS = ROOT / "docs"
NOTICE = "<!-- Written by `python -m tests.test_docs`. -->\n"
PRECEDENCE = [
    ["Flags, or arguments in Python", "yes", "yes", "yes"],
    ["Your own recipe", "`--config`", "`--config`, in place of what the model remembers", "no"],
    [
        "The DeepSpeed config",
        'its values other than `"auto"`. One that differs from a flag or your own recipe is an error, except that its '
        "scheduler replaces any `lr_scheduler_type`",
        "no",
        "no",
    ],
    [
        "A shipped recipe",
        "`--config`; else [a default recipe](#recipes), for a new run",
        "`--config`, likewise; else a default recipe, if no model is a trained one",
        "no",
    ],
    [
        "What was stored",
        "the settings of the resumed checkpoint",
        "the recipe of the first trained model's run, or else the task that it remembers, without Python files and "
        "judges, which you must name again",
        "the task that the model remembers, likewise",
    ],
    [
        "The defaults",
        "those below; TRL's under `GRPOTrainer`, and for [a recipe that was written for TRL](trl.md#a-recipe)",
        "those below",
        "those below",
    ],
]


def read(path):
    return path.read_text(encoding="utf-8")


def python_examples(name):
    return re.findall(r"```python\n(.*?)```", read(DOCS / name), re.S)


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def settings_table(settings, keys=None, without=()):
    rows = []
    for key in (key for key in keys or settings.keys_in_order() if key not in without):
        field = settings.model_fields[key]
        meaning = f"{field.description} {describe_choices(field.annotation)}".strip()
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        rows.append([f"`{key}`", default, meaning])
    return table(["Key", "Default", "Meaning"], rows)


def settings_page():
    shared = SharedSettings.model_fields
    sections = [f"### {title}\n\n{settings_table(Config, keys)}\n" for title, keys in Config.keys_by_title().items()]
    other_shared = [*SamplingConfig.model_fields, "trust_remote_code"]
    return f"""{NOTICE}# Settings

`--config` names a recipe, `--ds` a [DeepSpeed config](scaling.md#deepspeed-configs), and `--resume` a
[checkpoint](checkpoints.md). Every key of a recipe is also a flag. A list is written `a b` or `a,b`, and `null` unsets
a key. Each word of `--stop_strings` is taken as it is.

`grpo train --help` lists the everyday settings first, and the others in the groups of this page. `grpo --version`
prints the release.

## Recipes

A recipe is a YAML file of settings. Without `--config`, `grpo train` takes a default recipe, and lists what
that sets. A command that names no data and nothing about lyrics gets `quickstart.yaml`. Any other gets
[as much of `lyrics.yaml`](lyric-task.md#rows-and-prompts) as suits its rows and its rewards.

Each value is parsed as its setting's type, so `5e-6` and `True` work. JSON is parsed as Hjson, as DeepSpeed does, so it
may hold comments and trailing commas. A key that appears twice is refused. Keys and flags may be written with `-` or
`_`. `null` resets a setting to its default, or to the DeepSpeed config's value. The encoding of a recipe or a DeepSpeed
config is detected in the same way as [a data file's](data.md#sources).

## Which setting wins

A source wins over all those below it.

{table(["Source", "In `train` and `check`", "In `eval`", "In `generate`"], PRECEDENCE)}
Some settings take others with them. `rewards` drops a weaker source's `reward_weights`, `num_train_epochs` its
`max_steps`, and `warmup_steps` its `warmup_ratio`. A flag that names another `model` drops the recipe's
`model_revision`, and one that names other `data` drops its `dataset_config` and its splits. Rows that have their own
prompts take only the `model` of the default recipe.

## `grpo train` and `grpo check`

{"".join(sections)}## `grpo generate`

This and `grpo eval` also take the settings of [prompts](#prompts) and of [tools](#tools-environments-and-agents), and
{", ".join(f"`{key}`" for key in other_shared)}.

{settings_table(GenerateOptions, without=shared)}
## `grpo eval`

{settings_table(EvalOptions, without=shared)}
## `grpo serve`

This starts [a sampler for training](vllm.md#with-a-server), and is not for
[deploying a model](using.md#deploying-a-model). Any other flag goes on to vLLM.

{settings_table(ServeOptions)}"""


def with_table(name, header, rows):
    """Return a page that is written by hand, with a new version of its table that has this header."""
    header_line = re.escape(f"| {' | '.join(header)} |\n")
    page, count = re.subn(rf"(?m)^{header_line}(\|.*\n)*", lambda _: table(header, rows), read(DOCS / name))
    assert count == 1, (name, header)
    return page


def trl_page():
    rows = [[f"`{key}`", f"Taken as `{ours}`."] for key, ours in trl_keys.RENAMED.items()]
    rows += [[f"`{key}`", meaning] for key, meaning in trl_keys.CONVERTED.items()]
    for key, (values, advice) in trl_keys.FIXED.items():
        rows.append([f"`{key}`", f"Refused unless it is `{next(filter(None, values), 'null')}`. {advice}"])
    for reason, keys in itertools.groupby(trl_keys.NO_EFFECT, trl_keys.NO_EFFECT.get):
        rows.append([", ".join(f"`{key}`" for key in keys), f"No effect: {reason}."])
    return with_table("trl.md", ["TRL's key", "Here"], rows)


def models_page():
    """The table lists the families that tests/model/test_families.py runs."""
    rows = [[family.name, f"`{family.model_type}`", family.traits] for family in MATRIX.values()]
    return with_table("models.md", ["Family", "`model_type`", "What is particular to it"], rows)


PAGES = {"models.md": models_page, "settings.md": settings_page, "trl.md": trl_page}


@pytest.mark.parametrize("name", PAGES)
def test_generated_pages_are_current(name):
    assert read(DOCS / name) == PAGES[name](), "run `python -m tests.test_docs`"


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", read(page), flags=re.S)
    headings = re.findall("^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.glob("*.md")]:
        prose = re.sub(r"```.*?```", "", read(page), flags=re.S)
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                assert anchors_of(target).count(anchor) == 1, (page, name, anchor)


def test_the_readme_links_to_every_page():
    readme = read(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme] == []


def test_the_pages_that_the_source_names_exist():
    for pattern in ("grpo/**/*.py", "rewards/**/*.py", "bin/**/*.py", "configs/*.yaml"):
        for path in ROOT.glob(pattern):
            for name in re.findall(r"docs/([\w-]+\.md)", read(path)):
                assert (DOCS / name).exists(), (path, name)


def test_imports_point_one_way_as_the_map_says():
    rows = [
        line.split("|")[1]
        for line in (DOCS / "code.md").read_text().split("\n## ")[0].partition("Each package")[2].splitlines()
        if line[:3] == "| `"
    ]
    order = [name for row in rows for name in re.findall(r"`(\w+)/?`", row)]
    for path in (ROOT / "grpo").rglob("*.py"):
        package = path.relative_to(ROOT / "grpo").parts[0].removesuffix(".py")
        modules = [
            node.module for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        assert not any(module.startswith("grpo_rewards") for module in modules), path
        for module in modules if not package.startswith("__") else ():
            assert not module.startswith("grpo.") or order.index(module.split(".")[1]) <= order.index(package), (
                path,
                module,
            )


def run_in(folder, source):
    os.chdir(folder)
    exec(source, {})


@pytest.mark.smoke
@pytest.mark.launches
def test_the_python_example_runs_and_its_model_is_deployed(tmp_path, tiny_model):
    source, _ = python_examples("python.md")
    [deployment] = python_examples("using.md")
    assert len(source.splitlines()) < 30
    source = source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)
    source += "assert record['completion_ids']\n" + deployment
    assert "step 5/5" in Ranks(partial(run_in, tmp_path, source), tmp_path).wait().out


@pytest.mark.launches
def test_the_callback_example_stops_a_collapsed_run(toy, tmp_path):
    _, source = python_examples("python.md")
    (tmp_path / "watch.py").write_text(source)
    run = toy(temperature=1e-3, beta=0)
    assert "The entropy is 0.0" in run.train("--callbacks", f"{tmp_path}/watch.py:StopOnCollapse").out
    assert run.checkpoints() == ["1"]


@pytest.mark.launches
@pytest.mark.parametrize(("settings", "layout"), [({}, {}), ({"lora_rank": 2}, {"stage": 3, "ranks": 2})])
def test_the_sampler_example_trains_and_resumes_exactly(toy, tmp_path, settings, layout):
    source = python_examples("extending.md")[1]
    (tmp_path / "plain.py").write_text(source)
    run = toy(sampler=f"{tmp_path}/plain.py:Plain", save_steps=2, **settings)
    assert "Sampler: Plain" in run.train(**layout).out and max(run.column("sampler_gap")) < 1e-4
    expected = run.log()
    run.train("--resume", run.path / "checkpoint-2", **layout)
    assert run.log() == expected
    assert "no subclass of Backend" in run.refusal("--sampler", f"{tmp_path}/plain.py:PlainSampler")
    assert "needs a server or the built-in sampler, and Plain is neither" in run.refusal("--max_staleness", 1)


if __name__ == "__main__":
    for name, render in PAGES.items():
        (DOCS / name).write_text(render(), encoding="utf-8")
