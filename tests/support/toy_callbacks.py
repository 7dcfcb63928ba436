"""Callbacks that tests name as `file.py:name`."""

import dataclasses
import json
import os
import signal
import threading
import time
from pathlib import Path

import grpo


class RecordGroups(grpo.Callback):
    """Writes the last step's rollouts to groups.json in the run folder."""

    def on_start(self, info):
        self.path = Path(info.config.output_dir) / "groups.json"

    def on_step_end(self, result):
        groups = [[[r.prompt_ids, r.completion_ids, r.reward] for r in group.rollouts] for group in result.groups]
        self.path.write_text(json.dumps(groups))


class RecordEveryStep(RecordGroups):
    """Writes each step's rollouts to groups-N.json."""

    def on_step_end(self, result):
        self.path = self.path.with_name(f"groups-{result.step}.json")
        super().on_step_end(result)


class RecordSamplerLogprobs(RecordGroups):
    """Writes each step's tokens, and the log-probs that they were drawn with, to logprobs-N.json."""

    def on_step_end(self, result):
        rollouts = [rollout for group in result.groups for rollout in group.rollouts]
        drawn = [[r.prompt_ids, r.completion_ids, r.sampler_logprobs] for r in rollouts]
        self.path.with_name(f"logprobs-{result.step}.json").write_text(json.dumps(drawn))


class Narrate(grpo.Callback):
    def say(self, *words):
        print("rank", os.environ["RANK"], *words, flush=True)

    def on_start(self, info):
        self.say("start", info.step, info.total_steps)

    def on_warm_step_end(self, result):
        self.say("warm", result.step)

    def on_step_end(self, result):
        self.say("step", result.step, result.metrics["reward"])

    def on_evaluate(self, result):
        self.say("evaluate", result.step)

    def on_save(self, checkpoint):
        self.say("save", checkpoint.name)

    def on_end(self, final):
        self.say("end", final and final.name)


class SaveAndStop(grpo.Callback):
    def __init__(self, save_at, stop_at):
        self.save_at, self.stop_at = save_at, stop_at

    def on_step_end(self, result):
        if result.step == self.save_at:
            self.request_save()
        if result.step == self.stop_at:
            self.request_stop()


save_at_1_and_stop_at_3 = SaveAndStop(1, 3)


class StopInWarmStart(grpo.Callback):
    def on_warm_step_end(self, result):
        self.request_stop()


class RaiseInWarmStart(grpo.Callback):
    def on_warm_step_end(self, result):
        raise ConnectionError("the dashboard is away")


class RaiseAtStep2(grpo.Callback):
    def on_step_end(self, result):
        if result.step == 2:
            raise ConnectionError("the dashboard is away")


@dataclasses.dataclass(frozen=True)
class RaiseOnSave(grpo.Callback):
    def on_save(self, checkpoint):
        raise ConnectionError("the upload failed")


class HangAtStep2(grpo.Callback):
    def on_step_end(self, result):
        if result.step == 2:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
            time.sleep(600)
