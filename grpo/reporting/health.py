"""Warnings about steps that teach nothing, and about a sampler that disagrees with the trainer."""

import math
from collections import defaultdict, deque
from pathlib import Path
from statistics import fmean

from grpo.config.recipe import RunConfig
from grpo.console import Console
from grpo.data.messages import text_of
from grpo.data.slices import slice_of
from grpo.reporting.callback import Callback
from grpo.reporting.causes import DESTRUCTIVE_KL, collapse_of, flatness_of, is_solved, truncation_of
from grpo.reporting.history import History
from grpo.runtime.hardware import ROUNDING_LIMITS
from grpo.specs import Spec
from grpo.types import Group, StepResult, TrainState, rollouts_of

FLAT_STEPS_TO_WARN = 3
STEPS_BETWEEN_WARNINGS = 100
LOW_IMPORTANCE_WEIGHT = 0.5
UNSCORED_JUMP = 0.3
RECENT_STEPS = 20
GROUPS_TO_OWN = 32


class OwnRows:
    """Tells the rows that a reward is meant to score from those of other tasks, where it returns None on purpose.

    A group that only other rewards score counts as another task's. The exception is a kind of group that this reward
    has so far always scored, at least GROUPS_TO_OWN times. Two groups are of one kind if they have the same slice and
    are scored by the same other rewards.
    """

    def __init__(self, slice_column: str | None) -> None:
        self.slice_column = slice_column
        self.answered: set[str] = set()
        self._scored_groups = defaultdict[tuple[str, str | None, frozenset[str]], float](float)

    def include(self, name: str, group: Group) -> bool:
        """Record the group, and return whether the reward of this name is meant to score it."""
        answers = {
            reward for rollout in group.rollouts for reward, score in rollout.rewards.items()
            if score is not None or reward in rollout.failures
        }  # fmt: skip
        self.answered |= answers
        kind = name, slice_of(group.example.row, self.slice_column), frozenset(answers - {name})
        if name in answers:
            self._scored_groups[kind] += 1
        elif answers and self._scored_groups[kind] < GROUPS_TO_OWN:
            self._scored_groups[kind] = -math.inf  # this kind can never become the reward's own
            return False
        return True


