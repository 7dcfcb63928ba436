"""Compare models on the stanzas of data/songs.jsonl. It prints the counted columns of the table in docs/lyrics.md.

Whether a line is right and natural takes a reader. For that, it writes each line's translations in a random order.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from grpo_rewards.lyrics.languages import is_in_language
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.singability import rhyme_fit, syllable_target
from grpo_rewards.lyrics.sounds import count_syllables, rhyme_scheme

Row = dict[str, Any]
Share = tuple[float, int]  # a sum, and the count that it is divided by

LANGUAGES = {"en_to_zh": "Chinese", "zh_to_en": "English"}
FREE_PROMPT = "Translate this line of a song into {}. Reply with the translation alone.\n\n{}"


def read_rows(path: Any) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def generate(model: str, text: str, output: Path, *flags: str) -> Path:
    """Run `grpo generate` on the text. A finished output is kept, so a second run costs little."""
    if not output.exists() or output.suffix == ".jsonl":  # the command goes on with an unfinished file of rows
        source = output.with_name(f"source-{output.name}")
        source.write_text(text, encoding="utf-8")
        command = ["generate", "--model", model, "--input", str(source), "--output", str(output), *flags]
        subprocess.run([sys.executable, "-m", "grpo", *command], check=True)
    return output


def translate(system: str, stanzas: list[Row], folder: Path) -> list[Row]:
    """Return the stanzas, each with the system's translation as its `result`."""
    model, _, mode = system.partition(":")
    folder = folder / re.sub(r"\W+", "-", system).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    if mode == "free":
        return translate_freely(model, stanzas, folder)
    results: dict[str, str] = {}
    for direction in LANGUAGES:
        sources = [row["lyric"] for row in stanzas if row["type"] == direction]
        flags = ["--whole", "--best"] if mode == "best" else ["--whole"]
        song = generate(model, "\n\n".join(sources), folder / f"{direction}.txt", *flags)
        results |= dict(zip(sources, song.read_text(encoding="utf-8").split("\n\n"), strict=True))
    return [row | {"result": results[row["lyric"]]} for row in stanzas]


def translate_freely(model: str, stanzas: list[Row], folder: Path) -> list[Row]:
    """Ask a chat model for each line's translation, with no count. Whatever follows its first line is dropped."""
    prompts = [FREE_PROMPT.format(LANGUAGES[row["type"]], line) for row in stanzas for line in lines_of(row["lyric"])]
    text = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    flags = ["--max_completion_length", "48", "--chat_template_kwargs", '{"enable_thinking": false}']
    records = read_rows(generate(model, text, folder / "lines.jsonl", *flags))
    replies = (record["result"].strip().partition("\n")[0] for record in records)
    return [row | {"result": "\n".join(next(replies) for _ in lines_of(row["lyric"]))} for row in stanzas]


def exact_lines(row: Row) -> Share:
    """Count the lines that have their syllables. A line that stays in the source's language does not count."""
    target = syllable_target(None, row["lyric"])
    pairs = zip(row["result"].split("\n"), target, strict=False)
    exact = [count_syllables(line) == count and is_in_language(line, row["type"][-2:]) for line, count in pairs]
    return sum(exact), len(target)


def rhymes_kept(row: Row) -> Share:
    scheme = rhyme_scheme(row["lyric"])
    wanted = len(scheme) - len(set(scheme))
    is_translated = is_in_language(row["result"], row["type"][-2:])
    return (rhyme_fit(row["result"], scheme) or 0) * wanted * is_translated, wanted


def pooled(shares: Iterable[Share]) -> str:
    met, wanted = map(sum, zip(*shares, strict=True))
    return f"{met:.0f} of {wanted}"


def blind_sheet(by_system: dict[str, list[Row]]) -> str:
    """Return each source line with its distinct translations, shuffled and without their systems' names."""
    rng = random.Random(0)
    blocks = []
    for versions in zip(*by_system.values(), strict=True):
        columns = [version["result"].split("\n") for version in versions]
        for source, *translations in zip(lines_of(versions[0]["lyric"]), *columns, strict=True):
            distinct = sorted(set(translations))
            rng.shuffle(distinct)
            blocks.append("\n    ".join([source, *distinct]))
    return "\n".join(blocks) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="+", help="MODEL for greedy decoding, MODEL:best, or MODEL:free for no task")
    parser.add_argument("--stanzas", type=int, default=16, help="how many to take, from the start of the file")
    parser.add_argument("--folder", type=Path, default=Path("runs/measured"), help="where translations are kept")
    args = parser.parse_args()
    stanzas = read_rows(resources.files("grpo_data") / "songs.jsonl")[: args.stanzas]
    by_system = {system: translate(system, stanzas, args.folder) for system in args.systems}
    for system, rows in by_system.items():
        for direction, language in LANGUAGES.items():
            own = [row for row in rows if row["type"] == direction]
            exact = pooled(map(exact_lines, own))
            rhymes = pooled(map(rhymes_kept, own))
            print(f"{system} into {language}: {exact} lines are exact, and {rhymes} rhymes are kept.")
    (args.folder / "blind.txt").write_text(blind_sheet(by_system), encoding="utf-8")


if __name__ == "__main__":
    main()
