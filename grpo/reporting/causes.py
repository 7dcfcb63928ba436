"""Why a run does not learn, or learns the wrong thing. Each rule reads the logs, and names the setting to change.

A rule returns a few sentences, or None if it finds nothing. docs/runs.md lists the rules.
"""

import math
import re
from itertools import accumulate
from statistics import fmean, median

from grpo.objective.adaptive_rate import MAX_TOKEN_TARGET, ROUNDING_KL, RateController
from grpo.reporting.change import change_of_steps
from grpo.reporting.history import History

DESTRUCTIVE_KL = 1.0
IDLE_SHARE = 0.1  # of the KL that `auto` aims at
MOSTLY = 0.5
NEARLY_ALL = 0.97
LEAST_GAIN = 0.1  # of what the greedy answers lacked at the start
LOW_HEIGHT = 0.25
HIGH_HEIGHT = 0.75
MANY_TRUNCATED = 0.3
MANY_LOST = 0.2
MIN_PROMPTS = 12  # that got the same answer
LOWER_IS_BETTER = re.compile("loss|error|fail|miss|wrong|length|refus|hallucin|toxic|repe[at]|^[cwt]er$", re.IGNORECASE)
NO_METRIC = re.compile("reward|unscored/|=|step$|turns$|tool_calls$|branches$|^lost$|teacher_kl")  # the trainer's keys


def find_causes(history: History, controller: RateController, *, lacks_gain: bool) -> list[str]:
    """Return what is wrong with a finished run. A collapse stands alone, since it causes the other symptoms."""
    collapse = collapse_of(history)
    if lacks_gain and not collapse:
        collapse = _destructive_step(history, least_loss=0)
    if collapse:
        return [collapse]
    main_cause = _one_answer(history)
    if lacks_gain and not main_cause:
        main_cause = flatness_of(history) if _ends_flat(history) else _idle_policy(history, controller)
    main_cause = main_cause or _settled(history)
    truncation = truncation_of(history) if lacks_gain or not _is_truncation_harmless(history) else None
    causes = [_many_lost(history), main_cause, _gamed_reward(history), truncation]
    return list(dict.fromkeys(filter(None, causes)))


def collapse_of(history: History) -> str | None:
    return _destructive_step(history, least_loss=0.25) or _fall_from_peak(history)


def is_solved(history: History) -> bool:
    """Return whether the late rewards are near the highest of the run."""
    reward = history.late("reward")
    is_high = reward is not None and (history.height(reward) or 0) >= HIGH_HEIGHT
    return is_high and not (_one_answer(history) or _unpaid_functions(history) or _many_lost(history))


def flatness_of(history: History) -> str:
    """Explain why most groups are flat."""
    reward = history.late("reward")
    if reward is None:
        return "No function gives a number. Check why the rewards return None."
    height = history.height(reward)
    first_cause = _many_lost(history) or _one_answer(history)
    if first_cause:
        return first_cause
    if is_solved(history):
        return (
            f"Most completions earn about {reward:.2g}, near the best of this run. If that is all that the task pays, "
            "little is left to learn, so use harder rows. Otherwise the model has settled on a poor answer, so reword "
            "the prompt or add easier rows."
        )
    unpaid = _unpaid_functions(history)
    if unpaid and reward != 0:
        return f"No completion has earned anything from {' or '.join(unpaid)}. {_first_successes(history)}"
    if (history.late("identical_groups") or 0) > MOSTLY:
        return "A prompt's completions are mostly identical, so none can be preferred. Raise temperature or beta."
    if height is None and reward == 0:
        return f"Every reward is 0, so the model probably misses the answer's format. {_first_successes(history)}"
    if height is not None and height <= LOW_HEIGHT:
        return f"The model seldom earns a reward: the mean is {reward:.2g}. {_first_successes(history)}"
    if height is None:
        return (
            f"The reward is constant, at {reward:.2g}. If that is all that the task pays, the model already solves it, "
            "so use harder rows. Otherwise add a reward that tells completions apart."
        )
    return "The reward is too coarse to tell a prompt's completions apart. Add a continuous one."


def _many_lost(history: History) -> str | None:
    share = max([history.late("lost") or 0, *history.values("lost", history.evaluations[-1:])])
    if share < MANY_LOST:
        return None
    return (
        f"The agent loses {share:.0%} of its rollouts, and the reward counts only the others. If the model is at "
        "fault, have the agent stop in time and return a low score."
    )


def truncation_of(history: History) -> str | None:
    share = history.late("truncated") or 0
    if share < MANY_TRUNCATED:
        return None
    return (
        f"{share:.0%} of the completions are cut off at {history.config.max_completion_length} tokens, and scored "
        "unfinished. Raise max_completion_length."
    )


def _is_truncation_harmless(history: History) -> bool:
    """Return whether completions have always been cut off, as in a task that continues a text, or are so less often."""
    change = history.change("truncated")
    return fmean(history.values("truncated") or [0]) >= NEARLY_ALL or bool(change and change.is_fall)


def _unpaid_functions(history: History) -> list[str]:
    """Name the reward functions that have been 0 in every step."""
    keys = [key for key, weight in history.weights().items() if weight > 0 and set(history.values(key)) == {0}]
    return [key.removeprefix("rewards/") for key in keys]


def _first_successes(history: History) -> str:
    if history.config.warm_start_steps:
        return (
            "The warm start has not taught it enough. Start anew with more warm_start_steps, and see that the "
            "demonstrations earn the reward, with `grpo check`."
        )
    return "Give it first successes: set warm_start_steps, pay for partly right answers, or add easier rows."


