"""Write a model card, and upload a saved model to the hub."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData
from huggingface_hub.utils import HFValidationError, validate_repo_id

from grpo.config.public import without_places
from grpo.errors import GrpoError, first_line
from grpo.files import UNFINISHED, to_json, write_text, writing
from grpo.hub import refuse_if_public
from grpo.model.adapters.files import ADAPTER_CONFIG

SIGNATURE = "This model was trained with [GRPO](https://arxiv.org/abs/2402.03300), by the `grpo` trainer."
PEFT_PLACEHOLDER = "# Model Card for Model ID"
BASE_TAG = "base_model:adapter:"


def write_card(folder: Path, name: str, base: str, dataset: str | None, tags: list[str], *, is_adapter: bool) -> bool:
    """Write README.md, unless a person has written one there. Return whether it was written."""
    path = folder / "README.md"
    if path.exists() and not any(mark.encode() in path.read_bytes() for mark in (SIGNATURE, PEFT_PLACEHOLDER)):
        return False
    base_model = _hub_name(base)
    dataset = _hub_name(dataset)
    data = ModelCardData(
        base_model=base_model, datasets=dataset, library_name="peft" if is_adapter else "transformers",
        model_name=name, pipeline_tag="text-generation", tags=[*tags, "grpo"],
    )  # fmt: skip
    lines = [SIGNATURE]
    lines += [f"It started from `{base_model}`."] if base_model else []
    lines += [f"Its prompts came from `{dataset}`."] if dataset else []
    folder.mkdir(parents=True, exist_ok=True)
    write_text(path, str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n# {name}\n\n{' '.join(lines)}\n")))
    return True


def has_card(folder: Path) -> bool:
    path = folder / "README.md"
    return path.exists() and PEFT_PLACEHOLDER.encode() not in path.read_bytes()


@contextmanager
def publishable_copy(save: Callable[[Path], None], folder: Path) -> Iterator[Path]:
    """Yield a new folder with only the model and the card. `folder` itself may hold the user's data and keys."""
    with writing(folder), TemporaryDirectory(prefix=UNFINISHED, dir=folder) as name:
        copy = Path(name)
        save(copy)
        shutil.copyfile(folder / "README.md", copy / "README.md")
        for path in copy.rglob(ADAPTER_CONFIG):
            config = json.loads(path.read_bytes())
            config["base_model_name_or_path"] = without_places(config["base_model_name_or_path"])
            write_text(path, to_json(config, indent=2))
        yield copy


def upload(
    copy: Path, repository: str, args: Any, message: str, token: str | None, revision: str | None
) -> tuple[str, str]:
    """Upload a `publishable_copy`. Return the repository's full name, and the commit's address."""
    token = token or args.hub_token
    revision = revision or args.hub_revision
    api = HfApi(token=token)
    try:
        name = api.create_repo(repository, private=args.hub_private_repo, exist_ok=True).repo_id
        if args.hub_private_repo:
            refuse_if_public(name, "model", token)
        if revision:
            api.create_branch(name, branch=revision, exist_ok=True)
        return name, api.upload_folder(repo_id=name, folder_path=copy, commit_message=message, revision=revision)
    except Exception as error:  # the hub's client and its HTTP library share no base class
        cause = first_line(error).replace(token, "***") if token else first_line(error)
        raise GrpoError(
            f"Cannot upload to {repository}: {cause}\nThe model is saved in {copy.parent}. Check the name, run "
            "`hf auth login` with a token that may write, and call push_to_hub() again."
        ) from None


def withhold_base_folder(path: Path) -> None:
    """Remove the folder of a local base model, which peft writes into any card beside an adapter."""
    card = ModelCard.load(path)
    if isinstance(card.data.base_model, str):
        card.data.base_model = _hub_name(card.data.base_model)
    tags = card.data.tags or []
    card.data.tags = [tag for tag in tags if not tag.startswith(BASE_TAG) or _hub_name(tag.removeprefix(BASE_TAG))]
    card.save(path)


def _hub_name(name: str | None) -> str | None:
    """Return the name if it can be one on the hub. A local path is not published."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return None
    return None if os.path.exists(str(name)) else name
