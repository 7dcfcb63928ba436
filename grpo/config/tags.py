"""Tags that classify a setting on its field: `rewards: Annotated[list[Any], Tag.CODE | Tag.TASK]`.

Code that treats a kind of setting specially calls `keys_with(tag)`, so a new setting needs only the right tags.
"""

from dataclasses import dataclass
from enum import Flag, auto


class Tag(Flag):
    # What the value is.
    PATH = auto()  # it may be a local path, which is stored absolute
    FILES = auto()  # its flag takes several names, and a comma is part of a name
    ROWS = auto()  # from Python, it may hold the rows themselves
    CODE = auto()  # it holds specs, as in grpo/specs.py
    VERBATIM = auto()  # its flag is free text, in which "none" and commas mean nothing
    PAIRS = auto()  # its flag is `name=value` pairs, whose values may hold commas
    FREE_FORM = auto()  # it is a mapping for another library, so a recipe's values take the types that they spell
    NULL_IS_A_CHOICE = auto()  # `null` is a value, and does not restore the default
    INTERVAL = auto()  # a number of steps, or a share of the run if it is below 1
    PRIVATE = auto()  # it names a server or may hold a secret, so it is not shared, nor taken from a stranger's run
    # What depends on it.
    TASK = auto()  # a trained model remembers it, in task.json
    DATA = auto()  # it decides which rows train, so it may explain why a resume finds different data
    ADAPTER = auto()  # it decides which weights train, so a resume cannot change it
    HELD_OUT = auto()  # a resume that changes it forgets the held-out rewards so far
    # For `grpo generate` and `grpo eval`.
    COMMAND_ONLY = auto()  # it has the name of a training setting, and does not replace that setting


@dataclass(frozen=True)
class Replaces:
    """Giving this setting drops the value that a weaker source has for `key`."""

    key: str


@dataclass(frozen=True)
class BelongsTo:
    """A flag that changes `key` drops the recipe's value of this setting."""

    key: str
