"""The sample data that ships with the package, which a shipped recipe names by its file's name alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpo.config.arguments import Arguments
from grpo.config.parts import parts_of
from grpo.config.recipe import Config
from grpo.errors import InputError
from grpo.files import shipped


def or_shipped_sample(say: Callable[[str], None], source: Any) -> Any:
    if sample := _sample_for(source):
        say(f"There is no {source} here, so the shipped sample is taken: {sample}")
        return str(sample)
    return source


def refuse_unasked_samples(arguments: Arguments, config: Config, stored: dict[str, Any] | None) -> None:
    """Raise if the user's own flag or recipe names a missing file, for which a sample of that name would stand in.

    `stored` holds the settings of a resumed run, which goes on with the data that it began with.
    """
    shipped_keys = arguments.explicit_settings(resuming=stored is not None)[1]
    if "data" in shipped_keys or (stored and stored["recipe"]["data"] == config.stored()["data"]):
        return
    for part in parts_of(config.data, None, None):
        if sample := _sample_for(part.path):
            raise InputError(
                f"There is no data file '{part.path}' in {Path.cwd()}. Give your file's path. To train on the shipped "
                f"sample of that name, give its path: {sample}"
            )


def _sample_for(source: Any) -> Path | None:
    is_missing = isinstance(source, str) and not Path(source).exists()
    return shipped("grpo_data", source) if is_missing else None
