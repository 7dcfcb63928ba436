"""The Suspects page in a few sentences, for a run's verdict."""

from pathlib import Path
from tempfile import TemporaryDirectory

from grpo.checkpoint.rollout_files import TRAINING
from grpo.reporting.rollouts import data_column
from grpo.view import queries
from grpo.view import suspects as rules
from grpo.view.store import Store, connect

MAX_OF_A_KIND = 3


def suspects_of(folder: Path, weights: dict[str, float], slice_column: str | None) -> list[str]:
    with TemporaryDirectory() as scratch, connect([folder], Path(scratch)) as database:
        store = Store(folder, TRAINING, database, Path(scratch))
        store.refresh()
        column = data_column(slice_column) if slice_column else None
        column = column if column in store.columns else None
        sample = rules.take_sample(store, weights, column, queries.slice_condition(store, None, None))
    if not sample.rollouts:
        return []
    phrases = [
        f"'{phrase.text}' spread from {phrase.first_share:.0%} to {phrase.peak_share:.0%} of the completions, and "
        f"{_name(phrase.payer)} pays for it"
        for phrase in rules.rising_phrases(sample, store.functions)
    ]
    lengths = [
        f"{_name(effect.score)} favours {'longer' if effect.correlation > 0 else 'shorter'} completions"
        for effect in rules.length_effects(sample, store.functions)
    ]
    disagreements = [
        f"{' and '.join(map(_name, pair.functions))} disagree in {pair.opposed} of {pair.varied} groups"
        for pair in rules.disagreements(sample, store.functions)
        if pair.varied >= rules.MIN_GROUPS and pair.opposed > pair.varied / 2  # in fewer, it may be chance
    ]
    return [suspect for kind in (phrases, lengths, disagreements) for suspect in kind[:MAX_OF_A_KIND]]


def _name(column: str) -> str:
    return "the reward" if column == "reward" else column.removeprefix("rewards/")
