"""Compare models on held-out lines and on the stanzas of data/songs.jsonl. It prints the table of docs/lyrics.md.

Meaning is measured with LaBSE, a sentence encoder that no reward uses.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from grpo_rewards import chrf
from grpo_rewards.embeddings import cosines
from grpo_rewards.lyrics.languages import is_in_language
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.singability import rhyme_fit, syllable_target
from grpo_rewards.lyrics.sounds import count_syllables, rhyme_scheme

Row = dict[str, Any]
Share = tuple[float, int]  # a sum, and the count that it is divided by

ENCODER = "sentence-transformers/LaBSE"
LANGUAGES = {"en_to_zh": "Chinese", "zh_to_en": "English"}
FREE_PROMPT = "Translate the user's text into {}, line for line. Reply with the translation alone."
RESAMPLES = 2000


def read_rows(path: Any) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def held_out_lines(path: Path, count: int) -> list[Row]:
    """Choose `count` rows of each direction. Their targets are the references' syllables, so that chrF is fair."""
    rows = read_rows(path)
    random.Random(0).shuffle(rows)
    chosen = []
    for direction in LANGUAGES:
        chosen += [row for row in rows if row["type"] == direction][:count]
    return [row | {"syllables": syllable_target(None, row["target_lyric"])} for row in chosen]


def generate(model: str, text: str, output: Path, *flags: str) -> Path:
    """Run `grpo generate` on the text. A finished output is kept, so a second run costs little."""
    if not output.exists() or output.suffix == ".jsonl":  # the command goes on with an unfinished file of rows
        source = output.with_name(f"source-{output.name}")
        source.write_text(text, encoding="utf-8")
        command = ["generate", "--model", model, "--input", str(source), "--output", str(output), *flags]
        subprocess.run([sys.executable, "-m", "grpo", *command], check=True)
    return output


def translate_rows(model: str, rows: list[Row], output: Path, *flags: str) -> list[str]:
    text = "".join(json.dumps(row) + "\n" for row in rows)
    return [record["result"] for record in read_rows(generate(model, text, output, *flags))]


def translate(system: str, lines: list[Row], stanzas: list[Row], folder: Path) -> list[str]:
    """Return a system's translations of the lines, and then of the stanzas."""
    model, mode = re.fullmatch(r"(.*?)(?::(best|free))?", system).groups()  # type: ignore[union-attr]
    folder = folder / re.sub(r"\W+", "-", system).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    if mode == "free":
        rows = [{"prompt": _free_prompt(row)} for row in lines + stanzas]
        replies = translate_rows(model, rows, folder / "rows.jsonl", "--max_completion_length", "128")
        return list(map(without_comments, replies))
    flags = ["--best"] if mode else []
    rows = [{key: row[key] for key in ("type", "lyric", "syllables")} for row in lines]
    translations = translate_rows(model, rows, folder / "lines.jsonl", *flags)
    of_stanzas: dict[str, str] = {}
    for direction in LANGUAGES:
        sources = [row["lyric"] for row in stanzas if row["type"] == direction]
        song = generate(model, "\n\n".join(sources), folder / f"{direction}.txt", "--whole", *flags)
        of_stanzas |= dict(zip(sources, song.read_text(encoding="utf-8").split("\n\n"), strict=True))
    return translations + [of_stanzas[row["lyric"]] for row in stanzas]


def without_comments(reply: str) -> str:
    """Return the first paragraph that is not an introduction. An untrained model often adds others."""
    return next((part for part in reply.strip().split("\n\n") if not part.endswith((":", "："))), "")


def _free_prompt(row: Row) -> list[Row]:
    system = FREE_PROMPT.format(LANGUAGES[row["type"]])
    return [{"role": "system", "content": system}, {"role": "user", "content": row["lyric"]}]


def exact_lines(row: Row) -> Share:
    """Count the lines that have their syllables. A line that stays in the source's language does not count."""
    target = syllable_target(row.get("syllables"), row["lyric"])
    pairs = zip(lines_of(row["result"]), target, strict=False)
    exact = [count_syllables(line) == count and is_in_language(line, row["type"][-2:]) for line, count in pairs]
    return sum(exact), len(target)


def rhymes_kept(row: Row) -> Share:
    scheme = rhyme_scheme(row["lyric"])
    wanted = len(scheme) - len(set(scheme))
    is_translated = is_in_language(row["result"], row["type"][-2:])
    return (rhyme_fit(row["result"], scheme) or 0) * wanted * is_translated, wanted


def reference_chrf(row: Row) -> Share:
    return chrf([f"<answer>{row['result']}</answer>"], [row["target_lyric"]])[0], 1


def meaning(row: Row) -> Share:
    return row["cosine"] * is_in_language(row["result"], row["type"][-2:]), 1


MEASURES: dict[str, dict[str, Callable[[Row], Share]]] = {
    "Lines": {"exact": exact_lines, "chrF": reference_chrf, "meaning": meaning},
    "Songs": {"exact": exact_lines, "rhymes kept": rhymes_kept, "meaning": meaning},
}


def percentage(shares: list[Share]) -> str:
    """Pool the rows' shares, and add a 95% bootstrap interval over the rows."""
    table = np.array(shares)
    totals = table[np.random.default_rng(0).integers(len(table), size=(RESAMPLES, len(table)))].sum(axis=1)
    low, high = np.percentile(100 * totals[:, 0] / totals[:, 1].clip(1), [2.5, 97.5])
    return f"{100 * table[:, 0].sum() / max(1, table[:, 1].sum()):.0f} [{low:.0f}, {high:.0f}]"


def column(rows: list[Row], results: list[str]) -> dict[str, str]:
    similarities = cosines(results, [row["lyric"] for row in rows], ENCODER)
    scored = zip(rows, results, similarities, strict=True)
    rows = [row | {"result": result, "cosine": cosine} for row, result, cosine in scored]
    return {
        f"{kind} into {language}: {name}": percentage(
            [measure(row) for row in rows if (row["kind"], row["type"]) == (kind, direction)]
        )
        for kind, measures in MEASURES.items()
        for name, measure in measures.items()
        for direction, language in LANGUAGES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="+", help="MODEL for greedy decoding, MODEL:best, or MODEL:free for no task")
    parser.add_argument("--lines", type=Path, required=True, help="JSON Lines of pairs that no model was trained on")
    parser.add_argument("--count", type=int, default=96, help="lines of each direction")
    parser.add_argument("--folder", type=Path, default=Path("runs/measured"), help="where translations are kept")
    args = parser.parse_args()
    lines = [row | {"kind": "Lines"} for row in held_out_lines(args.lines, args.count)]
    stanzas = [row | {"kind": "Songs"} for row in read_rows(resources.files("grpo_data") / "songs.jsonl")]
    columns = [column(lines + stanzas, translate(system, lines, stanzas, args.folder)) for system in args.systems]
    print(f"| | {' | '.join(args.systems)} |\n" + "|---" * (1 + len(columns)) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(figures[name] for figures in columns)} |")


if __name__ == "__main__":
    main()
