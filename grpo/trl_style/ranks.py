"""The parts of Accelerate's `Accelerator` and `PartialState` that scripts use around training."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

from grpo.errors import InputError
from grpo.runtime.process import environment, prepare_process
from grpo.trl_style.unsupported import missing


class Ranks:
    """This process's place among the ranks, as the launcher has set it. Only a collective call joins the others."""

    is_in_callback = False
    are_scoring_apart = False
    deepspeed_plugin = None  # TRL's callbacks ask for it, to learn whether the model object is sharded
    fsdp_plugin = None

    def __init__(self) -> None:
        prepare_process()
        self.process_index = int(os.environ.get("RANK", 0))
        self.local_process_index = int(os.environ.get("LOCAL_RANK", 0))
        self.num_processes = int(os.environ.get("WORLD_SIZE", 1))
        self.is_main_process = self.process_index == 0
        self.is_local_main_process = self.local_process_index == 0
        self.is_last_process = self.process_index == self.num_processes - 1
        self.use_distributed = self.num_processes > 1

    def __repr__(self) -> str:
        return f"Rank {self.process_index} of {self.num_processes}, on {self.device}"

    def __getattr__(self, name: str) -> Any:
        raise missing("trainer's accelerator", name, {})

    @property
    def state(self) -> Self:
        return self

    @property
    def device(self) -> Any:
        from grpo.runtime.hardware import local_device

        return local_device()

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        self._all_gather(None)

    def end_training(self) -> None:
        """Wait for the others. Each `train()` has closed its trackers, and the process group ends with the process."""
        self.wait_for_everyone()

    def main_process_first(self) -> Any:
        return self._in_turn(is_first=self.is_main_process)

    def local_main_process_first(self) -> Any:
        return self._in_turn(is_first=self.is_local_main_process)

    def gather(self, tensor: Any) -> Any:
        """Concatenate every rank's tensor."""
        import torch

        return torch.cat([torch.atleast_1d(part) for part in self._all_gather(tensor.detach().cpu())]).to(tensor.device)

    def gather_for_metrics(self, values: Any) -> Any:
        if isinstance(values, list):
            return [value for part in self._all_gather(values) for value in part]
        return self.gather(values)

    @contextmanager
    def split_between_processes(self, inputs: Any) -> Iterator[Any]:
        """Yield this rank's part of a sequence. A callback runs on rank 0 alone, and so gets all of it."""
        if Ranks.is_in_callback:
            yield inputs
            return
        size, extra = divmod(len(inputs), self.num_processes)
        start = self.process_index * size + min(self.process_index, extra)
        yield inputs[start : start + size + (self.process_index < extra)]

    @contextmanager
    def in_callback(self) -> Iterator[None]:
        """Mark a call of transformers' callbacks, which run on rank 0 while the other ranks wait."""
        was_in_callback = Ranks.is_in_callback
        Ranks.is_in_callback = True
        try:
            with _alone_for_accelerate() if self.use_distributed else nullcontext():
                yield
        finally:
            Ranks.is_in_callback = was_in_callback

    def unwrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        """Return the model, since a script's object is never wrapped or sharded."""
        return model

    def get_state_dict(self, model: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return model.state_dict()

    @contextmanager
    def _in_turn(self, *, is_first: bool) -> Iterator[None]:
        if not is_first:
            self.wait_for_everyone()
        yield
        if is_first:
            self.wait_for_everyone()

    def _all_gather(self, value: Any) -> list[Any]:
        if self.num_processes == 1:
            return [value]
        if Ranks.is_in_callback:
            raise InputError("Callbacks run on rank 0 alone, while the others wait, so they cannot call a collective.")
        if Ranks.are_scoring_apart:
            raise InputError(
                "With max_staleness and a server, each rank scores at its own pace, so a reward cannot gather."
            )
        prepare_process()
        from grpo.engine.launch import joined_world

        with joined_world() as world:
            return world.gather(value)


@contextmanager
def _alone_for_accelerate() -> Iterator[None]:
    """Show one process to Accelerate, if the script uses it. Its `gather_object` would wait for the others for ever."""
    accelerate = sys.modules.get("accelerate")
    if accelerate is None:
        yield
        return
    shared_state = accelerate.PartialState._shared_state
    scripts_state = dict(shared_state)
    shared_state.clear()
    with environment({"WORLD_SIZE": "1", "LOCAL_RANK": "-1"}):
        accelerate.PartialState()
    try:
        yield
    finally:
        shared_state.clear()
        shared_state.update(scripts_state)