def _destructive_step(history: History, least_loss: float) -> str | None:
    """Find a step that moved the policy very far, after which the reward lost more than this share of its height."""
    for index, line in enumerate(history.steps[:-1]):
        if (line.get("update_kl") or 0) < DESTRUCTIVE_KL:
            continue
        before = history.values("reward", history.steps[: index + 1][-history.window :])
        after = history.values("reward", history.steps[index + 1 :][-history.window :])
        if before and after and _lost_share(history, fmean(before), fmean(after)) > least_loss:
            return (
                f"The learning rate is too high. Step {line['step']} moved the policy by a KL of "
                f"{line['update_kl']:.2g}, where `auto` aims at {MAX_TOKEN_TARGET} at most, and the reward then "
                f"fell from {fmean(before):.2g} to {fmean(after):.2g}. {_slow_down(history)}"
            )
    return None


def _fall_from_peak(history: History) -> str | None:
    window = history.window
    lines = [line for line in history.steps if line.get("reward") is not None]
    rewards = history.values("reward")
    starts = range(len(rewards) - 2 * window + 1)
    totals = list(accumulate(rewards, initial=0))
    if not starts:
        return None
    start = max(starts, key=lambda start: totals[start + window] - totals[start])
    change = change_of_steps(rewards[start : start + window], rewards[-window:])
    # The peak was picked as the best of many, so chance alone puts it above the end. The fall must be twice the margin.
    if not change or change.size > -2 * change.margin or _lost_share(history, change.before, change.after) < 0.5:
        return None
    return (
        f"The run collapsed: its reward fell from {change.before:.2g} around step {lines[start + window // 2]['step']} "
        f"to {change.after:.2g}. {_slow_down(history)}"
    )


def _lost_share(history: History, before: float, after: float) -> float:
    """Return the share of a reward's height above the run's lowest that was lost."""
    height = history.height(before)
    return 1 - (history.height(after) or 0) / height if height else 0.0


def _slow_down(history: History) -> str:
    if not history.config.adapts_learning_rate:
        return "Start anew with learning_rate auto."
    rate = median(history.values("learning_rate"))
    return f"Start anew with learning_rate {rate / 2:.1g}, or with a higher beta."


def _idle_policy(history: History, controller: RateController) -> str | None:
    moves = history.values("update_kl")
    target_kl = controller.target_kl(history.late("completion_length") or math.inf)
    if not moves or fmean(moves) > IDLE_SHARE * target_kl + ROUNDING_KL[controller.precision]:
        return None
    highest = max(history.values("learning_rate"))
    auto_goes_higher = not history.config.adapts_learning_rate and controller.highest_rate >= 3 * highest
    advised = "auto" if auto_goes_higher else f"{3 * highest:.1g}"
    return (
        f"The learning rate is too low: a step moved the policy by a KL of only {fmean(moves):.1g}, where a run of "
        f"this length can take {target_kl:.1g}. Set learning_rate to {advised}."
    )


def _one_answer(history: History) -> str | None:
    share = history.late("commonest_answer") or 0
    prompts = history.config.prompts_per_step
    if share < NEARLY_ALL or prompts < 2 or prompts * min(history.window, len(history.steps)) < MIN_PROMPTS:
        return None
    return (
        f"The model gives one answer to every prompt: {share:.0%} of a step's completions are the same. See that the "
        "reward pays only for the right answer to each prompt. Then start anew, with a higher beta."
    )


def _ends_flat(history: History) -> bool:
    return (history.late("flat_groups") or 0) > MOSTLY


def _settled(history: History) -> str | None:
    """Find a run that has only grown surer of its greedy answers. Its rewards cannot show whether better ones exist."""
    greedy = history.values("greedy_reward", history.evaluations)
    if len(greedy) < 2 or not _ends_flat(history):
        return None
    exported = max(greedy[1:]) if history.config.load_best_model_at_end else greedy[-1]
    before = history.height(greedy[0])
    after = history.height(exported)
    if before is None or after is None or after - before > LEAST_GAIN * max(1 - before, 0):
        return None
    return (
        "The model has grown surer of its answers, but its greedy ones are no better, and it now seldom tries others. "
        "If they are right, use harder rows. Otherwise it sampled better ones too rarely, so start anew with more "
        "num_generations, a clearer prompt, or warm_start_steps on a few good answers."
    )


def _gamed_reward(history: History) -> str | None:
    change = history.change("reward")
    fallen = _fallen_functions(history) + _fallen_metrics(history)
    if not change or not change.is_rise or not fallen:
        return None
    return (
        f"The reward may be gamed: while it rose, {' and '.join(fallen)}. If you wanted no such fall, read the "
        "completions with `grpo view`, and mend the reward or its reward_weights."
    )


def _fallen_functions(history: History) -> list[str]:
    """Describe the reward functions of positive weight whose training mean fell by half."""
    changes = {name: history.change(name) for name, weight in history.weights().items() if weight > 0}
    return [
        f"{name.removeprefix('rewards/')} fell from {change.before:.2g} to {change.after:.2g}"
        for name, change in changes.items()
        if change and change.is_fall and change.before > 0 and change.after <= change.before / 2
    ]


def _fallen_metrics(history: History) -> list[str]:
    """Describe the held-out shares that fell by half, and by more than chance would move them."""
    if len(history.evaluations) < 2:
        return []
    first = history.evaluations[0]
    last = history.evaluations[-1]
    fallen = []
    for name in first.keys() & last.keys():
        before = first[name]
        after = last[name]
        if NO_METRIC.search(name) or LOWER_IS_BETTER.search(name) or before is None or after is None:
            continue
        if not 0 <= after <= before / 2 or before > 1:
            continue
        error = math.sqrt((before * (1 - before) + after * (1 - after)) / history.held_out_rows)
        if before - after > 2 * error:
            fallen.append(f"the held-out {name} fell from {before:.2g} to {after:.2g}")
    return sorted(fallen)
