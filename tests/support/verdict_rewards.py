"""Rewards and metrics with which a tiny model really learns, or really goes wrong."""

STOP = 0


def brief_letters(completions, completion_ids):
    """A healthy reward: it pays for letters, and for ending in time."""
    return [
        (sum(map(str.isalpha, text)) / max(len(ids) - 1, 1) + (ids[-1] == STOP)) / 2
        for text, ids in zip(completions, completion_ids, strict=True)
    ]


def never(completions):
    return [0.0] * len(completions)


def seldom(completion_ids):
    """One completion in a step earns it."""
    return [float(index == 0) for index in range(len(completion_ids))]


def says_nothing(completion_ids):
    return [1 / len(ids) for ids in completion_ids]


def goes_on(completions):
    return [len(text) / 12 for text in completions]


def has_digit(completions):
    return [float(any(map(str.isdigit, text))) for text in completions]


def turns_bad(completions, completion_ids, step):
    """Like `brief_letters`, until step 14. From then on the reward is small, whatever the model does."""
    return [score / (1 if step < 14 else 10) for score in brief_letters(completions, completion_ids)]


def common_or_rare(completions):
    """A start with "a" earns a little. One with "b" earns more, but a model that was taught "abc" seldom tries it."""
    return [{"a": 0.3, "b": 0.35}.get(text[:1], 0.0) for text in completions]
