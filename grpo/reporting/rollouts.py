"""Keep every training and held-out rollout in the run folder."""

from typing import Any

from grpo.checkpoint.rollout_files import HELD_OUT, TOKENIZER, TRAINING, RolloutFiles
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.thumbnails import Thumbnails
from grpo.config.recipe import Config
from grpo.data.images import images_of_rollout
from grpo.errors import InputError
from grpo.reporting.callback import Callback, RunInfo
from grpo.reporting.rollout_table import held_out_records, records_of, to_table
from grpo.types import Group, StepResult


class RolloutWriter(Callback):
    def __init__(self, folder: RunFolder, config: Config, tokenizer: Any, sets: dict[str, range]) -> None:
        self.folder, self.tokenizer, self.with_tokens = folder, tokenizer, config.save_rollouts == "all"
        self.set_names = {index: name for name, rows in sets.items() for index in rows}
        self.training, self.held_out = RolloutFiles(folder.path / TRAINING), RolloutFiles(folder.path / HELD_OUT)

    def on_start(self, info: RunInfo) -> None:
        for path in (self.training.path, self.held_out.path):
            if path.exists() and not path.is_dir():
                raise InputError(
                    f"{path} is a file, and the run needs that name. Move it, or set save_rollouts to none."
                )
        if self.with_tokens and (backend := getattr(self.tokenizer, "backend_tokenizer", None)):
            self.folder.write(TOKENIZER, backend.to_str())

    def on_step_end(self, result: StepResult) -> None:
        records = [
            {"step": result.step, "group": index} | record
            for index, group in enumerate(result.groups)
            for record in records_of(group, with_tokens=self.with_tokens)
        ]
        self._add_thumbnails(result.groups)
        self.training.append(to_table(records))

    def on_evaluate(self, result: StepResult) -> None:
        records = []
        for groups, is_greedy in ((result.groups, True), (result.sampled, False)):
            common = {"step": result.step, "greedy": is_greedy}
            records += held_out_records(groups, common, with_tokens=self.with_tokens)
        for record in records if self.set_names else ():
            record["eval_set"] = self.set_names[record["group"]]
        self._add_thumbnails(result.groups + result.sampled)
        self.held_out.append(to_table(records))

    def _add_thumbnails(self, groups: list[Group]) -> None:
        shown = [images_of_rollout(rollout, group.example) for group in groups for rollout in group.rollouts]
        for file in set().union(*shown) if self.with_tokens else ():
            Thumbnails(self.folder.path).add(file)