class HealthWarnings(Callback):
    def __init__(self, console: Console, state: TrainState, config: RunConfig, folder: Path) -> None:
        self.console = console
        self.folder = folder
        self.state = state
        self.config = config
        self._unscored = defaultdict[str, deque[float]](lambda: deque(maxlen=RECENT_STEPS))
        self._own_rows = OwnRows(config.slice_column)
        self._is_resumed = state.step > 0
        self._last_update_kl = 0.0

    def on_step_end(self, result: StepResult) -> None:
        if self.config.mask_truncated_completions and result.metrics["truncated"] == 1:
            self.console.warn(
                "Every completion of this step was truncated and masked, so it teaches nothing. "
                "Raise max_completion_length, or turn mask_truncated_completions off."
            )
        if self._last_update_kl >= DESTRUCTIVE_KL:
            self._check_collapse()
        self._last_update_kl = result.metrics["update_kl"] or 0.0
        if self.state.flat_steps % STEPS_BETWEEN_WARNINGS == FLAT_STEPS_TO_WARN and not self.config.is_taught:
            self._explain_flatness()
        if not result.metrics["policy_lag"]:  # a sampler with older weights is expected to differ
            self._check_sampler_gap(result)
        self._check_importance_weights(result)
        self._check_unscored_shares(result)
        self._check_tool_calls(result)
        self._check_lost_rollouts(result.groups, f"step {result.step}", result.step // STEPS_BETWEEN_WARNINGS)

    def on_evaluate(self, result: StepResult) -> None:
        self._check_lost_rollouts(result.sampled + result.groups, "this evaluation", f"evaluation {result.step}")

    def on_end(self, final: Path | None) -> None:
        if not final or self._is_resumed:
            return
        for name in self._unscored.keys() - self._own_rows.answered:
            self.console.warn(f"The reward '{name}' returned None for every completion of this run.")

    def _check_collapse(self) -> None:
        collapse = collapse_of(History.read(self.folder, self.config, self.state))
        if collapse:
            self.console.warn(collapse, once="collapse")

    def _explain_flatness(self) -> None:
        history = History.read(self.folder, self.config, self.state)
        collapse = collapse_of(history)
        if collapse:
            self.console.warn(collapse, once="collapse")
        elif is_solved(history):
            self.console.say(flatness_of(history), once="solved")
        else:
            causes = " ".join(filter(None, [flatness_of(history), truncation_of(history)]))
            self.console.warn(
                f"Most groups have been flat for {self.state.flat_steps} steps: their completions earn the same "
                f"reward, so GRPO has little to learn from. {causes}"
            )

    def _check_unscored_shares(self, result: StepResult) -> None:
        """Warn if a reward's unscored share jumps above its recent mean. A steady share may be intended."""
        rollouts = rollouts_of(result.groups)
        for name in rollouts[0].rewards:
            is_agent = self.config.agent is not None and name == Spec.of(self.config.agent).name
            if is_agent and not self._unscored.get(name) and result.metrics[f"rewards/{name}"] is None:
                continue  # an agent need not return a score
            own = rollouts_of([group for group in result.groups if self._own_rows.include(name, group)])
            own = [rollout for rollout in own if not rollout.why_lost]
            recent = self._unscored[name]
            if not own:
                continue
            scores = [rollout.rewards[name] for rollout in own]
            share = fmean(score is None or math.isnan(score) for score in scores)
            failure = next((rollout.failures[name] for rollout in rollouts if name in rollout.failures), None)
            usual = fmean(recent) if recent else 0.0
            if share - usual >= UNSCORED_JUMP and (recent or failure or share == 1 or is_agent):
                if failure:
                    effect = f"It failed ({failure}), so those completions teach nothing."
                else:
                    effect = "It returned None or NaN, so those completions are ranked by the other rewards alone."
                self.console.warn(
                    f"The reward '{name}' left {share:.0%} of step {result.step} unscored, against {usual:.0%} before. "
                    f"{effect}",
                    once=f"unscored {name} {result.step // RECENT_STEPS}",
                )
            recent.append(share)

    def _check_tool_calls(self, result: StepResult) -> None:
        calls = result.metrics.get("tool_calls") if self.config.is_multi_turn and self.config.agent is None else None
        if not calls or result.metrics["tool_failures"] < calls:
            return
        messages = [message for rollout in rollouts_of(result.groups) for message in rollout.messages]
        example = next((text_of(message) for message in messages if message["role"] == "tool"), "")
        advice = " A tool that uses signals needs tool_workers 0." if "main thread" in example else ""
        self.console.warn(
            f"Every tool call of step {result.step} failed, and the model was told so: {example:.300}{advice}",
            once=f"tool_failures {result.step // STEPS_BETWEEN_WARNINGS}",
        )

    def _check_lost_rollouts(self, groups: list[Group], where: str, occasion: object) -> None:
        rollouts = rollouts_of(groups)
        reasons = [rollout.why_lost for rollout in rollouts if rollout.why_lost]
        if reasons:
            self.console.warn(
                f"The agent failed in {len(reasons)} of the {len(rollouts)} rollouts of {where}, which are neither "
                f"scored nor trained on. The first:\n{reasons[0]}",
                once=f"lost {occasion}",
            )

    def _check_importance_weights(self, result: StepResult) -> None:
        weight = result.metrics.get("importance_weight")
        if weight is not None and weight < LOW_IMPORTANCE_WEIGHT:
            self.console.warn(
                f"The mean importance weight is {weight:.2g} at step {result.step}, so the sampler's correction "
                "discards most of the gradient. A whole completion's weight drifts with its length: set "
                "vllm_importance_sampling_mode to token_truncate, or lower learning_rate if rollouts lag.",
                once=f"importance_weight {result.step // STEPS_BETWEEN_WARNINGS}",
            )

    def _check_sampler_gap(self, result: StepResult) -> None:
        gap = result.metrics["sampler_gap"]
        precision = self.config.precision
        # The temperature divides the logits, and their rounding errors with them.
        limit = ROUNDING_LIMITS[precision] / min(self.config.temperature, 1)
        if gap is not None and gap > limit:
            self.console.warn(
                f"sampler_gap is {gap:.2g} at step {result.step}, and rounding in {precision} stays below {limit:.2g}. "
                "The sampler and the trainer disagree about the same tokens, so the gradient is biased. Try a wider "
                "precision. If the gap stays, report it with the model's name and the device.",
                once=f"sampler_gap {result.step // STEPS_BETWEEN_WARNINGS}",
            )
