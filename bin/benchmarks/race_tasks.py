"""The race's tasks. Each makes its rows from a seed, and a small real model learns it in minutes.

The defaults were tuned on the first three alone. The words and sentence frames are model-written.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from bin.benchmarks.workloads import SMALL_MODEL

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TRAINING_ROWS = 1024
HELD_OUT_ROWS = 40

NAMES = "Anna Ben Carla David Emma Frank Grace Henry Irene Jack Karen Leo Maria Nick Olga Paul Rosa Sam Tina Victor"
CITIES = "Paris Rome Berlin Madrid London Tokyo Cairo Lima Oslo Dublin Vienna Boston Sydney Athens Moscow Delhi"
ANIMALS = "dog cat horse cow sheep goat duck fox wolf bear lion tiger rabbit mouse frog owl deer pig monkey snake"
PLACES = "river garden bridge school market forest station church harbor castle farm tower lake road hill beach"
TIMES = "morning evening night afternoon"

Row = dict[str, Any]


@dataclass(frozen=True)
class RaceTask:
    make_row: Callable[[random.Random], tuple[str, str]]  # a question and its answer
    score: Callable[[str, str], float]  # of a completion, given the answer. It lies between 0 and 1
    target: float  # for the mean score of greedy completions of the held-out rows
    max_completion_length: int
    max_steps: int = 50
    model: str = SMALL_MODEL

    def rows(self) -> tuple[list[Row], list[Row]]:
        """Return the training rows and the held-out rows. They share no question, and are the same for every seed."""
        rng = random.Random(0)
        answers: dict[str, str] = {}
        while len(answers) < TRAINING_ROWS + HELD_OUT_ROWS:
            question, answer = self.make_row(rng)
            answers[question] = answer
        rows = [{"prompt": [{"role": "user", "content": text}], "answer": answer} for text, answer in answers.items()]
        return rows[HELD_OUT_ROWS:], rows[:HELD_OUT_ROWS]

    def reward(self, completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
        texts = [turns[-1]["content"].strip() for turns in completions]
        return list(map(self.score, texts, answer))


def pick(rng: random.Random, words: str) -> str:
    return rng.choice(words.split())


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def extraction_row(rng: random.Random) -> tuple[str, str]:
    animal = pick(rng, ANIMALS)
    sentence = f"In the {pick(rng, TIMES)}, {pick(rng, NAMES)} saw a {animal} near the {pick(rng, PLACES)}."
    return f"{sentence}\nWhich word of that sentence is an animal? Answer with that word alone.", animal


def extraction_score(text: str, answer: str) -> float:
    """The answer's share of the completion's words. A repeated answer counts once."""
    words = words_of(text)
    return 1 / len(words) if answer in words else 0.0


def format_row(rng: random.Random) -> tuple[str, str]:
    name = pick(rng, NAMES)
    age = rng.randrange(18, 90)
    request = 'Write that on one line as "name: NAME, age: AGE".'
    return f"{name} is {age} years old.\n{request}", f"name: {name}, age: {age}"


def format_score(text: str, answer: str) -> float:
    """The share of the characters that the completion and the answer have in common, in order."""
    return SequenceMatcher(None, text, answer).ratio()


def length_row(rng: random.Random) -> tuple[str, str]:
    subject = f"{pick(rng, NAMES)}, a {pick(rng, ANIMALS)} and a {pick(rng, PLACES)}"
    return f"Write a sentence of exactly six words about {subject}.", "6"


def length_score(text: str, answer: str) -> float:
    """An unfinished sentence earns a tenth, or a model could fill its tokens with a few endless words."""
    closeness = 1 / (1 + abs(len(text.split()) - int(answer)))
    return closeness if text.rstrip('"').endswith((".", "!", "?")) else closeness / 10


def arithmetic_row(rng: random.Random) -> tuple[str, str]:
    first = rng.randrange(10, 90)
    second = rng.randrange(2, 20)
    return f"What is {first} + {second}? Reply with the number alone.", str(first + second)


def arithmetic_score(text: str, answer: str) -> float:
    """Nothing unless the completion ends in the sum, and then less for each word before that."""
    words = words_of(text)
    return 1 / len(words) if words[-1:] == [answer] else 0.0


def exact_score(text: str, answer: str) -> float:
    return float(text.removesuffix(".") == answer)


def tool_call_row(rng: random.Random) -> tuple[str, str]:
    function = rng.choice(["weather", "time"])
    city = pick(rng, CITIES)
    request = f"{pick(rng, NAMES)} asks in the {pick(rng, TIMES)}: what is the {function} in {city}?"
    tools = 'You can call get_weather(city) and get_time(city), as in get_time("Kyiv").'
    return f"{tools}\n{request}\nReply with the call alone.", f'get_{function}("{city}")'


TASKS = {
    "extraction": RaceTask(extraction_row, extraction_score, target=0.9, max_completion_length=16),
    "format": RaceTask(format_row, format_score, target=0.95, max_completion_length=16),
    "length": RaceTask(length_row, length_score, target=0.7, max_completion_length=20),
    "arithmetic": RaceTask(arithmetic_row, arithmetic_score, target=0.8, max_completion_length=16, model=LARGER_MODEL),
    "tool_call": RaceTask(tool_call_row, exact_score, target=0.9, max_completion_length=16, model=LARGER_MODEL),
}
