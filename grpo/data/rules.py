"""The rules by which rows are read and refused."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataRules:
    """A new run gets the defaults. A stored run keeps the rules that it began with; see checkpoint/migrate.py."""

    # Reading
    parses_messages: bool = True  # text that spells a list of messages is read as those messages
    avoids_trained_split: bool = True  # `eval_data` that names the training dataset means its held-out split
    shows_tags: bool = True  # rewards see tags such as `<think>`, even if they are special tokens

    # Refusing
    refuses_misread_files: bool = True  # if False, what a reader objects to is only a warning
    refuses_faults: bool = True  # if False, rows that would teach the wrong thing are only a warning
    refuses_changing_rows: bool = True  # a dataset that makes its rows on reading must make the same ones each time
    refuses_long_demonstrations: bool = True  # if False, the warm start cuts them to max_completion_length

    # The data fingerprint
    fingerprint_prefix: str = "2-"  # the version of these rules, by which a stored run's rules are found again
    fingerprints_skipped_eval_data: bool = False  # whether a stream skips the rows of `eval_data` is hashed too


DEFAULT_RULES = DataRules()
