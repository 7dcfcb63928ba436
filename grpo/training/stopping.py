"""What a run saves and says when an error or a signal ends it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from grpo.checkpoint.format import checkpoint_name
from grpo.checkpoint.save import Checkpointer
from grpo.console import Console
from grpo.errors import (
    CallbackError,
    EpisodeError,
    ImageError,
    Interrupted,
    LossError,
    NumericalStop,
    OutOfMemory,
    RewardError,
    SamplerError,
    StreamError,
)
from grpo.files import to_json
from grpo.runtime.lost_ranks import all_ranks_arrive
from grpo.runtime.phases import phase
from grpo.types import TrainState

RAISED_ON_ALL_RANKS = (
    Interrupted, RewardError, EpisodeError, CallbackError, SamplerError, LossError, StreamError, ImageError,
)  # fmt: skip


@contextmanager
def saving_on_stop(
    state: TrainState, checkpoints: Checkpointer, console: Console, has_finished: Callable[[], bool]
) -> Iterator[None]:
    """On an error, save the last finished step if possible. Every error but OutOfMemory is raised on all ranks."""
    folder = checkpoints.folder
    world = checkpoints.world

    def save() -> None:
        try:
            checkpoints.save(state)
        except CallbackError as error:  # from `on_save`; it must not hide why the run stops
            console.warn(str(error))

    try:
        yield
    except RAISED_ON_ALL_RANKS as error:
        if not checkpoints.can_save(state):
            console.say("Stopping. The step has made some of its updates, so nothing more is saved.")
            raise
        console.say("Stopping. Saving the last finished step.")
        save()
        if has_finished() and not isinstance(error, Interrupted):
            console.say(f"Training had finished. The model is in {checkpoints.save_final(state)}")
        console.say(f"Go on with: --resume {folder.path / checkpoint_name(state)}")
        raise
    except OutOfMemory as error:
        has_trained = state.step > 0 or state.warm_step > 0
        if has_trained and all_ranks_arrive(world) and all(world.gather(checkpoints.can_save(state))):
            console.say("Out of memory. Saving the last finished step.")
            with suppress(OutOfMemory), phase("saving"):
                save()
                error.checkpoint = folder.path / checkpoint_name(state)
        raise
    except NumericalStop as stop:
        diagnosis = stop.diagnosis
        path = folder.path / "diagnosis.json"
        diagnosis.step = state.step + 1
        if state.in_warm_start:
            diagnosis.step = state.warm_step + 1
            diagnosis.advice = f"This is a step of the warm start. {diagnosis.advice}"
        world.on_rank0(lambda: folder.write(path.name, to_json(asdict(diagnosis), indent=1)))
        console.say(f"Stopping. Wrote {path}")
        if diagnosis.stage != "weights" and checkpoints.can_save(state):
            save()
        raise
