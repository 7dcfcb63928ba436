"""Turn Tatoeba's English-Chinese pairs, as cmn.txt from manythings.org/anki, into rows of the lyric task."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from grpo_rewards.lyrics.languages import to_simplified


def rows(path: Path) -> Iterator[dict[str, str]]:
    """Yield a row for each pair. `source` keeps the credit that the licence asks for.

    Two rows in three go into English, whose syllables are the harder to count.
    """
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        if line.count("\t") != 2:
            raise SystemExit(
                f"{path} line {number} is not English, Chinese and a credit, parted by tabs. Give cmn.txt."
            )
        english, chinese, credit = line.split("\t")
        if number % 3 == 1:
            yield {"type": "en_to_zh", "lyric": english, "target_lyric": to_simplified(chinese), "source": credit}
        else:
            yield {"type": "zh_to_en", "lyric": to_simplified(chinese), "target_lyric": english, "source": credit}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="cmn.txt, from cmn-eng.zip")
    parser.add_argument("output", type=Path, help="a new JSON Lines file")
    arguments = parser.parse_args()
    try:
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows(arguments.pairs)]
        with arguments.output.open("x", encoding="utf-8") as file:
            file.writelines(lines)
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{error}\nGive the unzipped cmn.txt, and an output file that does not exist yet.") from None
